//! Lets rustls verify peers through a [`Trust`].

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::pair::PROVIDER;
use super::trust::{Role, Trust};

/// Without a `Trust`, any server passes and no client does.
#[derive(Debug)]
pub(super) struct Verifier(pub(super) Option<Arc<Trust>>);

/// The three methods that both of rustls's verifier traits ask for.
macro_rules! handshake_signatures {
    ($($method:ident),+) => {
        $(fn $method(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            // With verification off, also accept certificates that webpki cannot parse, such as
            // X.509 v1.
            if self.0.is_none() {
                return Ok(HandshakeSignatureValid::assertion());
            }
            $method(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
        })+

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            PROVIDER.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(trust) = &self.0 {
            trust.verify(leaf, intermediates, Role::Server, now)?;
            rustls::client::verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!(verify_tls12_signature, verify_tls13_signature);
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.0.as_ref().ok_or(CertificateError::UnknownIssuer)?.verify(
            leaf,
            intermediates,
            Role::Client,
            now,
        )?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!(verify_tls12_signature, verify_tls13_signature);
}

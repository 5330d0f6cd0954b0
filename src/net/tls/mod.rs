//! Certificates, trust, and the rustls configurations built from them.

mod keyring;
mod pair;
mod trust;
mod verifier;

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ServerConfig};

pub(crate) use self::keyring::{Caller, Keyring, Standing};
pub(crate) use self::pair::{Chain, Pair, usual_keys};
pub(crate) use self::trust::Trust;
use self::verifier::Verifier;

/// Why a certificate, a key or a bundle cannot be used. None quotes the key.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("the key is encrypted; store it without a passphrase")]
    KeyEncrypted,
    #[error("there is no private key in PEM; supply one")]
    NoKey,
    #[error("the key's PEM is damaged or cut short; write it again")]
    KeyDamaged,
    #[error("the key does not belong to the first certificate; update both together, leaf first")]
    KeyMismatch,
    #[error("the certificate is not usable X.509 v3; issue one with a subjectAltName")]
    NotV3,
    #[error("the key is not usable; use RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519")]
    KeyUnusable,
    #[error("a certificate is not X.509; write it again")]
    NotX509,
    #[error("there is no certificate in PEM; supply one")]
    NoCertificate,
    #[error("the certificate's PEM is damaged or cut short; write it again")]
    CertificateDamaged,
    #[error("no certificate is X.509; write it again")]
    NoneIsX509,
    #[error("the certificate expired at {0}; issue a new one")]
    Expired(jiff::Timestamp),
    #[error(
        "the certificate is not for {0}, so the apiserver would refuse it; give the proxy the webhook's serving certificate, not the CA's"
    )]
    NotFor(String),
}

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

/// For callers. With `client_ca`, each must present a certificate from it.
pub(crate) fn server_config(pair: &Pair, client_ca: Option<Arc<Trust>>) -> Arc<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3");
    let builder = match client_ca {
        Some(trust) => builder.with_client_cert_verifier(Arc::new(Verifier(Some(trust)))),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(pair.key.clone())));
    config.alpn_protocols = vec![b"http/1.1".into()];
    // The apiserver never resumes, and a resumed session would outlive a rotation.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

/// For the webhook. Without `ca`, its certificate is not verified.
pub(crate) fn client_config(ca: Option<Arc<Trust>>, identity: Option<&Pair>) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.2 and 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier(ca)));
    let mut config = match identity {
        Some(pair) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair.key.clone())))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".into()];
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config)
}

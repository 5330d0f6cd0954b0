//! A certificate chain and its private key, read from PEM.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;

use super::{Error, PROVIDER};
use crate::text;

/// A chain, and the key that belongs to its leaf.
#[derive(Clone)]
pub(crate) struct Pair {
    pub(crate) chain: Chain,
    pub(super) key: Arc<CertifiedKey>,
}

/// One or more certificates, the leaf first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chain {
    pub(super) certificates: Vec<CertificateDer<'static>>,
    /// Of the leaf.
    pub(crate) expires: Timestamp,
    pub(crate) serial: String,
}

impl Pair {
    pub(crate) fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        let chain = Chain::from_pem(certificate)?;
        let key =
            PrivateKeyDer::from_pem_slice(text::decode(key).0.as_bytes()).map_err(|error| {
                match error {
                    _ if String::from_utf8_lossy(key).contains("ENCRYPTED") => Error::KeyEncrypted,
                    pem::Error::NoItemsFound => Error::NoKey,
                    _ => Error::KeyDamaged,
                }
            })?;
        let key = CertifiedKey::from_der(chain.certificates.clone(), key, &PROVIDER).map_err(
            |error| match error {
                rustls::Error::InconsistentKeys(_) => Error::KeyMismatch,
                rustls::Error::InvalidCertificate(_) => Error::NotV3,
                _ => Error::KeyUnusable,
            },
        )?;
        Ok(Self { chain, key: Arc::new(key) })
    }
}

impl Chain {
    pub(crate) fn from_pem(text: &[u8]) -> Result<Self, Error> {
        let certificates = certificates(text)?;
        let parsed: Result<Vec<_>, _> =
            certificates.iter().map(|der| x509_parser::parse_x509_certificate(der)).collect();
        let parsed = parsed.map_err(|_| Error::NotX509)?;
        let leaf = &parsed[0].1;
        let expires =
            Timestamp::from_second(leaf.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
        let serial = leaf.raw_serial_as_string();
        Ok(Self { certificates, expires, serial })
    }

    /// Whether the leaf is for `name`.
    pub(crate) fn names(&self, name: &ServerName) -> bool {
        webpki::EndEntityCert::try_from(&self.certificates[0])
            .is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok())
    }
}

/// At least one certificate.
pub(super) fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(text::decode(pem).0.as_bytes())
        .collect::<Result<Vec<_>, _>>()
    {
        Ok(found) if found.is_empty() => Err(Error::NoCertificate),
        Ok(found) => Ok(found),
        Err(_) => Err(Error::CertificateDamaged),
    }
}

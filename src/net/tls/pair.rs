//! A certificate chain and its private key, read from PEM.

use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;

use super::error::Error;
use crate::text;

/// What webhooks call the certificate and its key in a Secret, most common first.
const USUAL_KEYS: [(&str, &str); 6] = [
    ("tls.crt", "tls.key"),
    ("cert", "key"),
    ("server-cert.pem", "server-key.pem"),
    ("cert.pem", "key.pem"),
    ("server.crt", "server.key"),
    ("serverCert.pem", "serverKey.pem"),
];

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
    pub(super) starts: Timestamp,
    pub(crate) expires: Timestamp,
    has_names: bool,
    /// The name that the apiserver most likely asks for: a Service's, or else its first.
    pub(crate) name: Option<ServerName<'static>>,
    pub(crate) serial: String,
}

impl Pair {
    pub(crate) fn from_pem(certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        let chain = Chain::from_pem(certificate)?;
        let mut blocks = blocks(key)
            .into_iter()
            .filter(|block| block.as_ref().map_or(true, |it| it.tag().ends_with("PRIVATE KEY")));
        let der = match blocks.next() {
            _ if String::from_utf8_lossy(key).contains("ENCRYPTED") => {
                return Err(Error::KeyEncrypted);
            }
            None => return Err(Error::NoKey),
            Some(block) => block.map_err(|_| Error::KeyDamaged)?.into_contents(),
        };
        // As Go does, this goes by the content. Some webhooks write PKCS#1 under PKCS#8's label.
        let der = PrivateKeyDer::try_from(der).map_err(|_| Error::KeyDamaged)?;
        let key = CertifiedKey::from_der(chain.certificates.clone(), der, &PROVIDER).map_err(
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
        Self::of(certificates(text).collect::<Result<_, _>>()?)
    }

    pub(crate) fn of(certificates: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let parsed: Result<Vec<_>, _> =
            certificates.iter().map(|der| x509_parser::parse_x509_certificate(der)).collect();
        let parsed = parsed.map_err(|_| Error::NotX509)?;
        let leaf = &parsed.first().ok_or(Error::NoCertificate)?.1;
        let [starts, expires] = [leaf.validity().not_before, leaf.validity().not_after]
            .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
        let names = leaf.subject_alternative_name().ok().flatten();
        let has_names = names.is_some();
        let hosts =
            names.iter().flat_map(|it| &it.value.general_names).filter_map(|name| match name {
                GeneralName::DNSName(host) => ServerName::try_from(host.to_string()).ok(),
                _ => None,
            });
        let name = hosts.min_by_key(|host| !host.to_str().ends_with(".svc"));
        let serial = leaf.raw_serial_as_string();
        Ok(Self { certificates, starts, expires, has_names, name, serial })
    }

    /// Whether the leaf can serve `name` or, if that is not known, any name at all.
    pub(crate) fn check_name(&self, name: Option<&ServerName>) -> Result<(), Error> {
        match name {
            Some(name) if !self.names(name) => Err(Error::NotFor(name.to_str().into())),
            None if !self.has_names => Err(Error::NotFor("any name".into())),
            _ => Ok(()),
        }
    }

    pub(crate) fn lifetime(&self) -> std::time::Duration {
        self.expires.duration_since(self.starts).unsigned_abs()
    }

    /// Whether the leaf is for `name`.
    pub(crate) fn names(&self, name: &ServerName) -> bool {
        webpki::EndEntityCert::try_from(&self.certificates[0])
            .is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok())
    }
}

/// The keys of a Secret that hold its serving pair, if it has one under usual names.
pub(crate) fn usual_keys(has: impl Fn(&str) -> bool) -> Option<(&'static str, &'static str)> {
    USUAL_KEYS.into_iter().find(|(certificate, key)| has(certificate) && has(key))
}

/// The certificates in PEM `text`, with an error in place of each damaged block.
pub(super) fn certificates(
    text: &[u8],
) -> impl Iterator<Item = Result<CertificateDer<'static>, Error>> {
    blocks(text).into_iter().filter_map(|block| match block {
        Ok(block) => (block.tag() == "CERTIFICATE").then(|| Ok(block.into_contents().into())),
        Err(_) => Some(Err(Error::CertificateDamaged)),
    })
}

/// The PEM blocks in `text`. Each is parsed separately, so a damaged one does not hide the next.
fn blocks(text: &[u8]) -> Vec<Result<pem::Pem, pem::PemError>> {
    const BEGIN: &str = "-----BEGIN ";
    text::decode(text)
        .0
        .split(BEGIN)
        .skip(1)
        .map(|rest| pem::parse([BEGIN, rest].concat()))
        .collect()
}

pub(super) static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::certificate;

    #[test]
    fn a_key_is_read_by_its_content_whatever_its_label() {
        let made = rcgen::generate_simple_self_signed(["w.ns.svc".into()]).unwrap();
        let key = made.signing_key.serialize_pem();
        for label in ["PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY", "ECDSA PRIVATE KEY"] {
            let relabelled = made.cert.pem() + &key.replace("PRIVATE KEY", label);
            assert!(
                Pair::from_pem(made.cert.pem().as_bytes(), relabelled.as_bytes()).is_ok(),
                "{label}"
            );
        }
    }

    #[test]
    fn a_cas_certificate_serves_no_name() {
        let name = "w.ns.svc".try_into().unwrap();
        let serves = |file, name| {
            Chain::from_pem(certificate(file).as_bytes()).unwrap().check_name(name).is_ok()
        };
        assert_eq!([serves("root", None), serves("root", Some(&name))], [false; 2]);
        assert_eq!(
            [serves("ca-leaf-sha256", None), serves("ca-leaf-sha256", Some(&name))],
            [true; 2]
        );
    }
}

//! What can be wrong with a certificate, a key or a bundle.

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

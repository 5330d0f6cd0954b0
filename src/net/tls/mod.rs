//! Certificates, trust, and the rustls configurations built from them.

mod error;
mod keyring;
mod pair;
mod trust;
mod verifier;

use std::sync::Arc;

use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ServerConfig};

pub(crate) use self::error::Error;
pub(crate) use self::keyring::{Acceptance, CallerTrust, Keyring};
use self::pair::PROVIDER;
pub(crate) use self::pair::{Chain, Pair, usual_keys};
pub(crate) use self::trust::Trust;
use self::verifier::Verifier;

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

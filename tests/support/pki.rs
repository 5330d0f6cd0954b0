//! Certificates, and volumes that change as the kubelet's do.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig};

pub(crate) struct Ca(pub(crate) CertifiedIssuer<'static, KeyPair>);

#[derive(Clone)]
pub(crate) struct Leaf {
    pub(crate) cert: String,
    pub(crate) key: String,
}

fn authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, format!("test CA {}", fastrand::u64(..)));
    params
}

impl Ca {
    pub(crate) fn new() -> Self {
        Self(CertifiedIssuer::self_signed(authority(), KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn intermediate(&self) -> Self {
        Self(
            CertifiedIssuer::signed_by(authority(), KeyPair::generate().unwrap(), &self.0).unwrap(),
        )
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn issue(&self, name: &str) -> Leaf {
        self.issue_with(name, &KeyPair::generate().unwrap(), 4000)
    }

    pub(crate) fn issue_with(&self, name: &str, key: &KeyPair, last_year: i32) -> Leaf {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        Leaf { cert: params.signed_by(key, &self.0).unwrap().pem(), key: key.serialize_pem() }
    }
}

impl Leaf {
    pub(crate) fn chain(&self) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_slice_iter(self.cert.as_bytes()).map(Result::unwrap).collect()
    }

    pub(crate) fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap()
    }

    pub(crate) fn files(&self) -> [(&str, &str); 2] {
        [("tls.crt", &self.cert), ("tls.key", &self.key)]
    }

    pub(crate) fn server(&self) -> ServerConfig {
        server_builder()
            .with_no_client_auth()
            .with_single_cert(self.chain(), self.private_key())
            .unwrap()
    }
}

pub(crate) fn roots(pem: &str) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::unwrap),
    );
    roots.into()
}

pub(crate) fn trusting(pem: &str) -> ClientConfig {
    client_builder(pem, rustls::ALL_VERSIONS).with_no_client_auth()
}

pub(crate) fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub(crate) fn server_builder() -> ConfigBuilder<ServerConfig, rustls::WantsVerifier> {
    ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().unwrap()
}

pub(crate) fn client_builder(
    pem: &str,
    versions: &[&'static rustls::SupportedProtocolVersion],
) -> ConfigBuilder<ClientConfig, rustls::client::WantsClientCert> {
    ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .unwrap()
        .with_root_certificates(roots(pem))
}

/// Writes a new hidden folder, moves `..data` to it and deletes the old one, as the kubelet does.
pub(crate) fn swap(volume: &Path, files: &[(&str, &str)]) {
    let (new, old) = (format!("..{}", fastrand::u64(..)), fs::read_link(volume.join("..data")));
    fs::create_dir_all(volume.join(&new)).unwrap();
    files.iter().for_each(|(name, text)| fs::write(volume.join(&new).join(name), text).unwrap());
    symlink(&new, volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
    for (name, _) in files.iter().filter(|(name, _)| !volume.join(name).is_symlink()) {
        let _ = fs::remove_file(volume.join(name));
        symlink(format!("..data/{name}"), volume.join(name)).unwrap();
    }
    if let Ok(old) = old {
        fs::remove_dir_all(volume.join(old)).unwrap();
    }
}

//! Judges a certificate against a CA bundle as Go's `crypto/x509` would.
//!
//! webpki does the work. Go differs from it in three ways that matter for webhooks: it accepts a
//! leaf that is itself in the bundle, it accepts a leaf marked `CA:TRUE`, and it checks the root
//! too.

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::prelude::{X509Certificate, X509Version};

use super::error::Error;
use super::pair::{self, Chain, PROVIDER};

/// The signature algorithms with SHA-1, which Go refuses.
const SHA1: [&str; 3] = ["1.2.840.113549.1.1.5", "1.3.14.3.2.29", "1.2.840.10045.4.1"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Trust {
    roots: Vec<CertificateDer<'static>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Server,
    Client,
}

impl Trust {
    pub(crate) fn from_pem(text: &[u8]) -> Result<Self, Error> {
        let (roots, damaged): (Vec<_>, Vec<_>) = pair::certificates(text).partition(Result::is_ok);
        if roots.is_empty() {
            return Err(if damaged.is_empty() {
                Error::NoCertificate
            } else {
                Error::CertificateDamaged
            });
        }
        // Go skips what it cannot read.
        let mut roots: Vec<_> = roots.into_iter().flatten().collect();
        roots.retain(|root| parse(root).is_some());
        if roots.is_empty() { Err(Error::NoneIsX509) } else { Ok(Self { roots }) }
    }

    /// Trusts everything that any of `bundles` trusts, and also the leaves of `chains`.
    pub(crate) fn union<'a>(bundles: Vec<Self>, chains: impl Iterator<Item = &'a Chain>) -> Self {
        let leaves = chains.map(|chain| chain.certificates[0].clone());
        let mut roots: Vec<_> = bundles.into_iter().flat_map(|of| of.roots).chain(leaves).collect();
        roots.sort_by(|a, b| a.as_ref().cmp(b));
        roots.dedup();
        Self { roots }
    }

    /// Whether a server may present `chain` now, names aside.
    pub(crate) fn accepts(&self, chain: &Chain) -> bool {
        let (leaf, intermediates) = (&chain.certificates[0], &chain.certificates[1..]);
        self.verify(leaf, intermediates, Role::Server, UnixTime::now()).is_ok()
    }

    pub(super) fn verify(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        role: Role,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let parsed = parse(leaf).ok_or(CertificateError::BadEncoding)?;
        check_dates(&parsed, now)?;
        if !may_act_as(&parsed, role) {
            return Err(CertificateError::InvalidPurpose);
        }
        if self.roots.contains(leaf) {
            return Ok(());
        }
        let mut issuers =
            (self.roots.iter()).filter_map(|der| Some((der, parse(der)?))).filter(|(_, root)| {
                check_dates(root, now).is_ok() && may_issue(root) && may_act_as(root, role)
            });
        if parsed.is_ca() {
            // webpki rejects a leaf marked as a CA, so accept it only if a root signed it directly.
            let signed = issuers.map(|(_, root)| root).any(|root| {
                root.subject() == parsed.issuer()
                    && !SHA1.contains(&parsed.signature_algorithm.algorithm.to_id_string().as_str())
                    && matches!(root.name_constraints(), Ok(None))
                    && parsed.verify_signature(Some(root.public_key())).is_ok()
            });
            return signed.then_some(()).ok_or(CertificateError::UnknownIssuer);
        }
        let usage =
            if role == Role::Server { KeyUsage::server_auth() } else { KeyUsage::client_auth() };
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        let leaf = EndEntityCert::try_from(leaf).map_err(|_| CertificateError::BadEncoding)?;
        let leads_to = |(der, root): (&CertificateDer, X509Certificate)| {
            let Ok(anchor) = webpki::anchor_from_trusted_cert(der) else { return false };
            let longest =
                root.basic_constraints().ok().flatten().and_then(|it| it.value.path_len_constraint);
            let is_short = |path: &VerifiedPath| match longest {
                Some(longest) if path.intermediate_certificates().count() > longest as usize => {
                    Err(webpki::Error::PathLenConstraintViolated)
                }
                _ => Ok(()),
            };
            leaf.verify_for_usage(
                algorithms,
                &[anchor],
                intermediates,
                now,
                usage,
                None,
                Some(&is_short),
            )
            .is_ok()
        };
        issuers.any(leads_to).then_some(()).ok_or(CertificateError::UnknownIssuer)
    }
}

fn parse<'a>(der: &'a CertificateDer) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, certificate)| certificate)
}

fn check_dates(certificate: &X509Certificate, now: UnixTime) -> Result<(), CertificateError> {
    match i64::try_from(now.as_secs()).unwrap_or(i64::MAX) {
        now if now < certificate.validity().not_before.timestamp() => {
            Err(CertificateError::NotValidYet)
        }
        now if now > certificate.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

fn may_act_as(certificate: &X509Certificate, role: Role) -> bool {
    certificate.extended_key_usage().is_ok_and(|usage| {
        usage.is_none_or(|usage| {
            usage.value.any
                || if role == Role::Server {
                    usage.value.server_auth
                } else {
                    usage.value.client_auth
                }
        })
    })
}

fn may_issue(root: &X509Certificate) -> bool {
    (root.is_ca() || root.version() == X509Version::V1)
        && root.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair};

    use super::*;
    use crate::fixtures::certificate;

    fn params(is_ca: bool, until: i32) -> CertificateParams {
        let mut params = CertificateParams::new(["w.ns.svc".into()]).unwrap();
        params.is_ca =
            if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
        params.not_after = rcgen::date_time_ymd(until, 1, 1);
        params
    }

    fn accepts(bundle: &str, leaf: &str) -> bool {
        Trust::from_pem(bundle.as_bytes())
            .unwrap()
            .accepts(&Chain::from_pem(leaf.as_bytes()).unwrap())
    }

    #[test]
    fn it_judges_as_go_does() {
        for (root, leaf, expected) in [
            (params(true, 4000), params(false, 4000), true),
            (params(true, 4000), params(true, 4000), true),
            (params(true, 4000), params(false, 2001), false),
            (params(true, 2001), params(false, 4000), false),
            (params(false, 4000), params(false, 4000), false),
        ] {
            let [root_key, leaf_key, other_key] = [(); 3].map(|()| KeyPair::generate().unwrap());
            let [bundle, other] =
                [&root_key, &other_key].map(|key| root.self_signed(key).unwrap().pem());
            let issued =
                leaf.signed_by(&leaf_key, &Issuer::from_params(&root, &root_key)).unwrap().pem();
            assert_eq!(accepts(&bundle, &issued), expected);
            assert!(!accepts(&other, &issued), "a namesake with another key");
            assert_eq!(accepts(&bundle, &bundle), root.not_after.year() == 4000, "its own root");
        }
    }

    /// `tests/cluster/certificates.rs` puts the same files to a real apiserver.
    #[test]
    fn it_takes_the_sample_chains_that_go_takes() {
        for line in include_str!("../../../tests/certificates/verdicts").lines() {
            let [bundle, chain, verdict] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            assert_eq!(
                accepts(&certificate(bundle), &certificate(chain)),
                verdict == "trusted",
                "{line}"
            );
        }
    }
}

//! Finds the certificates that a webhook's pods serve, and checks them as the apiserver would.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook as Webhook;
use k8s_openapi::api::core::v1::Secret;

use super::examination::Examination;
use super::member::Member;
use crate::cluster::{Inventory, SecretPair, caller};
use crate::net::tls::{Chain, Pair};
use crate::tools::pod::Volume;

const EXPIRES_SOON: Duration = Duration::from_secs(7 * 24 * 3600);

/// Both maps are keyed by the Secret's name.
#[derive(Default)]
pub(super) struct Certificates {
    /// The certificate chain that each proxy is given, or why it is unusable.
    of_proxies: BTreeMap<String, Result<Chain, String>>,
    /// The certificates that pods without a proxy mount. The webhook may be serving one of them.
    mounted: BTreeMap<String, Chain>,
}

/// The Secret and keys from which a proxy gets its certificate and private key.
struct SecretKeys<'a> {
    namespace: Option<&'a str>,
    secret: &'a str,
    keys: [Option<&'a str>; 2],
}

impl Certificates {
    pub(super) async fn read(
        cluster: &Inventory,
        namespace: &str,
        members: &[Member],
    ) -> Result<Self, String> {
        let get = async |other: Option<&str>, name: &str| {
            let path = format!("/api/v1/namespaces/{}/secrets/{name}", other.unwrap_or(namespace));
            cluster.get::<Secret>(&path).await
        };
        let mut found = Self::default();
        for member in members {
            if let Some(source) = source(member) {
                let chain = source.chain(get(source.namespace, source.secret).await?);
                // During a rollout, old and new pods may use different keys of one Secret. An error
                // for either is kept.
                if found.of_proxies.get(source.secret).is_none_or(Result::is_ok) {
                    found.of_proxies.insert(source.secret.into(), chain);
                }
                continue;
            }
            let volumes = member.spec.volumes.iter().flatten();
            for name in volumes.filter_map(|volume| volume.secret.as_ref()?.secret_name.as_ref()) {
                let secret = get(None, name).await?.unwrap_or_default();
                let chain = Chain::from_pem(&SecretPair::of(name, secret, None, None).certificate);
                found.mounted.extend(chain.ok().map(|chain| (name.clone(), chain)));
            }
        }
        Ok(found)
    }
}

fn source(member: &Member) -> Option<SecretKeys<'_>> {
    let proxy = member.proxy.as_ref()?;
    let tls = &proxy.config.as_ref().ok()?.as_ref().ok()?.tls;
    if let Some(watched) = &tls.secret {
        let keys = [watched.cert_key.as_deref(), watched.key_key.as_deref()];
        return Some(SecretKeys {
            namespace: watched.namespace.as_deref(),
            secret: &watched.name,
            keys,
        });
    }
    let mut mounts = proxy.container.volume_mounts.iter().flatten();
    let mount = mounts.find(|mount| tls.cert_file.parent() == Some(mount.mount_path.as_ref()))?;
    let is_it = |volume: &&Volume| volume.name == mount.name;
    let volume = member.spec.volumes.iter().flatten().find(is_it)?.secret.as_ref()?;
    let keys = [&tls.cert_file, &tls.key_file].map(|path| {
        let file = path.file_name()?.to_str()?;
        Some(
            volume
                .items
                .iter()
                .flatten()
                .find(|item| item.path == file)
                .map_or(file, |item| &item.key),
        )
    });
    Some(SecretKeys { namespace: None, secret: volume.secret_name.as_ref()?, keys })
}

impl SecretKeys<'_> {
    fn chain(&self, secret: Option<Secret>) -> Result<Chain, String> {
        let secret = secret.ok_or("does not exist")?;
        let has: Vec<&str> = secret.data.iter().flatten().map(|(key, _)| key.as_str()).collect();
        if let Some(missing) = self.keys.iter().flatten().find(|key| !has.contains(key)) {
            let has = if has.is_empty() { "none".into() } else { has.join(", ") };
            return Err(format!("has no key {missing} (it has {has})"));
        }
        let entries = SecretPair::of(self.secret, secret, self.keys[0], self.keys[1]);
        let pair = Pair::from_pem(&entries.certificate, &entries.key);
        pair.map(|pair| pair.chain).map_err(|error| format!("is not usable: {error}"))
    }
}

impl Examination {
    pub(super) fn check_certificate(
        &mut self,
        webhook: &Webhook,
        certificates: &Result<Certificates, String>,
    ) {
        let caller = caller(&webhook.client_config);
        if caller.trust.is_none() {
            let fix =
                "put the CA's certificate in the caBundle, or check the controller that injects it";
            self.add_finding("ca-bundle", "the caBundle is empty or is not PEM", fix);
        }
        let (name, certificates) = match (&caller.name, certificates) {
            (Some(name), Ok(certificates)) => (name, certificates),
            (_, Err(why)) => return self.unchecked.push(format!("the certificate: {why}")),
            (None, _) => return,
        };
        let mut served = Vec::new();
        for (secret, chain) in &certificates.of_proxies {
            match chain {
                Ok(chain) => served.push((secret, chain)),
                Err(why) => self.add_finding(
                    "secret",
                    format!("the proxy's Secret {secret} {why}"),
                    "run inject --remove, and inject again with the right --secret, --cert-key and --key-key",
                ),
            }
        }
        if certificates.of_proxies.is_empty() {
            served.extend(certificates.mounted.iter().max_by_key(|(_, chain)| chain.names(name)));
            if served.is_empty() {
                self.unchecked.push("the certificate: its pods mount no Secret with one".into());
            }
        }
        let (name_text, now) = (name.to_str(), Timestamp::now());
        for (secret, chain) in served {
            let it = format!("the certificate in Secret {secret}");
            if !chain.names(name) {
                let fix = format!(
                    "issue one with the subjectAltName DNS:{name_text}; if this is the CA's certificate, give the proxy the Secret with the serving certificate"
                );
                self.add_finding("certificate-name", format!("{it} is not for {name_text}"), fix);
            }
            if chain.expires < now + EXPIRES_SOON.min(chain.lifetime() / 10) {
                let verb = if chain.expires < now { "expired" } else { "expires" };
                let fix = "renew it, and check why that has not happened by itself";
                self.add_finding(
                    "certificate-expiry",
                    format!("{it} {verb} at {}", chain.expires),
                    fix,
                );
            }
            if chain.expires >= now
                && caller.trust.as_ref().is_some_and(|trust| !trust.accepts(chain))
            {
                let fix = "put the CA that signed it into the caBundle; with tls.trustedBy, the proxy keeps serving its old certificate until the caBundle trusts the new one";
                self.add_finding("ca-bundle", format!("the caBundle does not trust {it}"), fix);
            }
        }
    }
}

//! Works out from the manifests which Secret holds the webhook's serving certificate and private
//! key (the "pair"), and under which keys. Each choice comes with a reason, for the summary.

use serde_json::Value;

use super::args::Args;
use super::clues::{self, Mount, Setting};
use super::discover::{self, Target};
use super::policies;
use super::stream::Stream;
use super::tree::{self, list, pod, text};
use crate::config::address::is_object_name;
use crate::net::tls::usual_keys;

/// Where controller-runtime reads `tls.crt` and `tls.key`, unless it is told otherwise.
const CONTROLLER_RUNTIME: &str = "/tmp/k8s-webhook-server/serving-certs";

const CA: &[&str] = &["ca", "cacert", "cacerts", "root", "issuer"];
/// A setting or a Secret with one of these words is for some other connection.
const OTHER: &[&str] =
    &["client", "metrics", "metric", "peer", "etcd", "kubeconfig", "kubelet", "proxy", "default"];
/// A Secret with one of these words holds some other key, unless the webhook is named so itself.
const NOT_SERVING: &[&str] = &[
    "sign", "signing", "signer", "token", "jwt", "oidc", "login", "client", "metrics", "etcd",
    "redis",
];
const CERT: &[&str] = &["cert", "certs", "certificate", "certificates", "crt"];
const WEBHOOK: &[&str] = &["webhook", "webhooks", "admission"];

pub(super) struct Certificate {
    pub(super) secret: String,
    /// The Secret's keys for the certificate and the private key. With `None`, the proxy picks them
    /// by their usual names when it reads the Secret.
    pub(super) keys: Option<[String; 2]>,
    /// The proxy watches the Secret through the API. A mount gets a new certificate up to 90 s late.
    pub(super) is_watched: bool,
    /// Lines for the summary.
    pub(super) reasons: Vec<String>,
}

struct Surroundings<'a> {
    stream: &'a Stream,
    service: &'a Value,
    workload: &'a Value,
    settings: Vec<Setting>,
    mounts: Vec<Mount<'a>>,
}

/// A choice, and why it was made.
type Found<T> = Option<(T, String)>;

pub(super) fn find(
    stream: &Stream,
    target: &Target,
    service: &Value,
    args: &Args,
) -> Result<Certificate, String> {
    let workload = &stream.objects[target.workload];
    let container = &pod(workload)["containers"][target.container];
    let (settings, mounts) =
        (clues::settings(stream, workload, container), clues::mounts(workload, container));
    let surroundings = Surroundings { stream, service, workload, settings, mounts };
    let (secret, why) = match &args.secret {
        Some(given) => (given.clone(), "--secret names it".into()),
        None => surroundings.secret()?,
    };
    // If both --cert-key and --key-key are given, a CA-like name alone does not reject the Secret.
    if let Some(sign) =
        surroundings.ca_evidence(&secret, args.cert_key.is_none() || args.key_key.is_none())
    {
        let leaf = surroundings.secret().map_or_else(
            |why| why,
            |(name, why)| {
                format!("the webhook's serving certificate is in Secret/{name}, because {why}")
            },
        );
        return Err(format!(
            "Secret/{secret} holds a CA, whose key must not be mounted and whose certificate the apiserver would refuse ({sign}); {leaf}"
        ));
    }
    if args.secret.is_some()
        && (args.cert_key.is_none() || args.key_key.is_none())
        && let Some(sign) = surroundings.other_use(&secret)
    {
        return Err(format!(
            "--secret: Secret/{secret} does not seem to hold the webhook's certificate, since {sign}, and the proxies would get to read it. If it does, give --cert-key and --key-key too"
        ));
    }
    let mut reasons = vec![format!("certificate: Secret/{secret}, because {why}")];
    let is_watched = surroundings.is_to_be_watched(&secret, args, &mut reasons);
    if let Some(name) = args.client_secret()
        && let Some(sign) = surroundings
            .ca_evidence(name, false)
            .or(is_named_as_a_ca(name).then(|| "by its name".into()))
    {
        return Err(format!(
            "--client-secret: Secret/{name} holds a CA, whose key must not be mounted ({sign}); name one with a client certificate from that CA"
        ));
    }

    let found = surroundings.keys(&secret);
    let keys = match (found, [&args.cert_key, &args.key_key]) {
        (_, [Some(cert), Some(key)]) => Some([cert.clone(), key.clone()]),
        (None, [None, None]) if is_watched => {
            reasons.push("certificate: the input does not name the Secret's keys, so the proxy looks for the usual names".into());
            None
        }
        (found, [cert, key]) => {
            let (found, why) = found.unzip();
            let [found_cert, found_key] = found.unwrap_or(["tls.crt", "tls.key"].map(Into::into));
            let keys = [cert.clone().unwrap_or(found_cert), key.clone().unwrap_or(found_key)];
            reasons.push(match why {
                Some(why) => format!("certificate: the keys {}, because {why}", keys.join(" and ")),
                None => format!("warning: nothing in the stream names the Secret's keys, so {} are assumed. If it has others, the new pods stay unready; name them with --cert-key and --key-key", keys.join(" and ")),
            });
            Some(keys)
        }
    };
    if let Some(key) = keys.iter().flatten().find(|key| has_word(key, CA)) {
        return Err(format!(
            "the key {key} of Secret/{secret} is a CA's; name the webhook's own certificate and key with --cert-key and --key-key"
        ));
    }
    if surroundings.in_memory().is_some() && surroundings.secret().is_err() {
        reasons.push(format!("warning: the webhook seems to make its own certificate, so the caBundle must trust the one in Secret/{secret} too; if it does not, every call fails"));
    }
    Ok(Certificate { secret, keys, is_watched, reasons })
}

fn is_named_as_a_ca(secret: &str) -> bool {
    let last = clues::words(secret).into_iter().rfind(|word| word != "secret");
    last.is_some_and(|word| CA.contains(&word.as_str()))
}

fn has_word(name: &str, any: &[&str]) -> bool {
    clues::words(name).iter().any(|word| any.contains(&word.as_str()))
}

/// The first choice, if there is one and all the others agree with it.
fn unanimous<T: PartialEq>(mut all: impl Iterator<Item = (T, String)>) -> Found<T> {
    let first = all.next()?;
    all.all(|other| other.0 == first.0).then_some(first)
}

impl Surroundings<'_> {
    fn is_to_be_watched(&self, secret: &str, args: &Args, reasons: &mut Vec<String>) -> bool {
        let Self { stream, service, workload, .. } = *self;
        let is_mounted = self.mounts.iter().any(|mount| mount.secret == secret);
        // An earlier injection keeps the mount that it has.
        let had_a_mount = !args.is_first && (is_mounted || !args.rbac);
        if args.mount_secret || args.watch_secret || had_a_mount {
            return args.watch_secret;
        }
        let obstacle = if discover::namespace_of(stream, service, workload, args).is_none() {
            "the namespace is not known; give it with --namespace"
        } else if is_mounted && policies::keep_from_the_api(stream, workload) {
            "a NetworkPolicy keeps the pods from the API; let them reach it, and give --watch-secret"
        } else {
            let account = discover::account_name(pod(workload));
            let (level, who) = match account {
                "default" => ("warning", ", and so every pod that names no ServiceAccount,"),
                _ => ("certificate", ""),
            };
            reasons.push(format!("{level}: the proxy watches the Secret. ServiceAccount/{account}{who} may read all of it, as may a standby's ServiceAccount; --mount-secret mounts only the certificate and key instead"));
            return true;
        };
        reasons.push(format!("warning: the proxy mounts the certificate, so it may lag a new CA by 90 s. It cannot watch the Secret, since {obstacle}"));
        false
    }

    /// The name of the serving certificate's Secret, and why it was chosen. The strongest evidence
    /// is tried first.
    fn secret(&self) -> Result<(String, String), String> {
        let mounted =
            || self.mounts.iter().filter(|it| self.ca_evidence(it.secret, true).is_none());
        let by_setting = |narrow: bool| {
            let settings = self
                .serving_settings()
                .filter(|it| it.name_has(CERT) && (!narrow || it.name_has(WEBHOOK)));
            unanimous(settings.filter_map(|setting| {
                let holds = |it: &&Mount| {
                    setting.value.trim_end_matches('/') == it.path
                        || it.key_at(&setting.value).is_some()
                };
                let mount = self.mounts.iter().filter(holds).max_by_key(|it| it.path.len())?;
                Some((mount.secret, format!("{} points into it", setting.name)))
            }))
        };
        let issued = || {
            unanimous(mounted().filter(|it| self.is_issued_for_service(it.secret)).map(|it| {
                (it.secret, "a cert-manager Certificate for the Service fills it".into())
            }))
        };
        let by_default = || {
            unanimous(
                mounted()
                    .filter(|it| it.path == CONTROLLER_RUNTIME)
                    .map(|it| (it.secret, "it is mounted where controller-runtime looks".into())),
            )
        };
        let by_name = || {
            let names_it = |it: &&Setting| {
                it.name_has(&["secret"])
                    && !it.name_has(&["namespace"])
                    && (it.name_has(CERT) || it.name_has(WEBHOOK) || it.name_has(&["tls"]))
            };
            let settings = self
                .serving_settings()
                .filter(names_it)
                .filter(|it| is_object_name(&it.value) && it.value.parse::<bool>().is_err());
            unanimous(
                settings
                    .map(|setting| (setting.value.as_str(), format!("{} names it", setting.name))),
            )
        };
        let likely = self.likely();
        let found = by_setting(true)
            .or_else(|| by_setting(false))
            .or_else(issued)
            .or_else(by_default)
            .or_else(by_name);
        if found.is_none()
            && let Some(why) = self.in_memory()
        {
            return Err(why);
        }
        let only = || {
            unanimous(likely.iter().map(|it| {
                (it.secret, "the webhook mounts no other that looks like a certificate".into())
            }))
        };
        found.or_else(only).map(|(secret, why)| (secret.into(), why)).ok_or_else(|| {
            let names: Vec<&str> = likely.iter().map(|mount| mount.secret).collect();
            if !names.is_empty() {
                return format!("the certificate's Secret could be any of {}; choose with --secret", names.join(", "));
            }
            let is_empty = |it: &&Value| it["kind"] == "Secret" && self.is_in_namespace(it) && entries(it).is_empty();
            let empty: Vec<&str> = self.stream.objects.iter().filter(is_empty).map(tree::name).filter(|it| self.may_serve(it)).collect();
            let hint = if empty.is_empty() { String::new() } else { format!(" (Secrets that are empty in the input, perhaps for it to fill: {})", empty.join(", ")) };
            format!("the webhook mounts no Secret with a certificate. If it reads one through the API, name that with --secret{hint}. If it keeps its certificate in memory, give it one from a Secret first (docs/webhooks.md)")
        })
    }

    /// Whether `secret` is fit to be guessed at, or suggested.
    fn may_serve(&self, secret: &str) -> bool {
        let own = [self.service, self.workload].map(tree::name);
        let is_foreign =
            |word: &&str| has_word(secret, &[word]) && !own.iter().any(|it| has_word(it, &[word]));
        self.ca_evidence(secret, true).is_none()
            && self.other_use(secret).is_none()
            && !NOT_SERVING.iter().any(is_foreign)
    }

    /// What shows that `secret` is for something else: its type, or that only another workload uses it.
    fn other_use(&self, secret: &str) -> Option<String> {
        let kind = self.object("Secret", secret).map_or("", |it| text(&it["type"]));
        if kind.starts_with("kubernetes.io/") && kind != "kubernetes.io/tls" {
            return Some(format!("its type is {kind}"));
        }
        let names_it =
            |workload: &Value| pod(workload).to_string().contains(&format!("\"{secret}\""));
        let is_its_own = names_it(self.workload)
            || self.settings.iter().any(|it| it.value == secret)
            || self.is_issued_for_service(secret);
        let mounts_it = |it: &&Value| {
            let containers = list(&pod(it)["containers"]);
            tree::is_workload(it)
                && self.is_in_namespace(it)
                && containers
                    .iter()
                    .flat_map(|each| clues::mounts(it, each))
                    .any(|it| it.secret == secret)
        };
        let other = if is_its_own { None } else { self.stream.objects.iter().find(mounts_it) };
        other.map(|it| format!("{} mounts it and the webhook does not", tree::title(it)))
    }

    /// The mounted Secrets whose names suggest a serving certificate.
    fn likely(&self) -> Vec<&Mount<'_>> {
        let suggests = |name: &&str| has_word(name, CERT) || has_word(name, &["tls", "ssl"]);
        let mounts = self.mounts.iter().filter(|it| self.may_serve(it.secret));
        mounts.filter(|it| [it.secret, it.volume, it.path].iter().any(suggests)).collect()
    }

    /// The keys of the certificate and the private key in `secret`.
    fn keys(&self, secret: &str) -> Found<[String; 2]> {
        let mounts = || self.mounts.iter().filter(|mount| mount.secret == secret);
        let owned = |(cert, key): (&str, &str)| [cert.to_owned(), key.to_owned()];
        let by_setting = || {
            let key = |words: &[&str], not: &[&str]| {
                unanimous(
                    self.serving_settings()
                        .filter(|it| it.name_has(words) && !it.name_has(not))
                        .filter_map(|setting| {
                            // controller-runtime's flags give a folder and two names.
                            let is_name = setting.name_has(&["name"])
                                && !setting.name_has(&["secret"])
                                && setting.value.contains('.');
                            let path = |mount: &Mount| {
                                if is_name {
                                    format!("{}/{}", mount.path, setting.value)
                                } else {
                                    setting.value.clone()
                                }
                            };
                            Some((
                                mounts().find_map(|mount| mount.key_at(&path(mount)))?,
                                setting.name.clone(),
                            ))
                        }),
                )
            };
            let (cert, key) = (key(CERT, &["key"])?, key(&["key"], &[])?);
            Some(([cert.0, key.0], format!("{} and {} point at them", cert.1, key.1)))
        };
        let by_items = || {
            let files =
                usual_keys(|file| mounts().flat_map(|it| it.items).any(|it| it["path"] == file))?;
            let key = |file| {
                Some(
                    text(&mounts().flat_map(|it| it.items).find(|it| it["path"] == file)?["key"])
                        .to_owned(),
                )
            };
            Some(([key(files.0)?, key(files.1)?], "the webhook's volume lists them".into()))
        };
        let by_content = || {
            let has = entries(self.object("Secret", secret)?);
            Some((owned(usual_keys(|key| has.contains(&key))?), "the Secret has them".into()))
        };
        let standard =
            |holds: bool, why: &str| holds.then(|| (owned(("tls.crt", "tls.key")), why.into()));
        by_setting()
            .or_else(by_items)
            .or_else(by_content)
            .or_else(|| standard(self.issuing(secret).is_some(), "cert-manager writes those"))
            .or_else(|| self.generated_keys(secret))
            .or_else(|| {
                standard(
                    mounts().any(|it| it.path == CONTROLLER_RUNTIME),
                    "controller-runtime reads those",
                )
            })
    }

    /// Many charts have a kube-webhook-certgen Job fill the Secret.
    fn generated_keys(&self, secret: &str) -> Found<[String; 2]> {
        let jobs =
            self.stream.objects.iter().filter(|it| it["kind"] == "Job" && self.is_in_namespace(it));
        let mut containers =
            jobs.flat_map(|job| list(&pod(job)["containers"]).iter().map(move |it| (job, it)));
        containers.find_map(|(job, container)| {
            let settings = clues::settings(self.stream, job, container);
            let flag =
                |name: &str| settings.iter().find(|it| it.name == name).map(|it| it.value.as_str());
            (flag("--secret-name") == Some(secret) && flag("--host").is_some()).then(|| {
                let keys =
                    [flag("--cert-name").unwrap_or("cert"), flag("--key-name").unwrap_or("key")];
                (keys.map(Into::into), format!("{} writes those", tree::title(job)))
            })
        })
    }

    /// An error message with the remedy, if the webhook seems to sign its own certificate and keep
    /// it only in memory.
    fn in_memory(&self) -> Option<String> {
        let makes_it = |setting: &&Setting| {
            (setting.name_has(CA)
                && setting.name_has(&["secret"])
                && !setting.name_has(&["namespace"])
                && self.likely().is_empty())
                || (setting.name_has(&["tls"]) && setting.name_has(&["auto"]))
                || (setting.name_has(CERT) && setting.name_has(&["provider"]))
        };
        let setting = self
            .settings
            .iter()
            .filter(|it| !["", "false"].contains(&it.value.as_str()))
            .find(makes_it)?;
        Some(format!(
            "judging by its {}, the webhook signs its own certificate and keeps it only in memory, where the proxy cannot get it. Give the webhook a certificate from a Secret first (docs/webhooks.md has the values for cert-manager, istiod and Vault), or put the failopen Helm chart in front of it (docs/more.md)",
            setting.name
        ))
    }

    /// Why `secret` seems to hold a CA, if it does. Its name counts only with `by_its_name`.
    fn ca_evidence(&self, secret: &str, by_its_name: bool) -> Option<String> {
        let names_it = |setting: &&Setting| setting.value == secret && setting.name_has(CA);
        let has_leaf_too = self.serving_settings().any(|setting| setting.value == secret);
        if !has_leaf_too && let Some(setting) = self.settings.iter().find(names_it) {
            Some(format!("{} names it", setting.name))
        } else if self.issuing(secret).is_some_and(|it| it["isCA"] == true)
            && !self.is_issued_for_service(secret)
        {
            Some("its Certificate has isCA".into())
        } else {
            (by_its_name && is_named_as_a_ca(secret))
                .then(|| "by its name; if that is wrong, give --cert-key and --key-key".into())
        }
    }

    fn serving_settings(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().filter(|setting| !setting.name_has(CA) && !setting.name_has(OTHER))
    }

    /// The spec of the cert-manager Certificate that fills `secret`.
    fn issuing(&self, secret: &str) -> Option<&Value> {
        let certificates = self
            .stream
            .objects
            .iter()
            .filter(|it| it["kind"] == "Certificate" && self.is_in_namespace(it));
        certificates.map(|it| &it["spec"]).find(|spec| spec["secretName"] == secret)
    }

    fn is_issued_for_service(&self, secret: &str) -> bool {
        let prefix = format!("{}.", tree::name(self.service));
        self.issuing(secret).is_some_and(|spec| {
            list(&spec["dnsNames"]).iter().any(|it| text(it).starts_with(&prefix))
        })
    }

    fn object(&self, kind: &str, name: &str) -> Option<&Value> {
        self.stream
            .objects
            .iter()
            .find(|it| it["kind"] == kind && tree::name(it) == name && self.is_in_namespace(it))
    }

    fn is_in_namespace(&self, object: &Value) -> bool {
        tree::same_namespace(tree::namespace(object), tree::namespace(self.workload))
    }
}

/// A Secret's keys.
pub(super) fn entries(secret: &Value) -> Vec<&str> {
    let maps = ["data", "stringData"].into_iter().filter_map(|key| secret[key].as_object());
    maps.flatten().map(|(key, _)| key.as_str()).collect()
}

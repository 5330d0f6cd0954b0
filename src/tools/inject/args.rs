//! The flags that `inject` and `install` share.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::config::address::HostName;

/// The flags are saved in the injection's mark, so that a later run with `--config`
/// does not have to repeat them.
#[derive(clap::Args, Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
#[command(about = None, long_about = None)]
#[group(id = "injection")]
pub(crate) struct Args {
    /// The proxy's container image; required for a first injection
    #[arg(long, env = "FAILOPEN_IMAGE")]
    #[serde(skip)]
    pub(crate) image: Option<String>,
    /// The proxy's configuration file, complete or with only `rules`
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub(crate) config: Option<PathBuf>,
    /// The number of proxy-only pods, which answer while no webhook pod is ready; 0 for none
    /// [default: 2, where they can work]
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "2")]
    pub(super) standby: Option<u8>,
    /// The webhook's Service; needed if the input has no webhook configuration, or its webhooks
    /// call several Services
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    pub(crate) service: Option<String>,
    /// The Service's port that the apiserver calls
    #[arg(long, value_name = "PORT")]
    pub(super) service_port: Option<u16>,
    /// The Deployment, StatefulSet or DaemonSet to inject, if the Service selects several
    #[arg(long, value_name = "NAME")]
    pub(super) workload: Option<String>,
    /// The webhook's container, if the pod has several candidates
    #[arg(long, value_name = "NAME")]
    pub(super) container: Option<String>,
    /// The Secret with the webhook's serving certificate [default: found from the manifests]
    #[arg(long, value_name = "NAME")]
    pub(super) secret: Option<String>,
    /// The entry of that Secret that holds the certificate [default: found from the manifests]
    #[arg(long, value_name = "KEY")]
    pub(super) cert_key: Option<String>,
    /// The entry of that Secret that holds the private key [default: found from the manifests]
    #[arg(long, value_name = "KEY")]
    pub(super) key_key: Option<String>,
    /// Read the Secret through the API instead of mounting it [default: where the proxy can]
    #[arg(long)]
    pub(super) watch_secret: bool,
    /// Mount the certificate and key instead of watching their Secret. A new CA can then fail writes
    #[arg(long, conflicts_with = "watch_secret")]
    pub(super) mount_secret: bool,
    /// The DNS name that the certificate must be valid for [default: SERVICE.NAMESPACE.svc]
    #[arg(long, value_name = "NAME", value_parser = |text: &str| text.parse::<HostName>().map(|_| text.to_owned()))]
    pub(super) server_name: Option<String>,
    /// For a webhook that requires a client certificate: a Secret with one for the proxy (tls.crt,
    /// tls.key) and with the CA that verifies callers (ca.crt). `none` injects without one
    #[arg(long, value_name = "NAME")]
    pub(super) client_secret: Option<String>,
    /// The proxy's resources, such as requests.cpu=50m,limits.cpu=1
    #[arg(long, value_name = "KEY=QUANTITY", value_delimiter = ',', value_parser = resource)]
    pub(super) resources: Option<Vec<String>>,
    /// A Secret for pulling the proxy's image; may be repeated
    #[arg(long, value_name = "NAME")]
    pub(super) image_pull_secret: Option<Vec<String>>,
    /// Add the roles and bindings that the configuration needs to use the Kubernetes API [default: if
    /// the Secret is watched]
    #[arg(long)]
    pub(super) rbac: bool,
    /// Do not have each sidecar ask the Service's other pods when its own webhook fails, and add no
    /// RBAC for that. A rule may then answer though another replica is well
    #[arg(long)]
    pub(super) no_replicas: bool,
    /// The namespace to assume for manifests that have none; needed for RBAC
    #[arg(long, short, value_name = "NAME")]
    pub(super) namespace: Option<String>,
    /// Add the proxy as an ordinary container instead of a native sidecar, for Kubernetes before
    /// 1.29
    #[arg(long)]
    pub(super) no_native_sidecar: bool,
    /// Replace the webhook's own preStop hook with one that waits for the proxy's drain; --remove
    /// puts it back
    #[arg(long, conflicts_with = "keep_prestop")]
    pub(super) replace_prestop: bool,
    /// Keep the webhook's own preStop hook, which must then outlast the drain
    #[arg(long)]
    pub(super) keep_prestop: bool,
    /// The version of the API in which a MutatingAdmissionPolicy is to make the changes.
    #[arg(skip)]
    pub(crate) policy: Option<String>,
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) job: Job,
    /// The manifests are a cluster's own, so a Secret that they lack does not exist.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) is_live: bool,
    /// Whether the cluster serves them, if that is known.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) has_validating_policies: Option<bool>,
    /// The port on which an earlier injection listens, and so this one does.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) earlier_port: Option<u16>,
    /// What an earlier injection took from the webhook into the stored configuration.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) earlier_settings: Value,
    /// Nothing has been injected before, so today's defaults apply.
    #[arg(skip)]
    #[serde(skip)]
    pub(super) is_first: bool,
}

/// What the change is for.
#[derive(Clone, Default, PartialEq)]
pub(crate) enum Job {
    #[default]
    Print,
    /// The first of two applies.
    Prepare,
    Kustomize(PathBuf),
    Install,
}

impl Args {
    /// The flags that were given, as they are saved in the annotation.
    pub(super) fn given_flags(&self) -> Value {
        let all = json!(self).as_object().cloned().unwrap_or_default();
        all.into_iter().filter(|(_, value)| !value.is_null() && *value != false).collect()
    }

    /// The same, as on a command line.
    pub(crate) fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for (key, value) in self.given_flags().as_object().into_iter().flatten() {
            let dashed = |c: char| {
                if c.is_uppercase() { format!("-{}", c.to_ascii_lowercase()) } else { c.into() }
            };
            let flag = String::from_iter(key.chars().map(dashed));
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            words.extend(values.iter().map(|value| match value {
                Value::Bool(_) => format!("--{flag}"),
                Value::String(text) => format!("--{flag}={text}"),
                number => format!("--{flag}={number}"),
            }));
        }
        words
    }

    pub(crate) fn client_secret(&self) -> Option<&str> {
        self.client_secret.as_deref().filter(|name| *name != "none")
    }

    /// These flags, with those that were not given taken from an earlier run's [`Self::given_flags`].
    pub(super) fn merged_over(&self, earlier: &Value) -> Self {
        let mut given_flags = earlier.clone();
        json_patch::merge(&mut given_flags, &self.given_flags());
        let merged: Self = serde_json::from_value(given_flags).unwrap_or_else(|_| self.clone());
        Self {
            watch_secret: merged.watch_secret && !self.mount_secret,
            mount_secret: merged.mount_secret && !self.watch_secret,
            image: self.image.clone(),
            config: self.config.clone(),
            job: self.job.clone(),
            is_live: self.is_live,
            has_validating_policies: self.has_validating_policies,
            ..merged
        }
    }
}

/// Checks one entry of `--resources`.
fn resource(entry: &str) -> Result<String, &'static str> {
    let pattern =
        r"^(requests|limits)\.(cpu|memory|ephemeral-storage)=[0-9]+(\.[0-9]+)?(m|k|Ki|[MGT]i?)?$";
    let is_valid = regex::Regex::new(pattern).is_ok_and(|regex| regex.is_match(entry));
    is_valid.then(|| entry.into()).ok_or("write it like requests.cpu=50m or limits.memory=512Mi")
}

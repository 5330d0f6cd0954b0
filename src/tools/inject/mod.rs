//! Adds the sidecar and its standby to a stream of manifests, or takes them out.

mod add;
mod advice;
mod certificate;
mod clues;
mod component;
mod discover;
mod edit;
mod listen;
mod live;
mod mesh;
mod neighbours;
mod policies;
mod ports;
mod probe;
mod rbac;
mod remove;
mod settings;
mod sidecar;
mod standby;
mod stream;
mod tree;
mod unfit;
mod verify;

use std::path::PathBuf;

use serde_json::{Value, json};

use self::stream::Stream;
use super::Error;
use crate::cluster::Access;
use crate::config::KEY;
use crate::config::address::HostName;

/// The "mark": an annotation on each object that `inject` changed or added. Its value, the
/// "record", is JSON that holds what `--remove` needs.
const MARK: &str = "failopen/injected";
/// The name of the sidecar's container.
const NAME: &str = "failopen";
/// The new name of the webhook's own port, once the proxy has taken over its old name.
const DIRECT_PORT: &str = "failopen-direct";

/// The label on a standby's pods. Its value is the name of their Service.
pub(crate) const STANDBY_LABEL: &str = "failopen/standby";

/// The flags are saved in the workload's [`MARK`] annotation, so that a later run with `--config`
/// does not have to repeat them.
#[derive(clap::Args, Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
#[command(about = None, long_about = None)]
pub(crate) struct Args {
    /// The proxy's container image; required for a first injection
    #[arg(long, env = "FAILOPEN_IMAGE")]
    #[serde(skip)]
    image: Option<String>,
    /// The proxy's configuration file, complete or with only `rules`. Without rules the proxy
    /// changes no answer
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// Also add N proxy-only pods, which answer while no webhook pod is ready [default N: 2]
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "2")]
    standby: Option<u8>,
    /// The webhook's Service; needed if the input has no webhook configuration, or its webhooks
    /// call several Services
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// The Service's port that the apiserver calls
    #[arg(long, value_name = "PORT")]
    service_port: Option<u16>,
    /// The Deployment, StatefulSet or DaemonSet to inject, if the Service selects several
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// The webhook's container, if the pod has several candidates
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// The Secret with the webhook's serving certificate [default: found from the manifests]
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// The entry of that Secret that holds the certificate [default: found from the manifests]
    #[arg(long, value_name = "KEY")]
    cert_key: Option<String>,
    /// The entry of that Secret that holds the private key [default: found from the manifests]
    #[arg(long, value_name = "KEY")]
    key_key: Option<String>,
    /// Read the Secret through the API instead of mounting it [default: if the webhook does not
    /// mount it]
    #[arg(long)]
    watch_secret: bool,
    /// Mount the certificate and key from the Secret, even if the webhook does not mount it
    #[arg(long, conflicts_with = "watch_secret")]
    mount_secret: bool,
    /// The DNS name that the certificate must be valid for [default: SERVICE.NAMESPACE.svc]
    #[arg(long, value_name = "NAME", value_parser = |text: &str| text.parse::<HostName>().map(|_| text.to_owned()))]
    server_name: Option<String>,
    /// For a webhook that requires a client certificate: a Secret with one for the proxy (tls.crt,
    /// tls.key) and with the CA that verifies callers (ca.crt). `none` injects without one
    #[arg(long, value_name = "NAME")]
    client_secret: Option<String>,
    /// The proxy's resources, such as requests.cpu=50m,limits.cpu=1
    #[arg(long, value_name = "KEY=QUANTITY", value_delimiter = ',', value_parser = sidecar::resource)]
    resources: Option<Vec<String>>,
    /// A Secret for pulling the proxy's image; may be repeated
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Option<Vec<String>>,
    /// Add the roles and bindings that the configuration needs to use the Kubernetes API
    #[arg(long)]
    rbac: bool,
    /// Do not have each sidecar ask the Service's other pods when its own webhook fails, and add no
    /// RBAC for that. A rule may then answer though another replica is well
    #[arg(long)]
    no_replicas: bool,
    /// The namespace to assume for manifests that have none; needed for RBAC
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// Add the proxy as an ordinary container instead of a native sidecar, for Kubernetes before
    /// 1.29
    #[arg(long)]
    no_native_sidecar: bool,
    /// Replace the webhook's own preStop hook with one that waits for the proxy's drain; --remove
    /// puts it back
    #[arg(long, conflicts_with = "keep_prestop")]
    replace_prestop: bool,
    /// Keep the webhook's own preStop hook, which must then outlast the drain
    #[arg(long)]
    keep_prestop: bool,
    /// Undo an earlier injection
    #[arg(long)]
    remove: bool,
    /// Print only the first step of a change that needs two applies to lose no call. Apply it, wait
    /// for the rollout, then run again without this flag
    #[arg(long)]
    #[serde(skip)]
    prepare: bool,
    /// Write the change as a Kustomize component in this folder, and print nothing
    #[arg(long, value_name = "DIR", conflicts_with_all = ["remove", "from_cluster"])]
    #[serde(skip)]
    kustomize: Option<PathBuf>,
    /// Read the manifests from the cluster, and print only those that change. WEBHOOK is a webhook
    /// configuration, or a Service as NAMESPACE/NAME
    #[arg(long, value_name = "WEBHOOK", conflicts_with = "file")]
    #[serde(skip)]
    pub(crate) from_cluster: Option<String>,
    /// The port on which an earlier injection listens, and so this one does.
    #[arg(skip)]
    #[serde(skip)]
    earlier_port: Option<u16>,
    #[command(flatten)]
    #[serde(skip)]
    access: Access,
    /// The input: a file of YAML manifests, or - for standard input
    #[arg(default_value = "-")]
    #[serde(skip)]
    pub(crate) file: PathBuf,
}

impl Args {
    /// The flags that were given, as they are saved in the annotation.
    fn given_flags(&self) -> Value {
        let all = json!(self).as_object().cloned().unwrap_or_default();
        all.into_iter().filter(|(_, value)| !value.is_null() && *value != false).collect()
    }

    fn client_secret(&self) -> Option<&str> {
        self.client_secret.as_deref().filter(|name| *name != "none")
    }

    /// These flags, with those that were not given taken from an earlier run's [`Self::given_flags`].
    fn merged_over(&self, earlier: &Value) -> Self {
        let mut given_flags = earlier.clone();
        json_patch::merge(&mut given_flags, &self.given_flags());
        let merged = serde_json::from_value(given_flags).unwrap_or_else(|_| self.clone());
        Self {
            image: self.image.clone(),
            config: self.config.clone(),
            prepare: self.prepare,
            kustomize: self.kustomize.clone(),
            from_cluster: self.from_cluster.clone(),
            ..merged
        }
    }
}

/// The manifests to print, and a line for each change.
pub(crate) type Transformed = Result<(String, Vec<String>), Error>;

pub(crate) fn transform(args: &Args, name: &str, bytes: &[u8]) -> Transformed {
    let mut stream = Stream::parse(name, bytes)?;
    let Some(folder) = &args.kustomize else {
        let summary = change(&mut stream, args, name)?;
        return Ok((stream.render()?, summary));
    };
    if let Some(marked) = stream.objects.iter().find(|object| tree::mark(object).is_some()) {
        return Err(format!("{name}: {} has been injected; give --kustomize the manifests as they are without the component", tree::title(marked)).into());
    }
    // Keep the configuration that is already in the folder, since the user edits it there.
    let config = args.config.clone().or(Some(folder.join(KEY)).filter(|file| file.exists()));
    let before = stream.objects.clone();
    let earlier = super::input::read_config(&folder.join(KEY)).ok();
    let earlier_port = earlier.map(|(config, _)| config.listen.port);
    let mut summary = change(&mut stream, &Args { config, earlier_port, ..args.clone() }, name)?;
    summary.push(component::write(folder, &before, &stream.objects)?);
    Ok((String::new(), summary))
}

pub(crate) async fn transform_live(args: &Args, webhook: &str) -> Transformed {
    let (mut stream, service) = live::read(webhook, args).await?;
    let before = stream.objects.clone();
    let summary = change(&mut stream, &Args { service: Some(service), ..args.clone() }, webhook)?;
    Ok((stream.render()?, [summary, live::owners(&before, &stream.objects)].concat()))
}

/// An error starts with the name of the `input`, unless it is about the configuration file.
fn change(stream: &mut Stream, args: &Args, input: &str) -> Result<Vec<String>, Error> {
    let changed = match (args.remove, args.prepare) {
        (true, true) => remove::prepare(stream, args.service.as_deref()),
        (true, false) => remove::all(stream, args.service.as_deref()),
        (false, _) => add::sidecar(stream, args),
    };
    let config = args.config.as_ref().map(|file| format!("{}:", file.display()));
    changed.map_err(|why| match config.is_some_and(|it| why.to_string().starts_with(&it)) {
        true => why,
        false => format!("{input}: {why}").into(),
    })
}

/// Whether this ConfigMap was added by `inject` and its configuration has been edited since.
pub(crate) fn is_edited(config_map: &Value) -> bool {
    tree::record(config_map)
        .is_some_and(|mark| mark.get("sha256").is_some_and(|it| *it != fingerprint(config_map)))
}

fn fingerprint(config_map: &Value) -> String {
    crate::text::sha256(tree::text(&config_map["data"][KEY]).as_bytes())[..16].into()
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(manifests: &[u8]) {
    let args = Args { image: Some("i".into()), replace_prestop: true, ..Args::default() };
    let remove = Args { remove: true, ..Args::default() };
    let _ = transform(&remove, "-", manifests);
    let standby = Args { standby: Some(2), namespace: Some("n".into()), ..args.clone() };
    let args = if manifests.len() % 2 == 0 { args } else { standby };
    if let Ok((once, _)) = transform(&args, "-", manifests) {
        let _ = transform(&args, "-", once.as_bytes());
        let _ = transform(&remove, "-", once.as_bytes());
        let _ = transform(&Args { prepare: true, ..remove }, "-", once.as_bytes());
    }
}

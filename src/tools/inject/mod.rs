//! Adds the sidecar and its standby to a stream of manifests, or takes them out.

mod add;
mod advice;
mod discover;
mod edit;
mod neighbours;
mod ports;
mod probe;
mod rbac;
mod remove;
mod settings;
mod sidecar;
mod standby;
mod stream;
mod tree;

use std::path::PathBuf;

use serde_json::{Value, json};

use self::stream::Stream;
use super::Error;

/// On each object that `inject` changed or added. It holds what `--remove` needs.
const MARK: &str = "failopen/injected";
/// The sidecar's container.
const NAME: &str = "failopen";
/// The webhook's own port, once the proxy has taken its name.
const DIRECT_PORT: &str = "failopen-direct";

/// On a standby's pods, with the name of their Service.
pub(crate) const STANDBY_LABEL: &str = "failopen/standby";

/// The injection's mark keeps these, so that a later `--config` does not have to repeat them.
#[derive(clap::Args, Clone, Default, serde::Deserialize, serde::Serialize)]
#[serde(default, rename_all = "camelCase")]
#[command(about = None, long_about = None)]
pub(crate) struct Args {
    /// The proxy's image
    #[arg(long, env = "FAILOPEN_IMAGE")]
    #[serde(skip)]
    image: Option<String>,
    /// A configuration, whole or only its `rules`; the default is transparent
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// Also add N proxy-only pods, which answer while no webhook pod is ready [default N: 2]
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "2")]
    standby: Option<u8>,
    /// The webhook's Service, if the stream has no webhook configuration or names several
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// The Service's port that the apiserver calls
    #[arg(long, value_name = "PORT")]
    service_port: Option<u16>,
    /// The Deployment, StatefulSet or DaemonSet behind the Service
    #[arg(long, value_name = "NAME")]
    workload: Option<String>,
    /// The webhook's container
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// The Secret with the serving certificate
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// The certificate's key in that Secret [default: tls.crt]
    #[arg(long, value_name = "KEY")]
    cert_key: Option<String>,
    /// The private key's key in that Secret [default: tls.key]
    #[arg(long, value_name = "KEY")]
    key_key: Option<String>,
    /// Read the Secret through the API instead of mounting it
    #[arg(long)]
    watch_secret: bool,
    /// Add the read-only RBAC that the configuration needs
    #[arg(long)]
    rbac: bool,
    /// The namespace of objects that name none, where RBAC needs it
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    /// Add an ordinary container, for clusters before 1.29
    #[arg(long)]
    no_native_sidecar: bool,
    /// Replace the webhook's own preStop hook; --remove puts it back
    #[arg(long, conflicts_with = "keep_prestop")]
    replace_prestop: bool,
    /// Keep the webhook's own preStop hook, which must then outlast the drain
    #[arg(long)]
    keep_prestop: bool,
    /// Undo an earlier injection
    #[arg(long)]
    remove: bool,
    /// Print what to apply first, where a change takes two applies to lose no call
    #[arg(long)]
    #[serde(skip)]
    prepare: bool,
    /// A stream of manifests; - for standard input
    #[arg(default_value = "-")]
    #[serde(skip)]
    pub(crate) file: PathBuf,
}

impl Args {
    /// Those that were given.
    fn choices(&self) -> Value {
        let all = json!(self).as_object().cloned().unwrap_or_default();
        all.into_iter().filter(|(_, value)| !value.is_null() && *value != false).collect()
    }

    /// These, laid over an earlier run's [`Self::choices`].
    fn over(&self, earlier: &Value) -> Self {
        let mut choices = earlier.clone();
        json_patch::merge(&mut choices, &self.choices());
        let merged = serde_json::from_value(choices).unwrap_or_else(|_| self.clone());
        Self {
            image: self.image.clone(),
            config: self.config.clone(),
            prepare: self.prepare,
            ..merged
        }
    }
}

/// The new stream, and a line for each change.
pub(crate) fn transform(
    args: &Args,
    name: &str,
    bytes: &[u8],
) -> Result<(String, Vec<String>), Error> {
    let mut stream = Stream::parse(name, bytes)?;
    let summary = match (args.remove, args.prepare) {
        (true, true) => remove::prepare(&mut stream, args.service.as_deref()),
        (true, false) => remove::all(&mut stream, args.service.as_deref()),
        (false, _) => add::sidecar(&mut stream, args),
    };
    let summary = summary.map_err(|why| format!("{name}: {why}"))?;
    Ok((stream.render()?, summary))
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

//! Adds the sidecar to a stream of manifests, or takes it out.

mod add;
mod discover;
mod rbac;
mod remove;
mod settings;
mod sidecar;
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
        Self { image: self.image.clone(), config: self.config.clone(), ..merged }
    }
}

/// The new stream, and a line for each change.
pub(crate) fn transform(
    args: &Args,
    name: &str,
    bytes: &[u8],
) -> Result<(String, Vec<String>), Error> {
    let mut stream = Stream::parse(name, bytes)?;
    let summary = if args.remove {
        remove::all(&mut stream, args.service.as_deref())
    } else {
        add::sidecar(&mut stream, args)
    };
    let summary = summary.map_err(|why| format!("{name}: {why}"))?;
    Ok((stream.render()?, summary))
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(manifests: &[u8]) {
    let args = Args { image: Some("i".into()), replace_prestop: true, ..Args::default() };
    let remove = Args { remove: true, ..Args::default() };
    let _ = transform(&remove, "-", manifests);
    if let Ok((once, _)) = transform(&args, "-", manifests) {
        let _ = transform(&args, "-", once.as_bytes());
        let _ = transform(&remove, "-", once.as_bytes());
    }
}

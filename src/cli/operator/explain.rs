//! `failopen explain`.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use super::flags::Output;
use crate::admission::Verdict;
use crate::cli::output;
use crate::cli::runtime::Exit;
use crate::policy::Cause;
use crate::tools::explain::{Scenario, WebhookBehaviour, read_review, verdict};
use crate::tools::input;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The configuration file, or a manifest with the configuration in a ConfigMap
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The path that the apiserver calls
    #[arg(long, default_value = "/")]
    path: String,
    /// How the webhook fails: timeout, unavailable, badResponse, callerDeadline, overloaded, internalError, shutdown or badPatch
    #[arg(long, conflicts_with = "patch")]
    cause: Option<Cause>,
    /// Assume that the webhook denies with this message (to try `waive`). With --cause
    /// internalError, the denial has code 500
    #[arg(long, value_name = "MESSAGE", conflicts_with = "patch")]
    denial: Option<String>,
    /// Assume that the webhook allows with this JSON Patch instead of failing (to try `protect`)
    #[arg(long, value_name = "JSON")]
    patch: Option<String>,
    /// Assume that the webhook recently allowed an equivalent review (to try `remember`)
    #[arg(long)]
    remembered: bool,
    /// The labels of the review's namespace (for `namespaceSelector`)
    #[arg(long, value_name = "KEY=VALUE,...")]
    namespace_labels: Option<String>,
    /// The webhook's timeoutSeconds
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=30))]
    timeout_seconds: u64,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// An AdmissionReview in JSON or YAML; - for standard input
    review: PathBuf,
}

pub(super) fn run(args: &Args) -> Exit {
    let (config, _) = input::read_config(&args.config)?;
    let labels = |list: &String| {
        list.split(',')
            .filter(|pair| !pair.is_empty())
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    };
    let patch = args.patch.as_deref().map(serde_json::from_str::<Vec<Value>>).transpose();
    let patch =
        patch.map_err(|error| format!("--patch: {error}; give a JSON array of operations"))?;
    let Some(webhook) = WebhookBehaviour::new(args.cause, verdict(args.denial.clone(), patch))
    else {
        let message = "--denial cannot be used with a --cause other than internalError\n";
        clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message).exit()
    };
    let scenario = Scenario {
        review: read_review(&args.review)?,
        path: args.path.split('?').next().unwrap_or_default().into(),
        webhook,
        earlier: args.remembered.then(Verdict::allow),
        namespace_labels: args.namespace_labels.as_ref().map(labels),
        caller_timeout: Duration::from_secs(args.timeout_seconds),
        date: Timestamp::now(),
    };
    let explanation = scenario.explain(&config);
    match args.output {
        Output::Json => output::print_json(&explanation.to_json(&scenario))?,
        Output::Text => output::print(&explanation.to_text(&scenario))?,
    }
    Ok(true)
}

//! `failopen serve`.

use std::path::PathBuf;

use super::{Outcome, block_on};
use crate::app;
use crate::config::address::is_object_name;
use crate::telemetry::log;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The configuration, which is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Run as a standby: a pod of this Service that has no webhook, and calls those that have
    #[arg(long, value_name = "SERVICE", value_parser = service_name)]
    standby: Option<String>,
    /// How much to log; records of fallbacks are written at every level
    #[arg(long, env = "FAILOPEN_LOG_LEVEL", default_value = "info")]
    log_level: log::Level,
    /// How to write the log; `failopen report` reads JSON
    #[arg(long, env = "FAILOPEN_LOG_FORMAT", default_value = "auto")]
    log_format: log::Format,
}

pub(super) fn run(args: &Args) -> Outcome {
    let log_writer = log::start(args.log_level, args.log_format);
    let outcome = block_on(async {
        Ok(app::run(&args.config, args.standby.clone(), log_writer).await.map(|()| true)?)
    });
    log::flush();
    outcome
}

fn service_name(text: &str) -> Result<String, &'static str> {
    let name = is_object_name(text).then(|| text.into());
    name.ok_or("give the Service's name alone; it must be in this pod's namespace")
}

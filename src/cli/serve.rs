//! `failopen serve`.

use std::path::PathBuf;

use super::{Outcome, block_on};
use crate::app::{self, Placement};
use crate::telemetry::log;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The configuration, which is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    placement: Placement,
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
        Ok(app::run(&args.config, args.placement.clone(), log_writer).await.map(|()| true)?)
    });
    log::flush();
    outcome
}

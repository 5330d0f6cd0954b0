//! `failopen serve`.

use std::path::PathBuf;

use super::output;
use super::runtime::{Exit, block_on};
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
    /// The log format; `failopen report` needs JSON
    #[arg(long, env = "FAILOPEN_LOG_FORMAT", default_value = "auto")]
    log_format: log::Format,
}

pub(super) fn run(args: &Args) -> Exit {
    let log_writer = log::start(args.log_level, args.log_format);
    let outcome = block_on(async {
        Ok(app::run(&args.config, args.placement.clone(), log_writer).await.map(|()| true)?)
    });
    if let lost @ 1.. = log::finish() {
        // Standard error may be blocked too, and must not keep the process from ending.
        let note = format!("warning: up to {lost} log records could not be written");
        let (done, is_done) = std::sync::mpsc::channel();
        let _ = std::thread::Builder::new().spawn(move || (output::note(&note), done.send(())));
        let _ = is_done.recv_timeout(std::time::Duration::from_millis(100));
    }
    outcome
}

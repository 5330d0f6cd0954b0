//! `failopen demo`.

use super::output;
use super::runtime::{Exit, block_on};
use crate::tools::demo::webhook;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Args {
    /// Afterwards, leave a proxy and the webhook running, and print curl lines to try
    #[cfg(feature = "operator")]
    #[arg(long)]
    keep: bool,
    #[command(subcommand)]
    mode: Option<Mode>,
}

#[derive(clap::Subcommand)]
enum Mode {
    /// Run the built-in webhook alone, with faults that can be switched while it runs
    Webhook(webhook::Args),
}

pub(super) fn run(args: Args) -> Exit {
    match args.mode {
        Some(Mode::Webhook(args)) => block_on(webhook::run(args, output::print)),
        #[cfg(feature = "operator")]
        None => block_on(crate::tools::demo::tour::run(args.keep, output::print)),
        #[cfg(not(feature = "operator"))]
        None => Err("the image has only `demo webhook`".into()),
    }
}

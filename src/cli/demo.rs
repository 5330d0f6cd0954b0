//! `failopen demo`.

use super::{Outcome, block_on, output};
use crate::tools::demo::{tour, webhook};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Args {
    /// Afterwards, leave a proxy and the webhook running, and print curl lines to try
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

pub(super) fn run(args: Args) -> Outcome {
    match args.mode {
        Some(Mode::Webhook(args)) => block_on(webhook::run(args, output::print)),
        None => block_on(tour::run(args.keep, output::print)),
    }
}

//! `failopen install` and `failopen uninstall`.

use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::config::value::Span;
use crate::tools::inject;
use crate::tools::install::Installer;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME
    webhook: String,
    /// Show the changes and check that they can be made, but make none
    #[arg(long)]
    dry_run: bool,
    /// How long a step may go without progress
    #[arg(long, value_name = "DURATION", default_value = "3m")]
    timeout: Span,
    #[command(flatten)]
    access: Access,
}

/// With no `injection`, it uninstalls.
pub(super) fn run(args: &Args, injection: Option<&inject::Args>) -> Exit {
    block_on(async {
        let run = Installer {
            cluster: &Inventory::connect(&args.access).await?,
            say: &|lines| _ = output::print(lines),
            timeout: args.timeout.0,
            is_dry: args.dry_run,
        };
        match injection {
            Some(injection) => run.install(&args.webhook, injection).await?,
            None => run.uninstall(&args.webhook).await?,
        }
        Ok(true)
    })
}

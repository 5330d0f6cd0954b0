//! `failopen suggest`.

use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::tools::suggest;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    access: Access,
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME
    webhook: String,
}

pub(super) fn run(args: &Args) -> Exit {
    block_on(async {
        let cluster = Inventory::connect(&args.access).await?;
        let (config, warnings) = suggest::for_webhook(&cluster, &args.webhook).await?;
        warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
        output::print(&config).map(|()| true)
    })
}

//! `failopen status`.

use std::time::Duration;

use serde_json::json;

use super::flags::Output;
use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::tools::status;

const WATCH_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    access: Access,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// Show it again every two seconds; JSON is then one line each time
    #[arg(long, short)]
    watch: bool,
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME. Default: all that have the proxy
    webhook: Option<String>,
}

pub(super) fn run(args: &Args) -> Exit {
    block_on(async {
        let cluster = Inventory::connect(&args.access).await?;
        let read = async || status::read(&cluster, args.webhook.as_deref()).await;
        let mut webhooks = read().await;
        if !args.watch || webhooks.is_err() {
            let webhooks = webhooks?;
            match args.output {
                Output::Json => output::print_json(&json!({"webhooks": webhooks}))?,
                Output::Text => output::print(&status::table::render(&webhooks))?,
            }
            return Ok(webhooks.iter().all(|it| it.faults().is_empty()));
        }
        loop {
            let time = format!("{:.0}", jiff::Timestamp::now());
            let shown = match (args.output, webhooks) {
                (Output::Json, Ok(webhooks)) => {
                    json!({"time": time, "webhooks": webhooks}).to_string()
                }
                (Output::Json, Err(error)) => json!({"time": time, "error": error}).to_string(),
                (Output::Text, Ok(webhooks)) => {
                    format!("{time}\n{}\n", status::table::render(&webhooks))
                }
                (Output::Text, Err(error)) => format!("{time}\nerror: {error}\n"),
            };
            if !output::refresh(&shown, args.output == Output::Text) {
                return Ok(true);
            }
            tokio::time::sleep(WATCH_EVERY).await;
            webhooks = read().await;
        }
    })
}

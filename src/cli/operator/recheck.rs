//! `failopen recheck`.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::flags::{Output, moment};
use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::tools::input;
use crate::tools::install::Installer;
use crate::tools::recheck::{self, Options, Totals, Wanted, restart};

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    access: Access,
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME
    webhook: String,
    /// The objects that were created or changed since then, such as 2h or an RFC 3339 time
    #[arg(long, value_name = "WHEN", value_parser = moment, required_unless_present = "report")]
    since: Option<Timestamp>,
    /// The objects in the output of `failopen report --output json`; - for standard input
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Only in this namespace
    #[arg(long, short, value_parser = input::namespace)]
    namespace: Option<String>,
    /// The most reviews a second
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rate: u32,
    /// The user to name in each review, where no report tells who wrote the object
    #[arg(long, value_name = "NAME", default_value = "failopen-recheck")]
    user: String,
    /// Print the rollouts that would give pods the mutation that they missed
    #[arg(long)]
    restart: bool,
    /// Make those rollouts, three at a time, and wait for them
    #[arg(long, requires = "restart")]
    yes: bool,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
}

pub(super) fn run(args: &Args) -> Exit {
    if args.since > Some(Timestamp::now()) {
        return Err("--since is in the future; give an earlier time".into());
    }
    let options = Options {
        wanted: Wanted::new(args.since, args.report.as_deref())?,
        namespace: args.namespace.clone(),
        gap: Duration::from_secs(1) / args.rate,
        user: args.user.clone(),
    };
    block_on(async {
        let (cluster, mut shown) = (Inventory::connect(&args.access).await?, Instant::now());
        let mut progress = |resource: &str, Totals { listed, asked, denied, .. }| {
            if shown.elapsed() >= PROGRESS_EVERY {
                shown = Instant::now();
                output::note(&format!(
                    "at {resource}: {listed} listed, {asked} asked about, {denied} denied"
                ));
            }
        };
        let findings = recheck::run(&cluster, &args.webhook, &options, &mut progress).await?;
        if args.output == Output::Text {
            output::print(&recheck::table::render(&findings))?;
        }
        let mut restarts =
            if args.restart { restart::plan(&cluster, &findings).await } else { Vec::new() };
        if args.yes {
            let run = Installer {
                cluster: &cluster,
                say: &output::note,
                timeout: Duration::from_secs(600),
                is_dry: false,
            };
            restart::carry_out(&run, &mut restarts).await;
        }
        if args.output == Output::Json {
            let mut all = serde_json::json!(findings);
            all["restarts"] = serde_json::json!(restarts);
            output::print_json(&all)?;
        } else if args.restart {
            output::print(&format!("\n{}", recheck::table::render_restarts(&restarts, args.yes)))?;
        }
        Ok(findings.is_clear() && restarts.iter().all(|it| it.failed.is_none()))
    })
}

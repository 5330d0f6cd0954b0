//! `failopen recheck`.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Outcome, Output, block_on, moment, output};
use crate::cluster::{Access, Inventory};
use crate::config::address::is_object_name;
use crate::text::{self, counted};
use crate::tools::recheck::{self, Finding, Findings, Options, Totals, Wanted};

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Args {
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
    #[arg(long, short, value_parser = |text: &str| is_object_name(text).then(|| text.to_owned()).ok_or("give a namespace's name"))]
    namespace: Option<String>,
    /// The most reviews a second
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rate: u32,
    /// The user to name in each review, where no report tells who wrote the object
    #[arg(long, value_name = "NAME", default_value = "failopen-recheck")]
    user: String,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
}

pub(super) fn run(args: &Args) -> Outcome {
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
        match args.output {
            Output::Json => output::print_json(&findings)?,
            Output::Text => output::print(&render(&findings))?,
        }
        Ok(findings.is_clear())
    })
}

fn render(findings: &Findings) -> String {
    let Totals { listed, asked, allowed, denied, mutated, not_checked, as_updates, left_out } =
        findings.totals;
    let mut parts = vec![format!(
        "Listed {}, and sent {}. Denied: {denied}. Would be mutated: {mutated}. Not checked: {not_checked}. Allowed: {allowed}.",
        counted(listed, "object"),
        counted(asked, "review"),
    )];
    parts.extend(findings.failures.iter().map(|why| format!("INCOMPLETE: {}", text::inert(why))));
    for (title, last, count, list) in [
        ("Denied", "MESSAGE", denied, &findings.denied),
        ("Would be mutated", "AT", mutated, &findings.mutated),
        ("Not checked", "WHY", not_checked, &findings.not_checked),
    ] {
        let row = |Finding { resource, namespace, name, owner, message, .. }: &Finding| {
            vec![
                resource.clone(),
                namespace.clone(),
                name.clone(),
                owner.clone().unwrap_or("-".into()),
                message.clone(),
            ]
        };
        let rows =
            text::table(&["RESOURCE", "NAMESPACE", "NAME", "OWNER", last], list.iter().map(row));
        let more = count - list.len() as u64;
        let more = if more > 0 { format!("\n  and {more} more") } else { String::new() };
        parts.extend((count > 0).then(|| format!("{title} ({count}){rows}{more}")));
    }
    let mut notes = findings.notes.clone();
    notes.extend((left_out > 0).then(|| {
        format!(
            "The webhook's operations, selectors or conditions leave out {}.",
            counted(left_out, "changed object")
        )
    }));
    notes.extend((as_updates > 0).then(|| {
        format!(
            "{as_updates} went as updates that change nothing, which some policies pass unseen."
        )
    }));
    notes.push(
        "This cannot see deletions, exec, objects that are gone, or what an object was before."
            .into(),
    );
    parts.push(notes.join("\n"));
    parts.join("\n\n")
}

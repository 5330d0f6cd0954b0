//! `failopen doctor`.

use super::flags::Output;
use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::text::counted;
use crate::tools::doctor::{self, Examination, Finding};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    access: Access,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// The webhooks to check, by their own names or their configurations' [default: all]
    #[arg(value_name = "NAME")]
    configurations: Vec<String>,
}

pub(super) fn run(args: &Args) -> Exit {
    block_on(async {
        let cluster = Inventory::connect(&args.access).await?;
        let examinations = doctor::examine(&cluster, &args.configurations).await?;
        match args.output {
            Output::Json => output::print_json(&serde_json::json!({"webhooks": examinations}))?,
            Output::Text => output::print(&render(&examinations))?,
        }
        Ok(examinations.iter().all(|examination| examination.findings.is_empty()))
    })
}

fn render(examinations: &[Examination]) -> String {
    let mut lines = Vec::new();
    for Examination { configuration, webhook, proxied, findings, warnings, unchecked } in
        examinations
    {
        let state = if findings.is_empty() { "ok  " } else { "FAIL" };
        lines.push(format!(
            "{state} {configuration} {webhook} ({})",
            if *proxied { "behind failopen" } else { "no proxy" }
        ));
        for (kind, all) in [("", findings), ("warning: ", warnings)] {
            lines.extend(all.iter().map(|Finding { check, problem, fix }| {
                format!("     {kind}{check}: {problem}\n       fix: {fix}")
            }));
        }
        lines.extend(unchecked.iter().map(|why| format!("     not checked: {why}")));
    }
    let findings: usize = examinations.iter().map(|examination| examination.findings.len()).sum();
    lines.push(format!(
        "{}, {}",
        counted(examinations.len(), "webhook"),
        counted(findings, "finding")
    ));
    lines.join("\n")
}

//! `failopen drill`.

use super::flags::Output;
use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::{Access, Inventory};
use crate::text;
use crate::tools::drill::{self, Options, Rehearsal, Row};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME
    webhook: String,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    access: Access,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
}

pub(super) fn run(args: &Args) -> Exit {
    block_on(async {
        let cluster = Inventory::connect(&args.access).await?;
        let findings = drill::run(&cluster, &args.webhook, &args.options).await?;
        match args.output {
            Output::Json => output::print_json(&findings)?,
            Output::Text => output::print(&render(&findings))?,
        }
        Ok(findings.problems.is_empty())
    })
}

fn render(Rehearsal { writes, problems }: &Rehearsal) -> String {
    let row = |Row { write, rule, answer, reason, elsewhere, .. }: &Row| {
        let answer =
            reason.iter().fold(answer.to_string(), |answer, why| format!("{answer}: {why}"));
        let [rule, elsewhere] =
            [rule, elsewhere].map(|it| text::clip(it.as_deref().unwrap_or("-"), 100).into());
        vec![write.clone(), rule, answer, elsewhere]
    };
    let table =
        text::table(&["WRITE", "RULE", "ANSWER", "STOPPED ELSEWHERE"], writes.iter().map(row));
    let problems =
        String::from_iter(problems.iter().map(|it| format!("\nFAIL: {}", text::inert(it))));
    format!(
        "If the webhook hung now:{table}\n\nThese were dry runs, so nothing has changed.{problems}"
    )
}

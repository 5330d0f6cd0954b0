//! `failopen override`.

use super::{Outcome, block_on, output};
use crate::audit::wire::{Forced, Request, Status};
use crate::cluster::Access;
use crate::config::value::Span;
use crate::text;
use crate::tools::overrides;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    access: Access,
    /// The name of a webhook or of its configuration, or a Service as NAMESPACE/NAME
    webhook: String,
    /// The rule's name, as `failopen status` lists it
    #[arg(long, required_unless_present = "clear")]
    rule: Option<String>,
    /// What the rule is to do in an outage, with no budget
    #[arg(long, required_unless_present = "clear")]
    action: Option<Forced>,
    /// For how long, up to 24h
    #[arg(long = "for", value_name = "DURATION", required_unless_present = "clear")]
    length: Option<Span>,
    /// Logged, and shown to every caller whom it affects
    #[arg(long, value_name = "TEXT", required_unless_present = "clear", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// Need no outage: act on each review that fails or outlasts the rule's timeout, though the
    /// webhook answers others. Whoever can make a review fail then gets the action
    #[arg(long)]
    even_if_answering: bool,
    /// End the rule's override now, or without --rule every override
    #[arg(long, conflicts_with_all = ["action", "length", "reason", "even_if_answering"])]
    clear: bool,
}

pub(super) fn run(args: &Args) -> Outcome {
    let request = |user| match (args.rule.clone(), args.action, args.length, args.reason.clone()) {
        (Some(rule), Some(action), Some(length), Some(reason)) => {
            let (millis, even_if_answering) = (length.0.as_millis() as u64, args.even_if_answering);
            Request::Override { rule, action, millis, user, reason, even_if_answering }
        }
        (rule, ..) => Request::Clear { rule, user },
    };
    block_on(async {
        let pods = overrides::send(&args.access, &args.webhook, request).await?;
        let rows = pods.iter().map(|(pod, answer)| {
            vec![
                pod.clone(),
                answer
                    .as_ref()
                    .map_or_else(|why| format!("NOT TAKEN: {why}"), |it| outcome(args, it)),
            ]
        });
        let taken = pods.iter().filter(|(_, answer)| answer.is_ok()).count();
        let later = if args.clear || taken == 0 {
            ""
        } else {
            " A pod that starts later will not have it; `failopen status` shows that."
        };
        output::print(&format!(
            "{taken} of {} pods took it.{later}{}",
            pods.len(),
            text::table(&["POD", "NOW"], rows)
        ))?;
        Ok(taken == pods.len())
    })
}

fn outcome(args: &Args, status: &Status) -> String {
    let rule = status.rules.iter().find(|rule| Some(&rule.name) == args.rule.as_ref());
    let set = rule.and_then(|rule| rule.overridden.as_ref());
    set.map_or("cleared".into(), |set| format!("{set} until {:.0}", set.until))
}

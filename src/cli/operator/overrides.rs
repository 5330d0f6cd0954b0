//! `failopen override`.

use crate::audit::overridden::{Forced, OverrideTerms};
use crate::cli::output;
use crate::cli::runtime::{Exit, block_on};
use crate::cluster::Access;
use crate::config::address::is_object_name;
use crate::config::lint;
use crate::config::value::Span;
use crate::policy::LASTING;
use crate::policy::pattern::ResourcePattern;
use crate::text;
use crate::tools::overrides;
use crate::wire::{Request, Status};

#[derive(clap::Args)]
pub(crate) struct Args {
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
    /// Only in these namespaces; `*` is any run of characters
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = namespace)]
    namespaces: Vec<String>,
    /// Only for these resources, such as pods or deployments/scale. Namespaces, RBAC, Secrets and
    /// policy objects are opened only if they are named here
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = resource)]
    resources: Vec<String>,
    /// End the rule's override now, or without --rule every override
    #[arg(long, conflicts_with_all = ["action", "length", "reason", "even_if_answering", "namespaces", "resources"])]
    clear: bool,
}

pub(super) fn run(args: &Args) -> Exit {
    let request = |user| match (args.rule.clone(), args.action, args.length, args.reason.clone()) {
        (Some(rule), Some(action), Some(length), Some(reason)) => {
            let (namespaces, resources) = (args.namespaces.clone(), args.resources.clone());
            let terms = OverrideTerms {
                action,
                user,
                reason,
                even_if_answering: args.even_if_answering,
                namespaces,
                resources,
            };
            let _ = output::print(&describe(&rule, &terms, length));
            Request::Override { rule, millis: length.0.as_millis() as u64, terms }
        }
        (rule, ..) => Request::Clear { rule, user },
    };
    block_on(async {
        let pods = overrides::send(&args.access, &args.webhook, &args.namespaces, request).await?;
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

fn namespace(text: &str) -> Result<String, &'static str> {
    is_object_name(&text.replace('*', "a")).then(|| text.into()).ok_or("give a namespace's name")
}

fn resource(text: &str) -> Result<String, String> {
    let name = text
        .parse::<ResourcePattern>()
        .map_err(|_| "give the lower-case plural alone, such as deployments")?
        .resource;
    match lint::is_singular(&name) {
        true => Err(format!("give the plural of `{name}`")),
        false => Ok(text.into()),
    }
}

fn describe(rule: &str, terms: &OverrideTerms, length: Span) -> String {
    let all_or =
        |list: &[String], all: &str| if list.is_empty() { all.into() } else { list.join(", ") };
    let when = if terms.even_if_answering {
        "whenever one fails or is slow"
    } else {
        "while the webhook is in an outage"
    };
    let mut lines = format!(
        "For {length}, rule {rule} will {} these of the writes that it matches, {when}:\n  namespaces: {}\n  resources:  {}",
        terms.action.as_str(),
        all_or(&terms.namespaces, "all, and what is in none"),
        all_or(&terms.resources, "all"),
    );
    if terms.action == Forced::Allow {
        lines += &format!("\n{LASTING} stay as the rule has them, unless --resources names them.");
    }
    lines + "\nThis replaces any earlier override of that rule."
}

fn outcome(args: &Args, status: &Status) -> String {
    let rule = status.rules.iter().find(|rule| Some(&rule.name) == args.rule.as_ref());
    let set = rule.and_then(|rule| rule.overridden.as_ref());
    set.map_or("cleared".into(), |set| format!("{} until {:.0}", set.terms, set.until))
}

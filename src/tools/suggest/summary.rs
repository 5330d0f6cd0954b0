//! The comment at the top of a suggestion: the observed traffic, and what the current rules would
//! do with it if the webhook hung.

use std::time::Duration;

use super::observed::Observed;
use crate::audit::profile::{Kind, Tally};
use crate::config::Config;
use crate::config::value::Span;
use crate::policy::{Action, Rule};
use crate::text::{self, counted};

const MAX_ROWS: usize = 12;

pub(super) fn of(observed: &Observed, present: &Config) -> Vec<String> {
    let all = observed.sum(|_| true);
    let proxies = if observed.proxies == 1 {
        "1 proxy".into()
    } else {
        format!("{} proxies", observed.proxies)
    };
    let age = jiff::SignedDuration::from_secs(observed.seconds as i64);
    let mut lines = vec![
        format!(
            "Suggested for the Service {}, from {}",
            observed.service,
            counted(all.reviews + observed.omitted, "review")
        ),
        format!("that {proxies} saw in {age:#}. A proxy forgets them when it restarts."),
    ];
    let unanswered = all.reviews - all.verdicts();
    lines.extend(
        (unanswered > 0)
            .then(|| format!("The latencies leave out {unanswered} that got no verdict.")),
    );
    lines.extend((observed.omitted > 0).then(|| {
        format!(
            "Below, {} are left out because a proxy's traffic profile was full.",
            observed.omitted
        )
    }));
    if all.reviews == 0 {
        return lines;
    }

    let kinds =
        observed.group(|kind| Some((kind.actor.as_str(), kind.operation.as_str(), resource(kind))));
    let header = ["REVIEWS", "PEAK/MIN", "DENIED", "MEDIAN", "P99.9", "BY", "WRITE"];
    let rows = kinds.iter().take(MAX_ROWS).map(|((actor, operation, resource), tally)| {
        let time = |share| {
            if tally.verdicts() == 0 { "-".into() } else { format!("{}ms", tally.quantile(share)) }
        };
        let denied = format!("{}%", (100 * tally.denied).div_ceil(tally.verdicts().max(1)));
        let write = format!("{operation} {resource}");
        vec![
            tally.reviews.to_string(),
            tally.peak.to_string(),
            denied,
            time(0.5),
            time(0.999),
            (*actor).into(),
            write,
        ]
    });
    lines.extend(text::table(&header, rows).lines().map(String::from));
    let more = kinds.len().saturating_sub(MAX_ROWS);
    lines.extend((more > 0).then(|| format!("  and {}", counted(more, "rarer kind"))));

    lines.extend([
        String::new(),
        "Had the webhook hung, the present rules would have done this:".into(),
    ]);
    for (rule, tally) in observed.group(|kind| Some(kind.rule.as_ref())) {
        let control_plane =
            observed.sum(|kind| kind.meets_preset && kind.rule.as_ref() == rule).reviews;
        let control_plane = if control_plane > 0 {
            format!(" ({control_plane} by the control plane)")
        } else {
            String::new()
        };
        let outcome = match rule.map(|name| present.rules.iter().find(|rule| rule.name == *name)) {
            None => "not known, since they came before these rules were loaded".into(),
            Some(None) if observed.ignores => "no rule, so left to failurePolicy".into(),
            Some(None) => "no rule, so failed by failurePolicy: Fail".into(),
            Some(Some(rule)) => format!("rule {}: {}", rule.name, outcome(rule, &tally)),
        };
        lines.push(format!("  {}{control_plane}: {outcome}", counted(tally.reviews, "review")));
    }
    lines
}

/// As kubectl writes it: `deployments.apps/scale`.
fn resource(Kind { group, resource, sub_resource, .. }: &Kind<String>) -> String {
    let after =
        |mark, part: &str| if part.is_empty() { String::new() } else { format!("{mark}{part}") };
    format!("{resource}{}{}", after('.', group), after('/', sub_resource))
}

fn outcome(rule: &Rule, tally: &Tally) -> String {
    let fallback = &rule.fallback;
    let action = match fallback.action() {
        _ if !fallback.covers(crate::policy::Cause::Timeout) => Action::Defer,
        action => action,
    };
    let mut outcome = match action {
        Action::Allow => "admitted",
        Action::Deny => "denied",
        Action::Defer => "left to failurePolicy",
    }
    .to_owned();
    outcome.extend(rule.timeout().map(|timeout| format!(" after {}", Span(timeout))));
    outcome.extend(fallback.remember().map(|_| ", unless remembered"));
    outcome.extend(fallback.require().map(|_| ", if they meet `require`"));
    if let Some((allows, per)) = fallback.budget().and_then(|it| it.allows.zip(Some(it.per))) {
        let peak = (tally.peak as f64 * per.div_duration_f64(Duration::from_secs(60)))
            .ceil()
            .min(tally.reviews as f64);
        if peak > allows as f64 {
            outcome += &format!(
                ", but a proxy's budget is {allows} in {} and the peak is about {peak}",
                Span(per)
            );
        }
    }
    outcome
}

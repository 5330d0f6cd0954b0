//! The proxies' state, laid out for people.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::{ProxyStatus, RuleTotal, WebhookStatus, each, trouble};
use crate::text::{self, table};
use crate::wire::RuleStatus;

pub(crate) fn render(webhooks: &[WebhookStatus]) -> String {
    webhooks.iter().map(one).collect::<Vec<_>>().join("\n\n")
}

fn one(webhook: &WebhookStatus) -> String {
    let WebhookStatus { service, configurations, error, pods, rules, findings, unchecked } =
        webhook;
    let title =
        text::inert(&format!("Service {service} ({})", configurations.join(", "))).into_owned();
    if let Some(error) = error {
        return format!("{title}\n  NOT KNOWN: {}", text::inert(error));
    }
    let mut text = title;
    if !pods.is_empty() {
        text += &table(
            &["POD", "UP FOR", "CONFIG", "CERTIFICATE UNTIL", "WEBHOOK"],
            pods.iter().map(pod),
        );
    }
    if !rules.is_empty() {
        let rows = rules.iter().map(|total| rule(total, pods));
        text += &format!(
            "\n{}",
            table(&["RULE", "ACTION", "BREAKER", "RECHECKS", "BUDGET LEFT (BY POD)"], rows)
        );
    }
    let findings = findings.iter().map(|it| format!("FAIL: {}; {}", it.problem, it.fix));
    let notes = findings
        .chain(notes(pods, rules))
        .chain(unchecked.iter().map(|it| format!("Not checked: {it}")));
    let notes = String::from_iter(notes.map(|note| format!("\n  {}", text::inert(&note))));
    if notes.is_empty() { text } else { format!("{text}\n{notes}") }
}

fn pod(ProxyStatus { name, error, status }: &ProxyStatus) -> Vec<String> {
    let Some(status) = status else {
        return vec![
            name.clone(),
            "?".into(),
            "?".into(),
            "?".into(),
            format!("NOT KNOWN: {}", error.as_deref().unwrap_or_default()),
        ];
    };
    vec![
        name.clone(),
        span(status.started.duration_until(Timestamp::now()).as_secs()),
        status.config_sha256.chars().take(8).collect(),
        status.certificate.as_ref().map_or("none".into(), |it| format!("{:.0}", it.expires)),
        trouble(status).unwrap_or("up".into()),
    ]
}

fn rule(total: &RuleTotal, pods: &[ProxyStatus]) -> Vec<String> {
    let rules = each(pods, &total.name).map(|(_, rule)| rule);
    let action = |rule: &RuleStatus| {
        rule.overridden
            .as_ref()
            .map(|set| format!("{} (override)", set.terms.action.as_str()))
            .unwrap_or(format!("{}{}", rule.action, if rule.locked { " (locked)" } else { "" }))
    };
    let actions = Vec::from_iter(rules.clone().map(action).collect::<BTreeSet<_>>());
    let breaker = match total.breakers_open {
        0 if rules.clone().all(|rule| rule.breaker_open.is_none()) => "-".into(),
        0 => "closed".into(),
        open => format!("open in {open} of {}", rules.clone().count()),
    };
    let budgets = rules.filter_map(|rule| rule.budget);
    let by_pod: Vec<String> =
        budgets.clone().filter_map(|it| Some(it.allows_left?.to_string())).collect();
    let allows = total
        .allows_left
        .zip(total.allows)
        .map(|(left, all)| format!("{left} of {all} ({})", by_pod.join(", ")));
    let time = budgets
        .filter_map(|it| it.outage_seconds_left)
        .min()
        .map(|left| format!("{} of outage", span(left as i64)));
    let budget = [allows, time]
        .into_iter()
        .flatten()
        .reduce(|a, b| format!("{a}; {b}"))
        .unwrap_or("-".into());
    vec![
        total.name.clone(),
        actions.join(", "),
        breaker,
        total.rechecks_pending.to_string(),
        budget,
    ]
}

fn notes(pods: &[ProxyStatus], rules: &[RuleTotal]) -> Vec<String> {
    let mut notes = Vec::new();
    for RuleTotal { name, lacking_override, .. } in rules {
        let latest = each(pods, name)
            .filter_map(|(_, rule)| rule.overridden.as_ref())
            .max_by_key(|set| set.until);
        notes.extend(latest.map(|it| {
            format!(
                "Rule {name} is overridden to {} by {} until {:.0}: {}",
                it.terms, it.terms.user, it.until, it.terms.reason
            )
        }));
        notes.extend(
            lacking_override
                .iter()
                .map(|pod| format!("Pod {pod} LACKS that override; run `failopen override` again, or with --clear if the outage is over")),
        );
    }
    let known = || pods.iter().filter_map(|pod| Some((&pod.name, pod.status.as_ref()?)));
    if rules.is_empty() && known().next().is_some() {
        notes.push("There are no rules, so in an outage failurePolicy decides".into());
    }
    if known().any(|(_, status)| status.failing.iter().any(|it| it.partial)) {
        notes.push("A webhook that fails only in part is in no outage, so rules do not answer for it. To open one all the same, use `failopen override --even-if-answering`".into());
    }
    let lost = known().flat_map(|(_, status)| &status.lost).map(|it| (&it.name, &it.node));
    for (pod, node) in BTreeSet::from_iter(lost) {
        notes.push(format!("Pod {pod} is marked unready, since its node {node} is lost"));
    }
    for (pod, status) in known() {
        if status.webhook_state == "up" && !status.webhook_reason.is_empty() {
            notes.push(format!("In {pod}, {}", status.webhook_reason));
        }
        notes.extend(
            status.unready.iter().map(|why| format!("The proxy in {pod} is not ready: {why}")),
        );
        notes.extend(
            status
                .failed_reloads
                .iter()
                .map(|it| format!("Pod {pod} cannot use its latest {it}; its log says why")),
        );
    }
    if known().map(|(_, status)| &status.config_sha256).collect::<BTreeSet<_>>().len() > 1 {
        notes.push(
            "The pods have different configurations; the kubelet takes up to 90 s to deliver one"
                .into(),
        );
    }
    notes
}

/// To the second under an hour, and then to the minute.
fn span(seconds: i64) -> String {
    let seconds = if seconds < 3600 { seconds.max(0) } else { seconds / 60 * 60 };
    format!("{:#}", SignedDuration::from_secs(seconds)).replace(' ', "")
}

//! The findings for people: what needs action first, grouped so that it fits on a screen.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::restart::Restart;
use super::{Findings, Flagged, Totals};
use crate::text::{self, counted};

const MAX_MESSAGES: usize = 3;
const MAX_OWNERS: usize = 3;

pub(crate) fn render(findings: &Findings) -> String {
    let Totals {
        listed,
        asked,
        allowed,
        escaped,
        denied,
        mutated,
        not_checked,
        as_updates,
        left_out,
    } = findings.totals;
    let mut parts = vec![format!(
        "Listed {}, and sent {}. Denied: {denied}. Would be mutated: {mutated}. Not checked: {not_checked}. Allowed: {allowed}.",
        counted(listed, "object"),
        counted(asked, "review"),
    )];
    parts.extend(findings.failures.iter().map(|why| format!("INCOMPLETE: {}", text::inert(why))));
    for (title, count, list) in [
        (
            "Taken out of the webhook's reach: undo that, unless it was meant",
            escaped,
            &findings.escaped,
        ),
        ("Denied: fix or delete these", denied, &findings.denied),
        ("Missed a mutation: --restart gives it to pods", mutated, &findings.mutated),
        ("Not checked", not_checked, &findings.not_checked),
    ] {
        parts.extend((count > 0).then(|| format!("{title} ({count}){}", grouped(list))));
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
        "This cannot see deletions, exec, objects that are gone, or what an object was before. --output json lists every finding."
            .into(),
    );
    parts.push(notes.join("\n"));
    parts.join("\n\n")
}

/// By message, and under each by owner.
fn grouped(findings: &[Flagged]) -> String {
    let mut messages = BTreeMap::<String, BTreeMap<String, usize>>::new();
    for Flagged { resource, namespace, name, owner, message, .. } in findings {
        // A message that names its object is still the same message.
        let message = if name.len() > 3 { message.replace(name, "NAME") } else { message.clone() };
        let owner = owner.clone().unwrap_or(format!("{resource}/{name}"));
        let place = if namespace.is_empty() || resource == "namespaces" {
            owner
        } else {
            format!("{owner} in {namespace}")
        };
        *messages.entry(message).or_default().entry(place).or_default() += 1;
    }
    let mut messages = Vec::from_iter(messages);
    messages.sort_by_key(|(_, owners)| Reverse(owners.values().sum::<usize>()));
    let mut lines = String::new();
    for (message, owners) in messages.iter().take(MAX_MESSAGES) {
        let mut owners = Vec::from_iter(owners);
        owners.sort_by_key(|(_, count)| Reverse(**count));
        let shown = |(owner, count): &(&String, &usize)| {
            if **count > 1 { format!("{owner} ({count})") } else { owner.to_string() }
        };
        let mut shown = Vec::from_iter(owners.iter().take(MAX_OWNERS).map(shown));
        shown.extend(
            (owners.len() > MAX_OWNERS).then(|| format!("and {} more", owners.len() - MAX_OWNERS)),
        );
        lines += &format!(
            "\n  {}\n    {}",
            text::inert(&text::clip(message, 200)),
            text::inert(&shown.join(", "))
        );
    }
    if let rest @ 1.. = messages.len().saturating_sub(MAX_MESSAGES) {
        lines += &format!("\n  and {}", counted(rest, "other message"));
    }
    lines
}

pub(crate) fn render_restarts(restarts: &[Restart], are_made: bool) -> String {
    let line = |Restart { namespace, target, pods, skipped, failed, .. }: &Restart| {
        let pods = counted(*pods, "pod");
        let line = match (skipped, failed) {
            (Some(why), _) => {
                format!("# Left alone: {target} in {namespace} ({pods}), since {why}")
            }
            (_, Some(why)) => format!("# FAILED: {target} in {namespace}: {why}"),
            _ if are_made => format!("Restarted {target} in {namespace} ({pods})"),
            _ => format!("kubectl -n {namespace} rollout restart {target}    # {pods}"),
        };
        text::inert(&line).into_owned()
    };
    let last = match restarts.iter().any(|it| it.skipped.is_none()) {
        false => Some("There is nothing to restart.".into()),
        true => (!are_made).then(|| "Add --yes to make these rollouts.".into()),
    };
    Vec::from_iter(restarts.iter().map(line).chain(last)).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_objects_fit_on_a_screen() {
        let finding = |n: usize| Flagged {
            webhook: "w".into(),
            resource: "pods".into(),
            namespace: format!("team-{}", n % 7),
            name: format!("pod-{n}"),
            owner: Some(format!("Deployment/d{}", n % 50)),
            workload: None,
            is_out_of_reach: false,
            message: format!("pod-{n} breaks rule {}", n % 9),
        };
        let totals = Totals { denied: 500, mutated: 500, ..Totals::default() };
        let [denied, mutated] = [(); 2].map(|()| (0..500).map(finding).collect());
        let text = render(&Findings { totals, denied, mutated, ..Findings::default() });
        assert!(text.lines().count() <= 24 && text.contains("and 6 other messages"), "{text}");
    }
}

//! The rules to propose, as lines of YAML.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use super::observed::Observed;
use crate::admission::Review;
use crate::audit::profile::{Kind, Tally};
use crate::config::address::is_object_name;
use crate::config::value::Span;
use crate::policy::pattern::{ApiGroup, ResourcePattern};
use crate::policy::preset::SYSTEM_NAMESPACES;
use crate::policy::{deadline, is_lasting};
use crate::text;

/// A timeout is this many times the 99.9th percentile.
const TAIL_FACTOR: u64 = 3;
/// A budget is this many times the peak of all proxies together, since callers retry in an outage
/// and one standby may get them all.
const PEAK_FACTOR: u64 = 5;
const MAX_OPTIONS: usize = 3;

/// The minimum and maximum timeout, in milliseconds. A leader waits 5 s to renew its lease, and the
/// renewal may pass through two hung webhooks.
const CONTROL_PLANE: [u64; 2] = [1000, 2000];
/// The maximum is the time usable under the default `timeoutSeconds`, since an allowing rule with a
/// longer timeout gets a warning.
const TENANTS: [u64; 2] = [2000, 9000];
const OTHERS: [u64; 2] = [2000, 30_000];

pub(super) fn propose(observed: &Observed, warnings: &mut Vec<String>) -> Vec<String> {
    let note = |text: &str| comment("  ", &text.lines().map(String::from).collect::<Vec<_>>());
    let control_plane = timeout(observed, |kind| kind.meets_preset, CONTROL_PLANE, warnings);
    let usual = timeout(observed, |kind| !kind.meets_preset, TENANTS, warnings);
    let mut lines = Vec::new();
    for (why, name, keys, timeout) in [
        (
            "Without these writes, nodes go NotReady and leaders step down.",
            "control-plane",
            "preset: control-plane",
            control_plane,
        ),
        ("Without these, the webhook could not come back.", "webhook-itself", "preset: own", usual),
        (
            "Cordon, drain, delete a pod, scale, restart and exec. Put your on-call's groups here.",
            "on-call",
            "preset: repair, groups: [\"system:masters\", \"kubeadm:cluster-admins\"]",
            usual,
        ),
    ] {
        lines.extend(note(why));
        lines.extend(rule(name, &[keys.into()], timeout, "fallback: allow"));
    }

    for (index, option) in options(observed).into_iter().enumerate() {
        if index == 0 {
            lines.extend(note(
                "To let tenants write in an outage too, uncomment a rule below. Their writes then get in\nunchecked, so add the conditions that you cannot do without as `require`.",
            ));
        }
        lines.extend(option.iter().map(|line| format!("  # {}", &line[2..])));
    }

    lines.extend(note("Everything else is refused promptly, with a message that says why."));
    let rest = from_the_tail(observed, |kind| !kind.meets_preset, OTHERS);
    lines.extend(rule("everything-else", &[], rest, "fallback: deny"));
    lines
}

/// Optional allow rules, one for each of the busiest resources that the control-plane preset does
/// not match.
fn options(observed: &Observed) -> Vec<Vec<String>> {
    let is_option = |kind: &Kind<String>| {
        !kind.meets_preset
            && kind.sub_resource.is_empty()
            && matches!(kind.operation.as_str(), "CREATE" | "UPDATE")
            && (kind.namespace == "*" || is_object_name(&kind.namespace))
            && !SYSTEM_NAMESPACES.contains(&kind.namespace.as_str())
            && kind.group.parse::<ApiGroup>().is_ok()
            && is_object_name(&kind.resource)
            && kind.resource.parse::<ResourcePattern>().is_ok()
            // Never suggest opening these: they grant permissions or hold credentials.
            && kind.resource != "serviceaccounts"
            && !is_lasting(&Review::of_write("", "", &format!("{}/{}", kind.group, kind.resource), &kind.namespace).request, None)
    };
    let resources = observed.group(|kind| is_option(kind).then_some((&kind.group, &kind.resource)));
    let option = |(number, ((group, resource), tally)): (usize, ((&String, &String), Tally))| {
        let is_it = |kind: &Kind<String>| {
            is_option(kind) && (&kind.group, &kind.resource) == (group, resource)
        };
        let namespaces = observed
            .group(|kind| (is_it(kind) && kind.namespace != "*").then_some(&kind.namespace));
        let namespaces: BTreeSet<_> =
            namespaces.into_iter().take(10).map(|(name, _)| name).collect();
        let keys = [
            "operations: [CREATE, UPDATE]".into(),
            format!("apiGroups: {}", json!([group])),
            format!("resources: {}", json!([resource])),
            format!("namespaces: {}", json!(namespaces)),
        ];
        let fallback =
            format!("fallback:\n  action: allow\n  recheck: true\n  {}", budget(tally.peak));
        let timeout = timeout(observed, is_it, TENANTS, &mut Vec::new());
        (!namespaces.is_empty())
            .then(|| rule(&format!("tenants-{number}"), &keys, timeout, &fallback))
    };
    (1..).zip(resources).filter_map(option).take(MAX_OPTIONS).collect()
}

fn budget(peak: u64) -> String {
    let allows = (peak * PEAK_FACTOR).clamp(10, 1_000_000).next_multiple_of(10);
    format!("budget: {{allows: {allows}, per: 1m}}")
}

fn from_the_tail(
    observed: &Observed,
    wanted: impl Fn(&Kind<String>) -> bool,
    [least, most]: [u64; 2],
) -> Duration {
    let slowest = tails(observed, wanted).map(|(_, tail)| tail).max().unwrap_or(0);
    Duration::from_millis((slowest * TAIL_FACTOR).next_multiple_of(500).clamp(least, most))
}

/// For a rule that allows, whose timeout must fit in every path's `timeoutSeconds`.
fn timeout(
    observed: &Observed,
    wanted: impl Fn(&Kind<String>) -> bool,
    range: [u64; 2],
    warnings: &mut Vec<String>,
) -> Duration {
    let limits = observed.paths.values().map(|caller| deadline::usable(*caller));
    let timeout = limits.fold(from_the_tail(observed, &wanted, range), Duration::min);
    for (path, tail) in
        tails(observed, wanted).filter(|(_, tail)| Duration::from_millis(*tail) > timeout)
    {
        warnings.push(format!(
            "on {path} the webhook has taken up to {tail}ms but a rule can wait only {}, so some healthy reviews will fall back",
            Span(timeout)
        ));
    }
    timeout
}

/// Each path's 99.9th percentile, in milliseconds.
fn tails(
    observed: &Observed,
    wanted: impl Fn(&Kind<String>) -> bool,
) -> impl Iterator<Item = (&str, u64)> {
    let paths = observed.group(|kind| wanted(kind).then_some(kind.path.as_str()));
    paths.into_iter().map(|(path, tally)| (path, tally.quantile(0.999)))
}

fn rule(name: &str, keys: &[String], timeout: Duration, rest: &str) -> Vec<String> {
    let mut lines = vec![format!("  - name: {name}")];
    lines.extend((!keys.is_empty()).then(|| format!("    match: {{{}}}", keys.join(", "))));
    lines.push(format!("    timeout: {}", Span(timeout)));
    lines.extend(rest.lines().map(|line| format!("    {line}")));
    lines
}

/// Formats `lines` as YAML comments. They hold text from requests, so anything that could end a
/// comment is escaped.
pub(super) fn comment(indent: &str, lines: &[String]) -> Vec<String> {
    let line = |line: &String| {
        let line = text::inert(line).replace(['\u{feff}', '\u{fffe}', '\u{ffff}'], "?");
        format!("{indent}# {line}").trim_end().to_owned()
    };
    lines.iter().map(line).collect()
}

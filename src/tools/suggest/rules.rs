//! The rules to propose, as lines of YAML.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;

use super::{Observed, comment};
use crate::audit::profile::{Kind, Tally};
use crate::config::address::is_object_name;
use crate::config::value::Span;
use crate::policy::deadline;
use crate::policy::pattern::{ApiGroup, ResourcePattern};
use crate::policy::preset::SYSTEM_NAMESPACES;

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
    let control_plane = timeouts(observed, |kind| kind.meets_preset, CONTROL_PLANE, warnings);
    let peak = observed.sum(|kind| kind.meets_preset && !is_heartbeat(kind)).peak;
    let mut lines = note(
        "Without these writes, nodes go NotReady and leaders step down, so the rule has no budget.\nThe preset matches pods/exec only for `failopen status` and `failopen override`.",
    );
    let heartbeats = [
        "preset: control-plane".into(),
        "resources: [leases, nodes, nodes/status, pods/exec]".into(),
    ];
    lines.extend(rules("heartbeats", &heartbeats, &control_plane, "fallback: allow"));

    lines.extend(note(&format!(
        "The rest of what Kubernetes needs to stay up. Its peak was {peak} a minute."
    )));
    let fallback = format!("fallback:\n  action: allow\n  {}", budget(peak, 1000));
    lines.extend(rules("control-plane", &heartbeats[..1], &control_plane, &fallback));

    for (index, option) in options(observed).into_iter().enumerate() {
        if index == 0 {
            lines.extend(note(
                "To let tenants write in an outage too, uncomment a rule below. Their writes then get in\nunchecked, so add the conditions that you cannot do without as `require`.",
            ));
        }
        lines.extend(option.iter().map(|line| format!("  # {}", &line[2..])));
    }

    lines.extend(note("Everything else is refused promptly, with a message that says why."));
    let rest = timeouts(observed, |kind| !kind.meets_preset, OTHERS, warnings);
    lines.extend(rules("everything-else", &[], &rest, "fallback: deny"));
    lines
}

fn is_heartbeat(kind: &Kind<String>) -> bool {
    matches!(kind.resource.as_str(), "leases" | "nodes")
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
            && !matches!(kind.resource.as_str(), "namespaces" | "secrets" | "serviceaccounts")
            && kind.group != "rbac.authorization.k8s.io"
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
            format!("fallback:\n  action: allow\n  recheck: true\n  {}", budget(tally.peak, 10));
        let timeouts = timeouts(observed, is_it, TENANTS, &mut Vec::new());
        (!namespaces.is_empty())
            .then(|| rules(&format!("tenants-{number}"), &keys, &timeouts, &fallback))
    };
    (1..).zip(resources).filter_map(option).take(MAX_OPTIONS).collect()
}

fn budget(peak: u64, least: u64) -> String {
    let allows = (peak * PEAK_FACTOR).clamp(least, 1_000_000).next_multiple_of(10);
    format!("budget: {{allows: {allows}, per: 1m}}")
}

/// Groups the paths by their suggested timeout. All share one timeout, except paths whose
/// `timeoutSeconds` is too short for it.
fn timeouts<'a>(
    observed: &'a Observed,
    wanted: impl Fn(&Kind<String>) -> bool,
    [least, most]: [u64; 2],
    warnings: &mut Vec<String>,
) -> BTreeMap<Duration, Vec<&'a str>> {
    let tails = observed.group(|kind| wanted(kind).then_some(kind.path.as_str()));
    let tails: BTreeMap<&str, u64> =
        tails.into_iter().map(|(path, it)| (path, it.quantile(0.999))).collect();
    let slowest = tails.values().max().unwrap_or(&0);
    let common =
        Duration::from_millis((slowest * TAIL_FACTOR).next_multiple_of(500).clamp(least, most));
    let mut timeouts = BTreeMap::<_, Vec<_>>::new();
    for (path, caller) in &observed.paths {
        let timeout = common.min(deadline::usable(*caller));
        timeouts.entry(timeout).or_default().push(path.as_str());
        if let Some(tail) =
            tails.get(path.as_str()).filter(|tail| Duration::from_millis(**tail) > timeout)
        {
            warnings.push(format!(
                "on {path} the webhook has taken up to {tail}ms but a rule can wait only {}, so some healthy reviews will fall back",
                Span(timeout)
            ));
        }
    }
    if timeouts.is_empty() { [(common, Vec::new())].into() } else { timeouts }
}

/// One rule for each timeout. The last has the longest timeout and no `paths`, so it matches every
/// remaining path.
fn rules(
    name: &str,
    keys: &[String],
    timeouts: &BTreeMap<Duration, Vec<&str>>,
    rest: &str,
) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, (timeout, paths)) in timeouts.iter().enumerate() {
        let (mut name, mut keys, timeout) = (name.to_owned(), keys.to_vec(), Span(*timeout));
        if index + 1 < timeouts.len() {
            name += &format!("-{timeout}");
            keys.push(format!("paths: {}", json!(paths)));
        }
        lines.push(format!("  - name: {name}"));
        lines.extend((!keys.is_empty()).then(|| format!("    match: {{{}}}", keys.join(", "))));
        lines.push(format!("    timeout: {timeout}"));
        lines.extend(rest.lines().map(|line| format!("    {line}")));
    }
    lines
}

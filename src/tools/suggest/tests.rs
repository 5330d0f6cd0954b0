//! Suggestions for made-up traffic.

use std::time::Duration;

use super::*;
use crate::admission::Review;
use crate::audit::{Context, Own, Profile, Series};
use crate::policy::{Action, Rule};
use crate::tools::fit;

const PRESENT: &str = "version: 1\nupstream: {url: 'https://127.0.0.1:8443', maxInFlight: 9}\n\
    rules: [{name: old, timeout: 1s, fallback: {action: allow, budget: {allows: 5}}}]";

/// Each entry of `writes` is (count, latency in ms, user, resource, namespace). All go to the path
/// `/slow`.
fn suggested(
    paths: &[(&str, u64)],
    writes: &[(usize, u64, &str, &str, &str)],
) -> (String, Vec<String>) {
    let (profile, present) = (Profile::default(), Config::parse("", PRESENT.as_bytes()).unwrap().0);
    for &(count, millis, user, resource, namespace) in writes {
        let context = Context {
            peer: Default::default(),
            review: &Review::of_write(user, "UPDATE", resource, namespace),
            head: &http::Request::post("/slow").body(()).unwrap().into_parts().0,
            rule: present.rules.first(),
            series: &Series::declare(None),
            elapsed: Duration::from_millis(millis),
            caller_timeout: Duration::ZERO,
        };
        (0..count).for_each(|_| profile.add(&context, Own::Allowed));
    }
    let observed = Observed {
        service: "a/b".into(),
        proxies: 1,
        seconds: 600,
        flows: profile.traffic().flows,
        omitted: 0,
        paths: paths
            .iter()
            .map(|(path, seconds)| ((*path).into(), Duration::from_secs(*seconds)))
            .collect(),
        ignores: false,
        text: PRESENT.into(),
    };
    let mut warnings = Vec::new();
    (observed.suggestion(&mut warnings).unwrap(), warnings)
}

/// As `check --strict` would read it.
fn rules_of(text: &str) -> Vec<Rule> {
    let (config, warnings) =
        Config::parse("", text.as_bytes()).unwrap_or_else(|it| panic!("{it}\n{text}"));
    assert!(warnings.is_empty() && config.upstream.max_in_flight.0 == 9, "{warnings:?}\n{text}");
    config.rules
}

const WRITES: [(usize, u64, &str, &str, &str); 3] = [
    (500, 5, "system:node:a", "coordination.k8s.io/leases", "kube-node-lease"),
    (300, 5, "system:node:a", "/pods/status", "team"),
    (40, 1000, "alice", "/pods", "team"),
];

#[test]
fn timeouts_follow_the_tail_and_each_paths_timeout_seconds() {
    let (text, warnings) = suggested(&[("/slow", 30), ("/tight", 1)], &WRITES);
    let brief = |rule: &Rule| {
        let allows = rule.fallback.budget().and_then(|budget| budget.allows).unwrap_or(0);
        format!("{} {} {allows}", rule.name, rule.timeout().unwrap().as_millis())
    };
    let expected =
        ["control-plane 800 0", "webhook-itself 800 0", "on-call 800 0", "everything-else 3500 0"];
    assert_eq!(rules_of(&text).iter().map(brief).collect::<Vec<_>>(), expected);
    let config = Config::parse("", text.as_bytes()).unwrap().0;
    let mismatches = |path, seconds| {
        let entry =
            fit::Entry { path: Some(path), timeout_seconds: Some(seconds), is_mutating: false };
        fit::mismatches(&config, &entry).len()
    };
    assert_eq!(
        [mismatches("/tight", 1), mismatches("/slow", 30), mismatches("/other", 1)],
        [0, 0, 0]
    );
    assert!(warnings.len() == 2 && warnings[0].contains("leaves out your rules old") && text.contains("840 reviews (800 by the control plane): rule old: admitted after 1s, but a proxy's budget is 5"), "{text}");
    assert!(
        suggested(&[("/slow", 1)], &WRITES).1[1].contains("some healthy reviews will fall back")
    );
}

#[test]
fn tenants_are_opened_only_by_uncommenting() {
    let (text, _) = suggested(&[("/slow", 10)], &WRITES);
    let opened = |text: &str| {
        let is_open =
            |rule: &Rule| rule.fallback.action() == Action::Allow && rule.matcher.preset.is_none();
        rules_of(text).into_iter().filter(is_open).count()
    };
    assert_eq!(
        [opened(&text), opened(&text.replace("  # - ", "  - ").replace("\n  #   ", "\n    "))],
        [0, 1]
    );
}

#[test]
fn no_traffic_and_no_text_in_a_request_breaks_it() {
    let (text, warnings) = suggested(&[], &[]);
    assert!(rules_of(&text).len() == 4 && warnings[0].contains("little to go by"));
    let forged = "x\nrules: [{name: forged}]\u{85}\u{2028}\u{ffff}\t\"";
    let (text, _) =
        suggested(&[("/slow", 10)], &[(9, 1, "a", forged, "team"), (9, 1, "a", "/pods", forged)]);
    assert_eq!(rules_of(&text).len(), 4);
}

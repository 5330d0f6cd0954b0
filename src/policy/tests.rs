//! The promises that `decide` keeps.

use serde_json::json;

use super::*;
use crate::admission::{Doubt, Review, Verdict};
use crate::fixtures;

const FRESH: StateView = StateView::FRESH;

/// A remembered allow, as if the webhook had allowed an equivalent review.
const ALLOWED_BEFORE: StateView = StateView { recall: &|_| Some(Verdict::allow().into()), ..FRESH };

fn subject(review: &Review) -> Subject<'_> {
    Subject { review, path: "/", namespace_labels: None, not_parsed: None }
}

fn plan(keys: &str, review: &str, outcome: Outcome, state: StateView) -> Plan {
    let (rule, review) =
        (fixtures::rule(&format!("timeout: 1s, {keys}")), fixtures::review(review));
    decide(Some(Selected { rule: &rule, doubt: None }), &subject(&review), outcome, state)
}

fn action(plan: Plan) -> &'static str {
    plan.decision.map_or("pass", |decision| decision.action.as_str())
}

fn patching(path: &str) -> Verdict {
    let patch = json!([{"op": "add", "path": path, "value": 1}]);
    Verdict { patch: patch.to_string().into(), ..Verdict::allow() }
}

#[test]
fn each_action_covers_its_default_causes() {
    for (fallback, expected) in [
        ("allow", "allow allow allow defer defer defer defer defer"),
        ("deny", "deny deny deny deny deny defer deny defer"),
        ("defer", "defer defer defer defer defer defer defer defer"),
        (
            "{action: allow, causes: [overloaded, internalError, shutdown, badPatch]}",
            "defer defer defer defer allow allow allow allow",
        ),
        ("{action: allow, causes: timeout}", "allow defer defer defer defer defer defer defer"),
        ("{action: deny, causes: timeout}", "deny defer defer defer defer defer deny defer"),
    ] {
        let keys = format!("fallback: {fallback}");
        let taken = Cause::ALL
            .iter()
            .map(|cause| action(plan(&keys, "pod-create", Outcome::NoVerdict(*cause), FRESH)));
        assert_eq!(taken.collect::<Vec<_>>().join(" "), expected);
    }
}

#[test]
fn in_doubt_nothing_allows() {
    let whole = fixtures::review("pod-create");
    let cut = Review::read(&whole.body().slice(..1000)).unwrap();
    let denial = Verdict { message: "x".into(), ..Verdict::default() };
    let causes = json!(Cause::ALL.iter().map(|cause| cause.as_str()).collect::<Vec<_>>());
    for (fallback, expected) in [("allow", "defer"), ("deny", "deny")] {
        let rule = fixtures::rule(&format!(
            "timeout: 1s, waive: [{{message: x}}], fallback: {{action: {fallback}, remember: 1h, causes: {causes}}}"
        ));
        let taken = |doubt, subject: Subject, outcome| {
            action(decide(Some(Selected { rule: &rule, doubt }), &subject, outcome, ALLOWED_BEFORE))
        };
        let sure = subject(&whole);
        assert_eq!(taken(None, sure, Outcome::Verdict(&denial)), "waive");
        for &cause in Cause::ALL {
            assert_eq!(taken(None, sure, Outcome::NoVerdict(cause)), "remembered");
            assert_eq!(taken(None, sure, Outcome::Unreadable(cause, Doubt::Framing)), expected);
            for (doubt, subject) in [
                (Some(Reason::NamespaceUnknown), sure),
                (None, Subject { not_parsed: Some(Reason::ReviewOversized), ..sure }),
                (None, subject(&cut)),
            ] {
                assert_eq!(taken(doubt, subject, Outcome::NoVerdict(cause)), expected);
                assert_eq!(taken(doubt, subject, Outcome::Verdict(&denial)), "pass");
            }
        }
    }
}

#[test]
fn a_review_that_is_too_much_to_parse_passes_neither_a_denying_rule_nor_a_remembered_denial() {
    let review = fixtures::edited("deployment-update", |request| {
        for side in ["object", "oldObject"] {
            request[side]["metadata"]["managedFields"] =
                vec![json!({"k": 1, "side": side}); 30_000].into();
        }
    });
    let (subject, hang) = (subject(&review), Outcome::NoVerdict(Cause::Timeout));
    for (rules, expected) in [
        (
            "[{name: a, match: {changed: /metadata/managedFields/*/k}, timeout: 1s, fallback: allow}, {name: b, fallback: deny}]",
            "deny",
        ),
        ("[{name: a, timeout: 1s, fallback: {action: allow, remember: 1h}}]", "defer"),
    ] {
        let rules = fixtures::config(rules).rules;
        let selected = Selection::of(&rules, &subject).deciding(hang).map(|it| it.among(&rules));
        assert_eq!(action(decide(selected, &subject, hang, FRESH)), expected);
    }
}

#[test]
fn a_denying_rule_repeats_no_allow_for_a_cause_that_a_caller_chooses() {
    let taken =
        [Cause::Timeout, Cause::CallerDeadline, Cause::Overloaded, Cause::Shutdown].map(|cause| {
            let keys = "fallback: {action: deny, remember: 1h}";
            action(plan(keys, "pod-create", Outcome::NoVerdict(cause), ALLOWED_BEFORE))
        });
    assert_eq!(taken, ["remembered", "deny", "deny", "deny"]);
}

#[test]
fn dry_runs_and_remembered_denials_spend_no_budget() {
    let keys =
        "fallback: {action: allow, remember: 1h, recheck: true, budget: {allows: 1, then: deny}}";
    let denied = StateView { recall: &|_| Some(Verdict::default().into()), ..FRESH };
    let spent = Some(Reason::AllowsSpent);
    for (review, state, expected, spends) in [
        ("pod-create", FRESH, "allow", true),
        ("pod-create", ALLOWED_BEFORE, "remembered", true),
        ("configmap-create-dry-run", FRESH, "allow", false),
        ("pod-create", StateView { spent, ..denied }, "remembered", false),
        ("pod-create", StateView { spent, ..ALLOWED_BEFORE }, "deny", false),
        ("configmap-create-dry-run", StateView { spent, ..FRESH }, "deny", false),
    ] {
        let plan = plan(keys, review, Outcome::NoVerdict(Cause::Timeout), state);
        assert_eq!((plan.spend, plan.recheck, action(plan)), (spends, spends, expected));
    }
}

#[test]
fn without_an_outage_only_a_rule_that_does_not_confirm_allows() {
    let (hang, panic) =
        (Outcome::NoVerdict(Cause::Timeout), Verdict { code: 500, ..Verdict::default() });
    let state = StateView { is_outage: false, ..ALLOWED_BEFORE };
    for (keys, outcome, expected) in [
        ("fallback: allow", hang, "defer"),
        ("fallback: {action: deny, remember: 1h}", hang, "deny"),
        ("fallback: {action: allow, causes: internalError}", Outcome::Verdict(&panic), "defer"),
        ("fallback: {action: allow, confirm: false}", hang, "allow"),
        ("match: {preset: control-plane}, fallback: allow", hang, "allow"),
        ("match: {preset: control-plane}, fallback: {action: allow, confirm: true}", hang, "defer"),
    ] {
        let plan = plan(keys, "pod-create", outcome, state);
        assert_eq!(plan.clock.is_some(), expected == "allow", "{keys}");
        assert_eq!(action(plan), expected, "{keys}");
    }
}

#[test]
fn the_clock_of_an_outage_runs_on_real_writes_and_is_reset_by_any_verdict() {
    let (allow, panic) = (Verdict::allow(), Verdict { code: 500, ..Verdict::default() });
    for (review, outcome, expected) in [
        ("pod-create", Outcome::NoVerdict(Cause::Timeout), Some(OutageClock::Runs)),
        ("configmap-create-dry-run", Outcome::NoVerdict(Cause::Timeout), None),
        ("pod-create", Outcome::NoVerdict(Cause::CallerDeadline), None),
        ("pod-create", Outcome::Unreadable(Cause::BadResponse, Doubt::RequestBlamed), None),
        ("pod-create", Outcome::Verdict(&panic), Some(OutageClock::Resets)),
        ("pod-create", Outcome::Verdict(&allow), Some(OutageClock::Resets)),
    ] {
        assert_eq!(plan("fallback: allow", review, outcome, FRESH).clock, expected, "{outcome:?}");
    }
}

#[test]
fn a_panic_is_no_verdict_to_remember() {
    for (code, kept) in [(403, true), (500, false)] {
        let denial = Verdict { code, ..Verdict::default() };
        let plan = plan("fallback: {remember: 1h}", "pod-create", Outcome::Verdict(&denial), FRESH);
        assert_eq!((plan.remember.is_some(), action(plan)), (kept, "pass"));
    }
}

#[test]
fn a_patch_that_does_not_apply_is_a_failure_only_when_named() {
    let named = "fallback: {action: allow, causes: badPatch}";
    for (keys, review, path, expected) in [
        (named, "pod-create", "/spec/absent/x", "allow"),
        (named, "pod-delete", "/spec/x", "allow"),
        (named, "pod-create", "/spec/x", "pass"),
        (named, "pod-create", "/spec/containers/-1/x", "pass"),
        ("fallback: allow", "pod-create", "/spec/absent/x", "pass"),
        ("fallback: deny, protect: /spec", "pod-create", "/spec/absent/x", "pass"),
    ] {
        let plan = plan(keys, review, Outcome::Verdict(&patching(path)), FRESH);
        let verdict = plan.decision.as_ref().and_then(|decision| decision.verdict.as_ref());
        assert!(verdict.is_none_or(|verdict| verdict.patch.is_empty()));
        assert_eq!(action(plan), expected, "{keys} {review} {path}");
    }
}

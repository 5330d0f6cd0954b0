//! The preset's warnings and `require`, from outside.

use serde_json::json;

use crate::support::*;

const HEAD: &str = "version: 1\nupstream: {url: 'http://127.0.0.1:1'}\n";
const PRESET: &str = "{name: p, match: {preset: control-plane}, timeout: 1s, fallback: allow}";

#[test]
fn check_warns_of_rules_that_stop_heartbeats_or_open_more_than_they_seem_to() {
    const LASTING: &str = "{resources: [secrets, roles, rolebindings]}";
    let allow = |keys: &str| format!("{{name: a, {keys}, timeout: 1s, fallback: allow}}");
    let selector = "namespaceSelector: {matchLabels: {team: a}}";
    for (rules, warning) in [
        (
            "{name: d, fallback: deny}".into(),
            "the nodes' leases or the leaders' leases or node status",
        ),
        (format!("{PRESET}, {{name: d, fallback: deny}}"), ""),
        (PRESET.replace("1s", "5s"), "would not admit the leaders' leases in"),
        (
            format!("{{name: d, match: {{{selector}}}, fallback: deny}}"),
            "would not admit node status",
        ),
        ("{name: d, match: {resources: pods}, fallback: deny}".into(), ""),
        (allow(&format!("match: {{{selector}}}")), "also opens cluster-scoped objects"),
        (
            allow(&format!("match: {{{selector}, scope: Namespaced}}")),
            "admits writes to RBAC, Secrets,",
        ),
        (allow(&format!("match: {{{selector}, scope: Namespaced}}, except: {LASTING}")), ""),
        (allow(&format!("match: {{{selector}, resources: pods}}")), ""),
        (allow(&format!("match: {{{selector}}}, except: [{{scope: Cluster}}, {LASTING}]")), ""),
        (allow("match: {namespaces: kube-system}"), "its Namespaces themselves"),
        (allow("match: {namespaces: 'team-*', resources: '*'}"), "its Namespaces themselves"),
        (allow("match: {namespaces: a, apiGroups: apps}"), ""),
        (
            format!(
                "{{name: n, match: {{resources: namespaces}}}}, {{name: l, match: {LASTING}}}, {}",
                allow("match: {namespaces: a}")
            ),
            "",
        ),
    ] {
        let checked = failopen(&["check", "--strict", "-"], &format!("{HEAD}rules: [{rules}]"));
        assert_eq!(checked.code, Some((!warning.is_empty()).into()), "{rules}: {}", checked.err);
        assert!(checked.err.contains(warning), "{rules}: {}", checked.err);
    }
}

#[test]
fn a_bad_expression_is_shown_at_its_line_and_a_failed_one_by_explain_and_test() {
    let config = |expression: &str| {
        format!(
            "{HEAD}rules:\n- name: r\n  timeout: 1s\n  fallback:\n    action: allow\n    require:\n    - expression: 'true'\n    - expression: {expression}\n"
        )
    };
    let checked = failopen(&["check", "-"], &config("object.spec.all(c, c +)"));
    checked.fails_with(":10:7: rules[0].fallback.require[1].expression: this is not CEL");
    checked.fails_with("10 |     - expression: object.spec.all(c, c +)");
    failopen(&["check", "-"], &config("x").replace("allow", "deny"))
        .fails_with("this fallback never allows");

    let explain = |expression| {
        failopen(
            &["explain", "--config", "-", "tests/reviews/pod-create.json"],
            &config(expression),
        )
        .ok()
    };
    assert!(
        explain("has(object.nothing)")
            .contains("fallback.require[1] is false\nrequire  has(object.nothing)\n")
    );
    assert!(
        explain("object.nothing").contains("require  object.nothing (there is no key `nothing`")
    );

    let cases = tempfile::NamedTempFile::new().unwrap();
    let case = json!({"name": "c", "review": project("tests/reviews/pod-create.json"), "expect": {"action": "allow"}});
    std::fs::write(&cases, json!({"cases": [case]}).to_string()).unwrap();
    let tested =
        failopen(&["test", "--config", "-", cases.path().to_str().unwrap()], &config("1 > 2")).out;
    assert!(tested.contains("got deny (fallback.require[1] is false): 1 > 2"), "{tested}");
}

#[tokio::test(flavor = "multi_thread")]
async fn require_guards_plain_and_remembered_allows_and_nothing_of_the_webhooks_own() {
    let require = "[{expression: \"request.name == 'fine' || request.name == 'odd' && int(object.data.password) > 0\", message: it must be fine}]";
    let rules = format!(
        "rules: [{{name: r, timeout: 5s, fallback: {{action: allow, remember: 1h, budget: {{allows: 1}}, require: {require}}}}}]"
    );
    let (webhook, proxy) = start(&rules).await;
    assert_eq!(proxy.ask(&review_in("a", "known")).await.summary(), "allowed");
    webhook.script(|_| Act::Send(http(500, "", "")));
    for (name, expected) in [
        ("known", "denied by r deny badResponse"),
        ("new", "denied by r deny badResponse"),
        ("odd", "denied by r deny badResponse"),
        ("fine", "allowed by r allow badResponse"),
    ] {
        let reply = proxy.ask(&review_in("a", name)).await;
        assert_eq!(reply.summary(), expected, "{name}");
        assert_eq!(
            reply.json.to_string().contains("it must be fine"),
            matches!(name, "known" | "new")
        );
    }
    assert_eq!(
        proxy.until_events("fallback", 4).await[2]["reason"],
        "fallback.require[0] cannot be evaluated on this review"
    );
    assert_eq!(proxy.metric("review_duration_seconds_count", &[r#"rule="r""#]).await, 5.0);
}

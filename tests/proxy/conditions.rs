//! The preset's warnings, `require` and `confirm`, from outside.

use serde_json::json;

use crate::support::*;

const HEAD: &str = "version: 1\nupstream: {url: 'http://127.0.0.1:1'}\n";
const PRESET: &str = "{name: p, match: {preset: control-plane}, timeout: 1s, fallback: allow}";

#[test]
fn check_warns_of_rules_that_stop_heartbeats_or_open_more_than_they_seem_to() {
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
        (allow(&format!("match: {{{selector}, scope: Namespaced}}")), ""),
        (allow(&format!("match: {{{selector}, resources: pods}}")), ""),
        (allow(&format!("match: {{{selector}}}, except: {{scope: Cluster}}")), ""),
        (allow("match: {namespaces: kube-system}"), "its Namespaces themselves"),
        (allow("match: {namespaces: 'team-*', resources: '*'}"), "its Namespaces themselves"),
        (allow("match: {namespaces: a, apiGroups: apps}"), ""),
        (
            format!(
                "{{name: n, match: {{resources: namespaces}}}}, {}",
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
        ("odd", "HTTP 500"),
        ("fine", "allowed by r allow badResponse"),
    ] {
        let reply = proxy.ask(&review_in("a", name)).await;
        assert_eq!(reply.summary(), expected, "{name}");
        assert_eq!(
            reply.json.to_string().contains("it must be fine"),
            expected.starts_with("denied")
        );
    }
    assert_eq!(
        proxy.until_events("fallback", 4).await[2]["reason"],
        "fallback.require[0] cannot be evaluated on this review"
    );
    assert_eq!(proxy.metric("review_duration_seconds_count", &[r#"rule="r""#]).await, 5.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn confirm_replays_only_in_a_failure_and_only_what_no_tenant_wrote() {
    let (webhook, proxy) =
        start("rules: [{name: r, timeout: 4s, fallback: {action: allow, confirm: true}}]").await;
    let script = |seen: &Seen| {
        if seen.name() == "crafted" { Act::Send(http(500, "", "")) } else { seen.allow() }
    };
    let replayed = async |first: serde_json::Value| {
        webhook.script(script);
        assert_eq!(
            (proxy.ask(&first).await.summary(), webhook.seen().len()),
            ("allowed".into(), 1)
        );
        assert_eq!(proxy.ask(&review_in("a", "crafted")).await.summary(), "HTTP 500");
        let replay = webhook.seen()[2].request().clone();
        assert_eq!(replay["dryRun"], true);
        format!("{} {}", replay["resource"]["resource"], replay["name"])
    };
    assert_eq!(replayed(review("pod-create")).await, r#""configmaps" "failopen-confirm""#);

    webhook.script(|_| Act::Send(http(500, "", "")));
    assert_eq!(
        proxy.ask(&review_in("a", "crafted")).await.summary(),
        "allowed by r allow badResponse"
    );

    let mut own = review("pod-create");
    own["request"]["namespace"] = "kube-system".into();
    own["request"]["userInfo"]["username"] = "system:kube-controller-manager".into();
    assert_eq!(replayed(own).await, r#""pods" "checkout-0""#);

    // The caller leaves the replay too little time for its silence to mean anything.
    webhook.script(|seen| {
        if seen.name() == "crafted" { Act::Close(Vec::new()) } else { seen.allow().after(1500) }
    });
    let hurried = proxy
        .server
        .caller()
        .post("/validate?timeout=1s", review_in("a", "crafted").to_string())
        .await;
    assert_eq!(hurried.unwrap().summary(), "HTTP 502");
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_kind_that_fails_when_blank_nor_a_slow_webhook_confirms_an_outage() {
    let (webhook, proxy) =
        start("rules: [{name: r, timeout: 4s, fallback: {action: allow, confirm: true}}]").await;
    webhook.script(|seen| match (seen.name(), seen.request()["kind"]["kind"].as_str()) {
        ("failopen-confirm", Some("Pod")) => seen.allow().after(300),
        _ => Act::Send(http(500, "", "")),
    });
    let reviews = ["clusterrole-create", "clusterrole-create", "pod-create"].map(review);
    let replies =
        futures_util::future::join_all(reviews.iter().map(|review| proxy.ask(review))).await;
    assert_eq!(replies[2].summary(), "HTTP 500");

    webhook.script(|seen| if seen.name() == "hang" { HANG } else { seen.allow().after(2400) });
    assert_eq!(proxy.ask(&review_in("a", "fine")).await.summary(), "allowed");
    assert_eq!(proxy.ask(&review_in("a", "hang")).await.summary(), "HTTP 504");
}

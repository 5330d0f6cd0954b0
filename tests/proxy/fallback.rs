//! What rules make of a failing webhook, and what they may never make of it.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_fallback_leaves_its_four_traces_in_the_reviews_own_version() {
    let (webhook, proxy) = start("rules: [{name: open, timeout: 100ms, fallback: {action: allow, message: see the runbook}}]").await;
    webhook.script(|_| HANG);
    for (count, name) in [(1, "pod-create-generate-name"), (2, "configmap-create-v1beta1")] {
        let (review, trace) = (review(name), "4bf92f3577b34da6a3ce929d0e0e4736");
        let request = http::Request::post("/mutate")
            .header("traceparent", format!("00-{trace}-00f067aa0ba902b7-01"));
        let reply = proxy
            .server
            .caller()
            .send(request.body(review.to_string().into()).unwrap())
            .await
            .unwrap();
        assert_eq!(reply.summary(), "allowed by open allow timeout");
        assert_eq!(
            (&reply.json["apiVersion"], &reply.json["response"]["uid"]),
            (&review["apiVersion"], &review["request"]["uid"])
        );
        let warning = r#"failopen: rule "open" admitted this request without the webhook's check (timeout): see the runbook"#;
        assert_eq!(reply.json["response"]["warnings"], json!([warning]));
        let record = proxy.until_events("fallback", count).await.pop().unwrap();
        assert_eq!(
            (&record["uid"], &record["traceId"]),
            (&review["request"]["uid"], &json!(trace))
        );
    }
    let expected = json!({
        "rule": "open", "action": "allow", "cause": "timeout", "path": "/mutate", "operation": "CREATE", "resource": "pods",
        "namespace": "shop", "generateName": "report-", "user": "alice@example.com", "dryRun": false,
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&proxy.events("fallback")[0][key], value));
    assert_eq!(
        proxy.metric("fallbacks_total", &[r#"action="allow",cause="timeout",rule="open""#]).await,
        2.0
    );
}

#[tokio::test]
async fn an_uncovered_failure_defers_and_does_not_fall_through() {
    let rules = "rules: [{name: narrow, timeout: 5s, fallback: {action: allow, causes: timeout}}, {name: wide, timeout: 5s, fallback: allow}]";
    let (webhook, proxy) = start(rules).await;
    webhook.script(|_| Act::Send(http(500, "", "the webhook's own words")));
    assert_eq!(proxy.ask(&review("pod-create")).await.body, "the webhook's own words");
    webhook.refuse().await;
    let reply = proxy.ask(&review("pod-create")).await;
    assert_eq!(
        (reply.status, &reply.json["kind"], reply.headers.get("retry-after")),
        (502, &json!("Status"), None)
    );
    assert_eq!(proxy.metric("fallbacks_total", &["defer", "narrow"]).await, 2.0);
}

#[tokio::test]
async fn a_denial_that_is_cut_off_or_stalls_is_never_admitted() {
    let (webhook, proxy) = start("rules: [{name: all, timeout: 1s, fallback: allow}]").await;
    for (end, status) in [(Act::Close as fn(_) -> _, 502), (Act::Stall, 504)] {
        webhook.script(move |seen| {
            end(http(200, "", seen.body_with(json!({"allowed": false})))
                .split_last()
                .unwrap()
                .1
                .into())
        });
        assert_eq!(proxy.ask(&review("pod-create")).await.status, status);
    }
}

#[tokio::test]
async fn risky_causes_allow_only_when_named() {
    let named = "{name: named, match: {namespaces: named}, timeout: 5s, fallback: {action: allow, causes: [overloaded, internalError, callerDeadline], confirm: false}}";
    let (webhook, proxy) =
        start(&format!("rules: [{named}, {{name: usual, timeout: 5s, fallback: allow}}]")).await;
    webhook.script(|seen| match seen.name() {
        "overloaded" => Act::Send(http(429, "", "")),
        "internalError" => seen.answer(json!({"allowed": false, "status": {"code": 500}})),
        _ => HANG,
    });
    for (cause, timeout, usual) in [
        ("overloaded", 10, "HTTP 429"),
        ("internalError", 10, "denied"),
        ("callerDeadline", 1, "HTTP 504"),
    ] {
        for (namespace, expected) in
            [("usual", usual.to_owned()), ("named", format!("allowed by named allow {cause}"))]
        {
            let reply = proxy
                .server
                .caller()
                .post(&format!("/?timeout={timeout}s"), review_in(namespace, cause).to_string())
                .await;
            assert_eq!(reply.unwrap().summary(), expected);
        }
    }
    let hint = proxy.until_events("fallback", 5).await[3]["hint"].to_string();
    assert!(hint.contains("leaves 800ms") && hint.contains("timeoutSeconds to 6"), "{hint}");
}

#[tokio::test]
async fn a_budget_admits_exactly_its_number_and_no_reload_refills_it() {
    let rules = |message| {
        format!(
            "rules: [{{name: r, timeout: 5s, fallback: {{action: allow, message: {message}, budget: {{allows: 25, per: 1h, then: deny}}}}}}]"
        )
    };
    let (webhook, proxy) = start(&rules("a")).await;
    webhook.refuse().await;
    let replies =
        join_all((0..100).map(async |_| proxy.ask(&review("secret-create")).await.summary())).await;
    assert_eq!(
        replies.iter().filter(|summary| *summary == "allowed by r allow unavailable").count(),
        25
    );
    for message in ["a", "b"] {
        proxy.configure(&rules(message)).await;
        assert_eq!(
            proxy.ask(&review("secret-create")).await.summary(),
            "denied by r deny unavailable"
        );
    }
    assert_eq!(proxy.metric("budget_refusals_total", &[]).await, 77.0);
}

#[tokio::test]
async fn a_shadow_rule_changes_no_byte_and_no_deadline() {
    let (webhook, proxy) = start("rules: [{name: trial, shadow: true, timeout: 200ms, fallback: {action: allow, confirm: false}, waive: {message: 'no'}}]").await;
    let review = review("pod-create");
    for (count, (delay, status, expected)) in (1..).zip([
        (600, 200, "allow timeout"),
        (0, 500, "allow badResponse"),
        (0, 200, "waive denial"),
    ]) {
        let denial = json!({"allowed": false, "status": {"message": "no"}});
        let response = if status == 200 { denial } else { json!({"allowed": true}) };
        let sent = response.clone();
        webhook.script(move |seen| {
            Act::Send(http(status, "", seen.body_with(sent.clone()))).after(delay)
        });
        let reply = proxy.ask(&review).await;
        assert_eq!(
            (reply.status, reply.body),
            (status, webhook.seen()[0].body_with(response).into())
        );
        let record = proxy.until_events("shadow", count).await.pop().unwrap();
        assert_eq!(format!("{} {}", record["action"], record["cause"]).replace('"', ""), expected);
        proxy.configure("rules: [{name: trial, shadow: true, timeout: 5s, fallback: {action: allow, confirm: false}, waive: {message: 'no'}}]").await;
    }
    assert_eq!(proxy.metric("reviews_total", &["trial", r#"outcome="fallback""#]).await, 0.0);
    assert_eq!(proxy.metric("shadow_fallbacks_total", &["trial"]).await, 3.0);
}

#[tokio::test]
async fn an_untouched_patch_passes_byte_for_byte() {
    let (webhook, proxy) = start("rules: [{name: r, protect: [/spec/restartPolicy]}]").await;
    for patch in [
        r#"[ {"op":"add","path":"/spec/x","value":1.50} ]"#,
        r#"[{"op":"replace","path":"/spec/restartPolicy","value":"Always"}]"#,
    ] {
        let response =
            json!({"allowed": true, "patchType": "JSONPatch", "patch": base64(patch), "extra": 1});
        let sent = response.clone();
        webhook.script(move |seen| seen.answer(sent.clone()));
        let reply = proxy.ask(&review("pod-create-generate-name")).await;
        assert_eq!(reply.body, webhook.seen()[0].body_with(response));
    }
}

#[tokio::test]
async fn a_doubt_about_an_earlier_rule_does_not_switch_off_protect() {
    let rules = "rules: [{name: first, match: {changed: /absent}}, {name: second, protect: /spec}]";
    let (webhook, proxy) = start(&format!("limits: {{fallbackBytes: 4Ki}}\n{rules}")).await;
    webhook.script(|seen| seen.patch(json!([{"op": "add", "path": "/spec/x", "value": 1}])));
    assert_eq!(
        proxy.ask(&review("pod-create-generate-name")).await.summary(),
        "allowed by second protect patch"
    );
    assert_eq!(proxy.ask(&review("pod-create")).await.status, 502);
}

#[tokio::test]
async fn a_head_that_only_go_could_read_is_never_admitted() {
    let (webhook, proxy) = start("rules: [{name: all, timeout: 5s, fallback: allow}]").await;
    for (line, expected) in [
        ("HTTP/2.0 200 OK", "HTTP 502"),
        ("HTTP/1.1  200 OK", "HTTP 502"),
        ("SSH-2.0", "allowed by all allow badResponse"),
    ] {
        webhook.script(move |seen| {
            Act::Close(format!("{line}\r\n\r\n{}", seen.body_with(json!({}))).into())
        });
        assert_eq!(proxy.ask(&review("pod-create")).await.summary(), expected);
    }
}

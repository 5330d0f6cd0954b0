//! Bytes that the proxy could not inspect never end in an allow.

use serde_json::json;

use crate::support::*;

const ALLOW_ALL: &str = "rules: [{name: all, timeout: 1s, fallback: allow}]";

#[tokio::test]
async fn a_denial_in_broken_framing_or_an_unknown_encoding_is_never_admitted() {
    let (webhook, proxy) = start(ALLOW_ALL).await;
    // With `allowed` absent, which is false, there is no word to search for.
    for response in [json!({"allowed": false}), json!({})] {
        for (name, frame) in MISFRAMINGS {
            for end in [Act::Close, Act::Send] {
                let response = response.clone();
                webhook.script(move |seen| end(frame(seen.body_with(response.clone()))));
                let summary = proxy.ask(&review("secret-create")).await.summary();
                assert!(summary.starts_with("HTTP "), "{name}: {summary}");
            }
        }
    }
    let count = 4 * MISFRAMINGS.len();
    let records = proxy.until_events("fallback", count).await;
    assert!(
        records.iter().all(|record| record["action"] == "defer" && record["reason"].is_string())
    );
    assert_eq!(proxy.metric("fallbacks_total", &[r#"action="allow""#]).await, 0.0);
}

#[tokio::test]
async fn a_status_that_blames_the_request_never_allows() {
    let (webhook, proxy) = start(ALLOW_ALL).await;
    for status in [400, 401, 403, 408, 413, 415, 422, 431] {
        webhook.script(move |_| Act::Send(http(status, "", "the webhook's own words")));
        let reply = proxy.ask(&review("secret-create")).await;
        assert_eq!((reply.status, reply.body), (status, "the webhook's own words".into()));
    }
    // A webhook that is restarting has no routes yet.
    webhook.script(Seen::by_name);
    proxy.until_verdicts().await;
    webhook.script(|_| Act::Send(http(404, "", "")));
    assert_eq!(
        proxy.ask(&review("secret-create")).await.summary(),
        "allowed by all allow badResponse"
    );
}

#[tokio::test]
async fn a_shadow_rule_has_the_same_doubts() {
    let (webhook, proxy) =
        start("rules: [{name: trial, shadow: true, timeout: 100ms, fallback: allow}]").await;
    webhook.script(|seen| {
        Act::Send(http(500, "", seen.body_with(json!({"allowed": false})))).after(300)
    });
    assert_eq!(proxy.ask(&review("secret-create")).await.status, 500);
    assert_eq!(proxy.until_events("shadow", 1).await[0]["action"], "defer");
}

#[tokio::test]
async fn a_possible_denial_makes_a_rule_forget_an_allow() {
    let (webhook, proxy) =
        start("rules: [{name: r, timeout: 5s, breaker: {after: 99}, fallback: {action: deny, remember: 1h, confirm: false}}]").await;
    let ask = async |act: fn(&Seen) -> Act| {
        webhook.script(act);
        proxy.ask(&review("secret-create")).await.summary()
    };
    let fails = |_: &Seen| Act::Send(http(500, "", ""));
    assert_eq!(ask(Seen::allow).await, "allowed");
    assert_eq!(ask(fails).await, "allowed by r remembered badResponse");
    ask(|seen| Act::Send(http(403, "", seen.body_with(json!({"allowed": false}))))).await;
    assert_eq!(ask(fails).await, "denied by r deny badResponse");
}

//! When an outage starts, when it ends, and what a rule spends meanwhile.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn pooled_connections_that_go_silent_cost_one_timeout_and_not_one_each() {
    let (webhook, proxy) = start("").await;
    let ask = async || proxy.ask(&review_in("a", "deny")).await.summary();
    webhook.script(|seen| seen.by_name().after(1000));
    eventually("a large pool", async || {
        join_all((0..60).map(|_| ask())).await;
        webhook.state.most_in_flight.load(SeqCst) == 60
    })
    .await;
    proxy.configure("rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    let pooled = webhook.state.connections.load(SeqCst);
    webhook.script(move |seen| if seen.connection < pooled { HANG } else { seen.by_name() });

    let first = proxy
        .server
        .caller()
        .post("/validate?timeout=3s", review_in("a", "deny").to_string())
        .await;
    assert_eq!(
        first.unwrap().summary(),
        "HTTP 504",
        "the probe takes a new connection, and finds no outage"
    );
    assert_eq!(ask().await, "denied");
}

#[tokio::test]
async fn a_retry_after_is_honoured_while_it_can_succeed_and_is_a_failure_after_that() {
    let rules = "rules: [{name: closed, match: {namespaces: closed}, fallback: deny}, {name: open, timeout: 1s, fallback: {action: allow, confirm: false}}]";
    let (webhook, proxy) = start(rules).await;
    let busy = |seconds: u32| Act::Send(http(503, &format!("Retry-After: {seconds}\r\n"), ""));
    for (seconds, attempts) in [(5, 1), (0, 11)] {
        for (namespace, expected) in [
            ("closed", "denied by closed deny badResponse"),
            ("a", "allowed by open allow badResponse"),
        ] {
            webhook.script(move |seen| if seen.is_probe() { seen.allow() } else { busy(seconds) });
            let reply = proxy
                .server
                .caller()
                .post("/?timeout=3s", review_in(namespace, "x").to_string())
                .await;
            assert_eq!(
                (reply.unwrap().summary().as_str(), webhook.seen().len()),
                (expected, attempts)
            );
        }
    }
    proxy.until_events("fallback", 4).await;

    let first = std::sync::atomic::AtomicBool::new(true);
    webhook.script(move |seen| {
        if !seen.is_probe() && first.swap(false, SeqCst) { busy(1) } else { seen.deny("no") }
    });
    assert_eq!(proxy.ask(&review_in("a", "x")).await.summary(), "denied");

    proxy.configure("rules: [{name: open, timeout: 1s, fallback: allow}]").await;
    webhook.script(move |_| busy(1));
    assert_eq!(
        proxy.ask(&review_in("a", "x")).await.summary(),
        "allowed by open allow badResponse"
    );
}

#[tokio::test]
async fn an_outage_ends_at_a_verdict_and_at_nothing_else() {
    let rules = |per| {
        format!(
            "rules: [{{name: r, timeout: 5s, fallback: {{action: allow, confirm: false, budget: {{per: {per}, outage: 300ms}}}}}}]"
        )
    };
    let (webhook, proxy) = start(&rules("1h")).await;
    webhook.script(|seen| {
        if seen.name() == "fails" { Act::Send(http(500, "", "")) } else { seen.allow() }
    });
    let ask = async |name| proxy.ask(&review_in("a", name)).await.summary();
    for _ in 0..3 {
        assert_eq!(ask("fails").await, "allowed by r allow badResponse", "a stray failure");
        assert_eq!(ask("fine").await, "allowed");
        sleep(ms(350)).await;
    }
    proxy.configure(&rules("50ms")).await;
    assert_eq!(ask("fails").await, "allowed by r allow badResponse");
    sleep(ms(350)).await;
    assert_eq!(
        ask("fails").await,
        "denied by r deny badResponse",
        "a dead webhook with little traffic"
    );
    assert_eq!(proxy.metric("budget_refusals_total", &[]).await, 1.0);
}

#[tokio::test]
async fn neither_a_time_as_a_shadow_nor_a_removal_refills_a_budget() {
    let rules = |shadow| {
        format!(
            "rules: [{{name: r, shadow: {shadow}, timeout: 5s, fallback: {{action: allow, budget: {{allows: 1, per: 1h}}}}}}]"
        )
    };
    let (webhook, proxy) = start(&rules(false)).await;
    webhook.refuse().await;
    let ask = async || proxy.ask(&review("secret-create")).await.summary();
    assert_eq!(ask().await, "allowed by r allow unavailable");
    for between in [rules(true), "rules: []".into()] {
        proxy.configure(&between).await;
        assert_eq!(ask().await, "HTTP 502");
        proxy.configure(&rules(false)).await;
        assert_eq!(ask().await, "denied by r deny unavailable");
    }
    assert_eq!(proxy.events("shadow")[0]["action"], "allow", "a shadow has a budget of its own");
}

#[tokio::test]
async fn a_webhooks_panic_is_not_replayed_as_a_denial() {
    let (webhook, proxy) =
        start("rules: [{name: r, timeout: 5s, fallback: {action: allow, remember: 1h}}]").await;
    webhook.script(|seen| {
        seen.answer(json!({"allowed": false, "status": {"code": 500, "message": "panic"}}))
    });
    assert_eq!(proxy.ask(&review("secret-create")).await.summary(), "denied");
    webhook.refuse().await;
    assert_eq!(
        proxy.ask(&review("secret-create")).await.summary(),
        "allowed by r allow unavailable"
    );
}

#[tokio::test]
async fn a_retry_that_the_caller_cuts_short_is_not_the_webhooks_failure() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 8s, fallback: allow}]").await;
    let calls = std::sync::atomic::AtomicUsize::new(0);
    webhook.script(move |seen| match calls.fetch_add(usize::from(!seen.is_probe()), SeqCst) {
        _ if seen.is_probe() => seen.allow(),
        0 => Act::Send(http(503, "Retry-After: 0\r\n", "")),
        _ => seen.deny("no").after(5000),
    });
    let reply = proxy.server.caller().post("/?timeout=2s", review_in("a", "x").to_string()).await;
    assert_eq!(reply.unwrap().summary(), "HTTP 504");
}

#[tokio::test]
async fn the_outage_runs_out_though_rechecks_and_dry_runs_are_answered() {
    let fallback = "{action: allow, confirm: false, recheck: true, budget: {outage: 500ms}}";
    let (webhook, proxy) =
        start(&format!("rules: [{{name: r, timeout: 1s, fallback: {fallback}}}]")).await;
    webhook.script(|seen| if seen.request()["dryRun"] == true { seen.deny("no") } else { HANG });
    let ask = async |name| proxy.ask(&review(name)).await.summary();
    assert_eq!(ask("secret-create").await, "allowed by r allow timeout");
    proxy.until_events("recheck", 1).await;
    assert_eq!(ask("configmap-create-dry-run").await, "denied");
    assert_eq!(ask("secret-create").await, "denied by r deny timeout");
}

#[tokio::test(flavor = "multi_thread")]
async fn in_an_outage_reviews_are_answered_at_once_on_that_path_until_a_probe_is_answered() {
    let rule = |name, breaker| {
        format!(
            "{{name: {name}, match: {{namespaces: {name}}}, timeout: 1s, breaker: {breaker}, fallback: allow}}"
        )
    };
    let (webhook, proxy) = start(&format!(
        "rules: [{}, {}]",
        rule("a", "{after: 3, retryEvery: 1h}"),
        rule("b", "{after: 1}")
    ))
    .await;
    webhook.script(|seen| if seen.path() == "/validate" { HANG } else { seen.by_name() });
    let ask = async |namespace| proxy.ask(&review_in(namespace, "deny")).await.summary();
    for sent in [1, 2, 3, 3, 3] {
        assert_eq!(
            (ask("a").await.as_str(), webhook.seen().len()),
            ("allowed by a allow timeout", sent)
        );
    }
    let open = async || proxy.metric("breaker_open", &[r#"rule="a""#]).await;
    assert_eq!(
        (open().await, &proxy.until_events("breaker_opened", 1).await[0]["path"]),
        (1.0, &json!("/validate"))
    );
    let elsewhere = proxy.server.caller().post("/other", review_in("a", "deny").to_string()).await;
    assert_eq!(elsewhere.unwrap().summary(), "denied");

    assert_eq!(ask("b").await, "allowed by b allow timeout");
    webhook.script(Seen::by_name);
    proxy.until_events("breaker_closed", 2).await;
    assert_eq!((open().await, webhook.seen().len(), ask("a").await.as_str()), (0.0, 0, "denied"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_review_that_looks_for_the_recovery_is_not_lost_in_the_hang() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 3s, fallback: allow}]").await;
    let ask = async || proxy.ask(&review_in("a", "deny")).await.summary();
    webhook.script(|_| HANG);
    assert_eq!(ask().await, "allowed by r allow timeout");
    webhook.script(|_| HANG);
    let scout = eventually("a review to get a verdict", async || ask().await == "denied");
    let recovery = async {
        webhook.until("a review to be sent", |it| !it.seen().is_empty()).await;
        webhook.script(Seen::by_name);
    };
    tokio::join!(scout, recovery);
    assert_eq!(proxy.metric("extra_attempts_total", &["slow"]).await, 1.0);
}

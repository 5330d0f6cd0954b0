//! Shutting down loses no call.

use http_body_util::BodyExt;

use crate::support::*;
use crate::transparency::http2;

const QUICK: &str = "shutdown: {minDelay: 2s, quietPeriod: 2s}";

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_asks_callers_to_leave_and_finishes_what_is_in_flight() {
    let (webhook, mut proxy) = start(QUICK).await;
    webhook.script(|seen| seen.allow().after(if seen.name() == "slow" { 8000 } else { 0 }));
    let (mut idle, mut slow) = (proxy.server.caller(), proxy.server.caller());
    assert!(idle.ask(&review("pod-create")).await.unwrap().headers.get("connection").is_none());
    let slow =
        tokio::spawn(async move { slow.ask(&review_in("a", "slow")).await.unwrap().summary() });
    let load = Load::start(&proxy.server);
    webhook.until("load", |it| it.seen().len() > 100).await;

    proxy.terminate();
    let drained = tokio::spawn(plain(proxy.admin, "GET /drained"));
    proxy.until_readyz(503).await;
    sleep(ms(3000)).await;
    assert_eq!(idle.ask(&review("pod-create")).await.unwrap().headers["connection"], "close");
    load.finish().await.report("a drain").assert_all_ok();
    assert!(!drained.is_finished());
    assert_eq!(slow.await.unwrap(), "allowed");
    assert_eq!(drained.await.unwrap().unwrap(), (200, "drained\n".into()));
    assert_eq!(proxy.exit_code().await, Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_drains_and_the_proxy_then_waits_for_its_sigterm() {
    let (_webhook, mut proxy) = start(QUICK).await;
    let (mut h2, admin) = (http2(&proxy.server).await, proxy.admin.to_string());
    let hook =
        tokio::task::spawn_blocking(move || failopen(&["drain", "--admin", &admin], "").ok());
    proxy.until_readyz(503).await;
    let request =
        http::Request::post("https://a/").body(review("pod-create").to_string().into()).unwrap();
    assert!(
        !h2.send_request(request).await.unwrap().collect().await.unwrap().to_bytes().is_empty()
    );
    eventually("GOAWAY", async || h2.is_closed()).await;
    hook.await.unwrap();
    assert!(proxy.server.connect().await.is_err());
    assert_eq!(proxy.admin("GET /drained").await.1, "drained\n");
    assert_eq!(proxy.admin("GET /healthz").await.0, 200);
    proxy.terminate();
    assert_eq!(proxy.exit_code().await, Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_timeout_or_a_second_sigterm_gives_reviews_their_fallback() {
    // The webhook may be healthy and about to deny, so this is no `timeout`.
    for (timeout, signals, fallback, expected) in [
        ("1s", 1, "allow", "HTTP 504"),
        ("1s", 1, "deny", "denied by r deny shutdown"),
        (
            "1s",
            1,
            "{action: allow, causes: shutdown, confirm: false}",
            "allowed by r allow shutdown",
        ),
        (
            "1h",
            2,
            "{action: allow, causes: shutdown, confirm: false}",
            "allowed by r allow shutdown",
        ),
    ] {
        let config = format!(
            "shutdown: {{minDelay: 0s, timeout: {timeout}}}\nrules: [{{name: r, timeout: 10m, fallback: {fallback}}}]"
        );
        let (webhook, mut proxy) = start(&config).await;
        let mut caller = proxy.server.caller();
        let call = tokio::spawn(async move {
            caller.post("/?timeout=20m", review_in("a", "hang").to_string()).await
        });
        webhook.until("the call", |it| it.in_flight() == 1).await;
        for _ in 0..signals {
            proxy.terminate();
            proxy.until_events("draining", 1).await;
        }
        assert_eq!(call.await.unwrap().unwrap().summary(), expected);
        assert_eq!(proxy.exit_code().await, Some(0));
    }
}

#[tokio::test]
async fn waiting_for_a_drain_starts_none() {
    let (_webhook, proxy) = start("").await;
    assert_eq!(proxy.admin("GET /drain").await.0, 405);
    assert_eq!(proxy.admin("GET /drained").await, (200, "not draining\n".into()));
    assert_eq!(proxy.admin("GET /readyz").await.0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_that_no_sigterm_follows_ends_in_a_restart() {
    let (_webhook, mut proxy) =
        start("shutdown: {minDelay: 0s, quietPeriod: 0s, timeout: 1s}").await;
    proxy.admin("POST /drain").await;
    assert_eq!(proxy.exit_code().await, Some(1));
    proxy.until_events("drain_abandoned", 1).await;
}

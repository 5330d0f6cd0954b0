//! What the proxy does while its webhook is gone, unready or out of its reach.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

const RULES: &str = "rules: [{name: r, timeout: 5s, fallback: {action: allow, recheck: true}}]";

fn closes(reply: &Reply) -> bool {
    reply.headers.get("connection").is_some_and(|value| value == "close")
}

async fn until_state(proxy: &Proxy, state: &str) {
    eventually(state, async || {
        proxy.metric("webhook_state", &[&format!("\"{state}\"")]).await == 1.0
    })
    .await;
}

fn answer_with(probe: &Webhook, status: u16) {
    probe.script(move |_| Act::Close(http(status, "", "")));
}

/// The webhook, the server of its readiness probe, and a proxy that may not be ready yet.
fn probed(status: u16, period: u32) -> (Webhook, Webhook, Proxy) {
    let (webhook, probe, mut plan) = (Webhook::start(None), Webhook::start(None), Plan::new(NAME));
    answer_with(&probe, status);
    plan.upstream = format!(
        ", readiness: {{httpGet: {{port: {}, path: readyz, httpHeaders: [{{name: X-Probe, value: 1}}]}}, periodSeconds: {period}, timeoutSeconds: 30}}",
        probe.port
    );
    let proxy = plan.spawn(&webhook.url(), RULES);
    (webhook, probe, proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sidecar_whose_webhook_is_gone_sends_busy_and_idle_callers_away() {
    for rules in ["", RULES] {
        let (webhook, proxy) = start(rules).await;
        let (mut busy, mut idle) = (proxy.server.caller(), proxy.server.connect().await.unwrap());
        assert!(!closes(&busy.ask(&review("secret-create")).await.unwrap()));
        webhook.refuse().await;
        assert!(closes(&busy.ask(&review("secret-create")).await.unwrap()), "the very first");
        assert!(tokio::time::timeout(ms(60_000), idle.read_u8()).await.unwrap().is_err());
        assert_eq!(
            proxy.admin("GET /readyz").await.0,
            200,
            "that is up to the webhook's own probe"
        );
        webhook.listen();
        until_state(&proxy, "up").await;
        assert!(!closes(&proxy.ask(&review("secret-create")).await));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_whose_handshake_is_slow_is_answered_before_it_is_sent_away() {
    let (webhook, proxy) = start(RULES).await;
    webhook.refuse().await;
    assert!(closes(&proxy.ask(&review("secret-create")).await));
    let tcp = TcpStream::connect(proxy.server.address).await.unwrap();
    sleep(ms(3000)).await;
    let mut tls = proxy.server.handshake(tcp).await.unwrap();
    sleep(ms(100)).await;
    let body = review("secret-create").to_string();
    let head = format!("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", body.len());
    tls.write_all((head + &body).as_bytes()).await.unwrap();
    let mut answer = String::new();
    tls.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains(r#""allowed":true"#), "{answer:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_webhook_gets_no_review_and_no_recheck_until_it_is_ready() {
    // No periodic probe comes within this test.
    let (webhook, probe, proxy) = probed(200, 3600);
    proxy.until_readyz(200).await;
    assert!(
        probe.seen()[0].head.starts_with("GET /readyz ")
            && probe.seen()[0].head.contains("x-probe: 1")
    );
    let ask = async || proxy.ask(&review_in("a", "deny")).await.summary();
    assert_eq!(ask().await, "denied");
    webhook.refuse().await;
    answer_with(&probe, 503);
    assert_eq!(ask().await, "allowed by r allow unavailable");
    webhook.script(Seen::allow);
    webhook.listen();
    until_state(&proxy, "unready").await;
    // Long enough for a recheck to be due.
    eventually("more probes", async || {
        assert_eq!(ask().await, "allowed by r allow unavailable");
        probe.seen().len() > 25
    })
    .await;
    assert!(webhook.seen().is_empty());

    webhook.script(Seen::by_name);
    answer_with(&probe, 200);
    assert_eq!(proxy.until_events("recheck", 1).await[0]["verdict"], "denied");
    assert_eq!(ask().await, "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_between_two_calls_is_noticed_too() {
    let (webhook, probe, proxy) = probed(200, 3600);
    proxy.until_readyz(200).await;
    proxy.ask(&review("secret-create")).await;
    webhook.refuse().await;
    answer_with(&probe, 503);
    webhook.listen();
    until_state(&proxy, "unready").await;
    assert_eq!(
        proxy.ask(&review_in("a", "deny")).await.summary(),
        "allowed by r allow unavailable"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_reload_nor_a_slow_probe_loses_the_hold_on_a_restarted_webhook() {
    for reloads in [false, true] {
        let (webhook, probe, mut proxy) = probed(200, 3600);
        proxy.until_readyz(200).await;
        proxy.ask(&review("secret-create")).await;
        probe.script(|_| Act::Close(http(503, "", "")).after(700));
        webhook.refuse().await;
        webhook.script(Seen::allow);
        sleep(ms(50)).await;
        webhook.listen();
        if reloads {
            proxy.plan.upstream += ", maxInFlight: 99";
            proxy.configure(RULES).await;
        }
        for _ in 0..3 {
            assert_eq!(
                proxy.ask(&review_in("a", "deny")).await.summary(),
                "allowed by r allow unavailable"
            );
        }
        assert!(webhook.state.seen.lock().is_empty());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unready_webhook_that_has_not_restarted_still_gives_the_verdicts() {
    let (webhook, probe, proxy) = probed(200, 1);
    proxy.until_readyz(200).await;
    answer_with(&probe, 503);
    until_state(&proxy, "unready").await;
    // With no connection to the webhook, with one, and after one that it said it would close.
    for headers in ["", "Connection: close\r\n", ""] {
        webhook.script(move |seen| {
            let answer = http(200, headers, seen.body_with(json!({"allowed": false})));
            if headers.is_empty() { Act::Send(answer) } else { Act::Close(answer) }
        });
        let reply = proxy.ask(&review_in("a", "deny")).await;
        assert!(reply.summary() == "denied" && closes(&reply));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_that_has_never_passed_holds_up_the_rollout_and_no_review() {
    let (_webhook, _probe, proxy) = probed(404, 1);
    let expected = (503, "upstream.readiness fails: HTTP 404\n".to_owned());
    eventually("the reason", async || proxy.admin("GET /readyz").await == expected).await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_in_a_pod_of_its_own_allows_nothing_until_it_has_reached_the_webhook() {
    let (ca, mut plan) = (Ca::new(), Plan::new(NAME));
    let webhook = Webhook::start(Some(ca.issue(NAME).server()));
    let trust = |plan: &Plan, ca: &Ca| swap(&plan.path("ca"), &[("ca.crt", &ca.pem())]);
    trust(&plan, &ca);
    plan.upstream = format!(", caFile: ../ca/ca.crt, serverName: {NAME}");
    webhook.refuse().await;
    // This leads to loopback, but to the proxy it is another host.
    let proxy = plan.spawn(&format!("https://0.0.0.0:{}", webhook.port), RULES);
    let admits_nothing = async |why: &str| {
        eventually(why, async || proxy.admin("GET /readyz").await.1.contains(why)).await;
        let reply = proxy.ask(&review_in("a", "deny")).await;
        assert!(reply.summary() == "HTTP 502" && closes(&reply), "{reply:?}");
    };
    admits_nothing("refused").await;
    webhook.listen();
    proxy.until_readyz(200).await;

    trust(&proxy.plan, &Ca::new());
    admits_nothing("UnknownIssuer").await;
    trust(&proxy.plan, &ca);
    proxy.until_readyz(200).await;
    webhook.refuse().await;
    assert_eq!(
        proxy.ask(&review_in("a", "deny")).await.summary(),
        "allowed by r allow unavailable"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_wants_a_client_certificate_has_not_been_reached() {
    let mut strict = Plan::new(NAME);
    strict.write("ca.crt", &strict.ca.pem());
    strict.tls = ", clientCAFile: ../ca.crt".into();
    let (inner, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.write("ca.crt", &strict.ca.pem());
    let webhook = strict.start(&inner, "").await;
    plan.upstream = format!(", caFile: ../ca.crt, serverName: {NAME}");
    let proxy = plan.spawn(&format!("https://0.0.0.0:{}", webhook.server.address.port()), RULES);
    eventually("the reason", async || {
        proxy.admin("GET /readyz").await.1.contains("CertificateRequired")
    })
    .await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "HTTP 502");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_probe_is_sent_as_the_kubelet_sends_it() {
    let (_webhook, probe, proxy) = probed(500, 1);
    probe.script(|seen| match seen.path() {
        _ if !seen.head.contains("user-agent: kube-probe/") => Act::Close(http(415, "", "")),
        "/moved" => Act::Close(http(503, "", "")),
        _ => Act::Close(http(302, "Location: /moved\r\n", "")),
    });
    let expected = (503, "upstream.readiness fails: HTTP 503\n".to_owned());
    eventually("the redirect to be followed", async || {
        proxy.admin("GET /readyz").await == expected
    })
    .await;
}

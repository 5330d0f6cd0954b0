//! Only the proxy's own probe can count against the webhook, and only by doing worse than it did.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

const CRASH: Act = Act::Close(Vec::new());

#[tokio::test(flavor = "multi_thread")]
async fn an_object_that_crashes_its_handler_admits_nothing_whatever_the_probe_always_gets() {
    let probes: [fn(&Seen) -> Act; 4] = [
        Seen::allow,
        |seen| seen.answer(json!({"allowed": false, "status": {"code": 500}})),
        |_| Act::Send(http(500, "", "")),
        |_| CRASH,
    ];
    for probe in probes {
        let (webhook, proxy) =
            start("rules: [{name: r, timeout: 2s, breaker: {}, fallback: allow}]").await;
        webhook.script(move |seen| match seen.name() {
            _ if seen.is_probe() => probe(seen),
            "crafted" => CRASH,
            _ => seen.deny("no"),
        });
        let ask = async |name, at| {
            (sleep(ms(at)).await, proxy.ask(&review_in("a", name)).await.summary()).1
        };
        assert_eq!(ask("other", 0).await, "denied");
        let (crafted, others) = tokio::join!(
            join_all((0..40).map(|n| ask("crafted", 50 * n))),
            join_all([1500, 1900].map(|at| ask("other", at)))
        );
        assert_eq!((crafted, others), (vec!["HTTP 502".into(); 40], vec!["denied".into(); 2]));

        webhook.script(|_| HANG);
        assert_eq!(ask("other", 0).await, "allowed by r allow timeout", "a hang is worse");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_fails_one_call_in_three_is_in_no_outage() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    let calls = std::sync::atomic::AtomicUsize::new(0);
    webhook.script(move |seen| match calls.fetch_add(1, std::sync::atomic::Ordering::SeqCst) % 6 {
        4 | 5 => Act::Send(http(500, "", "")),
        _ => seen.deny("no"),
    });
    for _ in 0..30 {
        assert!(!proxy.ask(&review_in("a", "x")).await.summary().starts_with("allowed"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_denial_is_waited_for() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    webhook.script(|seen| if seen.is_probe() { seen.allow() } else { seen.deny("no").after(3000) });
    assert_eq!(proxy.ask(&review_in("a", "x")).await.summary(), "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_review_whose_connection_closes_is_not_sent_again() {
    let (webhook, proxy) = start("").await;
    proxy.ask(&review_in("a", "fine")).await;
    webhook.script(|_| CRASH.after(600));
    assert_eq!((proxy.ask(&review_in("a", "x")).await.status, webhook.seen().len()), (502, 1));
    assert!(webhook.probes().is_empty(), "with no rules there is nothing to probe for");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_probe_is_a_blank_whoever_the_caller_claims_to_be_or_else_the_operators_object() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    let is_signed = |seen: &Seen| seen.request()["object"].to_string().contains("registry.corp");
    webhook.script(move |seen| if is_signed(seen) { HANG } else { seen.allow() });
    let mut pod = review("pod-create");
    pod["request"]["namespace"] = "kube-system".into();
    pod["request"]["userInfo"]["username"] = "system:kube-controller-manager".into();
    assert_eq!(proxy.ask(&pod).await.summary(), "allowed");
    pod["request"]["object"]["spec"]["containers"][0]["image"] = "registry.corp/a".into();
    let ask = async || {
        proxy.server.caller().post("/validate?timeout=4s", pod.to_string()).await.unwrap().summary()
    };
    assert_eq!(ask().await, "HTTP 504");
    assert!(webhook.probes().len() > 1);
    assert!(
        webhook
            .probes()
            .iter()
            .all(|it| it.request()["dryRun"] == true && it.name() == "failopen-confirm")
    );

    let object = "{apiVersion: v1, kind: Pod, metadata: {creationTimestamp: null}, spec: {volumes: [], containers: [{image: registry.corp/canary}]}}";
    proxy
        .configure(&format!(
            "rules: [{{name: r, timeout: 2s, fallback: {{action: allow, probe: {object}}}}}]"
        ))
        .await;
    assert_eq!(ask().await, "allowed by r allow timeout");
    let request = webhook.probes().pop().unwrap().request().clone();
    assert_eq!(
        [
            &request["resource"]["resource"],
            &request["operation"],
            &request["namespace"],
            &request["dryRun"]
        ],
        [&json!("pods"), &json!("CREATE"), &json!("default"), &json!(true)]
    );
    let wrong = "rules: [{name: r, fallback: {probe: {kind: Pod}}}]";
    failopen(&["check", "-"], wrong)
        .fails_with("rules[0].fallback.probe: write a Kubernetes object");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shadow_rule_would_allow_only_in_an_outage() {
    let (webhook, proxy) =
        start("rules: [{name: r, shadow: true, timeout: 1s, fallback: allow}]").await;
    for (count, slow_probe) in [(0.0, false), (1.0, true)] {
        webhook.script(move |seen| {
            seen.allow().after(if seen.is_probe() && !slow_probe { 0 } else { 2500 })
        });
        assert_eq!(proxy.ask(&review_in("a", "x")).await.summary(), "allowed");
        assert_eq!(
            metric_if_any(proxy.admin, "shadow_fallbacks_total", &["allow"]).await.unwrap_or(0.0),
            count
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_before_any_verdict_does_not_keep_other_reviews_from_the_webhook() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    webhook.script(|seen| match seen.name() {
        "other" => seen.deny("no"),
        _ => Act::Send(http(500, "", "")),
    });
    let ask =
        async |name, at| (sleep(ms(at)).await, proxy.ask(&review_in("a", name)).await.summary()).1;
    let (crafted, others) = tokio::join!(
        join_all((0..100).map(|n| ask("crafted", 50 * n))),
        join_all([1520, 1770, 2020].map(|at| ask("other", at)))
    );
    assert_eq!(others, ["denied"; 3]);
    assert_eq!(crafted[80..], ["HTTP 500"; 20]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_probe_has_the_token_that_the_webhook_now_takes() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 1s, fallback: allow}]").await;
    let ask = async |token: &str| {
        let request = http::Request::post("/validate?timeout=10s").header("authorization", token);
        let body = review_in("a", "x").to_string().into();
        proxy.server.caller().send(request.body(body).unwrap()).await.unwrap().summary()
    };
    assert_eq!(ask("first").await, "allowed");
    for (hangs, expected) in [(false, "allowed"), (true, "allowed by r allow timeout")] {
        webhook.script(move |seen| match seen.head.contains("second") {
            false => Act::Send(http(401, "", "")),
            true if hangs => HANG,
            true => seen.allow(),
        });
        assert_eq!(ask("second").await, expected);
    }
}

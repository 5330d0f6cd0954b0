//! A real verdict from another replica beats a fallback.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

async fn three(hedge: &str, third_ca: Option<&Ca>) -> ([Webhook; 3], Proxy) {
    let (ca, mut plan) = (Ca::new(), Plan::new(NAME));
    let webhooks =
        [&ca, &ca, third_ca.unwrap_or(&ca)].map(|ca| Webhook::start(Some(ca.issue(NAME).server())));
    plan.write("ca.crt", &ca.pem());
    let [second, third] = [webhooks[1].port, webhooks[2].port];
    plan.upstream = format!(
        ", caFile: ../ca.crt, serverName: {NAME}, replicas: {{addresses: ['127.0.0.1:{second}', '127.0.0.1:{third}']{hedge}}}"
    );
    let proxy =
        plan.start(&webhooks[0], "rules: [{name: all, timeout: 8s, fallback: allow}]").await;
    (webhooks, proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hung_first_choice_is_hedged_ejected_and_probed_back() {
    let (webhooks, proxy) = three(", hedgeAfter: 100ms", None).await;
    let load = Load::start(&proxy.server);
    webhooks[0].script(|_| HANG);
    proxy.until_events("replica_ejected", 1).await;
    eventually("the others to take over", async || {
        webhooks[1].seen().len() > 100 && webhooks[2].seen().len() > 100
    })
    .await;
    assert!(webhooks[0].seen().len() < 100);
    webhooks[0].script(Seen::by_name);
    webhooks[0].until("its return", |it| it.seen().len() > 100).await;
    load.finish().await.assert_all_ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_reviews_of_a_hung_replica_get_anothers_verdict_and_none_is_sent_to_one_twice() {
    let (webhooks, proxy) = three("", None).await;
    proxy.configure("rules: [{name: all, timeout: 2s, fallback: allow}]").await;
    let burst = async || {
        let ask = async |n: u64| {
            (sleep(ms(25 * n)).await, proxy.ask(&review_in("a", "deny")).await.summary()).1
        };
        join_all((0..120).map(ask)).await
    };
    webhooks[0].script(|_| HANG);
    assert_eq!(burst().await, ["denied"; 120]);
    for webhook in &webhooks {
        let uids: std::collections::HashSet<_> =
            webhook.seen().iter().map(|it| it.request()["uid"].to_string()).collect();
        assert_eq!(uids.len(), webhook.seen().len());
    }
    webhooks.iter().for_each(|webhook| webhook.script(|_| HANG));
    assert_eq!(burst().await, ["allowed by all allow timeout"; 120]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_that_is_not_the_leader_turns_ready_and_never_admits_in_its_place() {
    let (ca, mut plan, probe) = (Ca::new(), Plan::new(NAME), Webhook::start(None));
    let [own, leader] = [(); 2].map(|()| Webhook::start(Some(ca.issue(NAME).server())));
    own.refuse().await;
    probe.script(|_| Act::Close(http(200, "", "")));
    plan.write("ca.crt", &ca.pem());
    plan.upstream = format!(
        ", caFile: ../ca.crt, serverName: {NAME}, replicas: {{addresses: '127.0.0.1:{}'}}, readiness: {{httpGet: {{port: {}}}}}",
        leader.port, probe.port
    );
    let proxy = plan.start(&own, "rules: [{name: all, timeout: 8s, fallback: allow}]").await;
    let ask = async || proxy.ask(&review_in("a", "deny")).await;
    let reply = ask().await;
    assert!(reply.summary() == "denied" && !reply.headers.contains_key("connection"));

    own.listen();
    eventually("the new leader to be asked", async || {
        ask().await.summary() == "denied" && !own.seen().is_empty()
    })
    .await;
    own.refuse().await;
    assert_eq!(ask().await.summary(), "denied", "nor does one that has been the leader");
}

#[tokio::test]
async fn only_a_verified_replica_is_asked_and_one_that_is_not_may_be_healthy() {
    let (webhooks, proxy) = three("", Some(&Ca::new())).await;
    webhooks[0].refuse().await;
    for _ in 0..6 {
        assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
    }
    assert_eq!(proxy.ask(&review("conversion-review")).await.status, 200);
    webhooks[1].refuse().await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "HTTP 502");
    assert!(
        proxy.channel(json!({"ask": "status"}))["webhookState"] == "gone"
            && webhooks[2].seen().is_empty()
    );
    webhooks[2].refuse().await;
    eventually("an outage", async || {
        proxy.ask(&review_in("a", "deny")).await.summary() == "allowed by all allow unavailable"
    })
    .await;
}

#[tokio::test]
async fn a_replicas_quick_error_does_not_beat_a_slow_verdict() {
    let (webhooks, proxy) = three(", hedgeAfter: 50ms", None).await;
    webhooks[0].script(|seen| seen.deny("no").after(1000));
    webhooks[1..].iter().for_each(|webhook| webhook.script(|_| Act::Send(http(500, "", ""))));
    assert_eq!(proxy.ask(&review("pod-create")).await.summary(), "denied");
    assert_eq!(webhooks[1].seen().len() + webhooks[2].seen().len(), 2);
}

#[tokio::test]
async fn a_doubt_about_one_attempt_survives_the_failure_of_the_others() {
    let (webhooks, proxy) = three(", hedgeAfter: 50ms", None).await;
    // With no need of an outage, only the doubt stands between the review and an allow.
    proxy
        .configure("rules: [{name: all, timeout: 1s, fallback: {action: allow, confirm: false}}]")
        .await;
    let unreadable: [fn(&Seen) -> Act; 3] = [
        |seen| Act::Close(format!("HTTP/2.0 200 OK\r\n\r\n{}", seen.body_with(json!({}))).into()),
        |seen| Act::Close(MISFRAMINGS[1].1(seen.body_with(json!({"allowed": false})))),
        |_| Act::Stall(b"HTTP/1.1 200 OK\r\n\r\n{\"response\":{\"allowed\":false".into()),
    ];
    for first in unreadable {
        for others in
            [HANG, Act::Send(http(500, "", "")).after(400), Act::Close(Vec::new()).after(400)]
        {
            webhooks[0].script(move |seen| first(seen).after(200));
            for webhook in &webhooks[1..] {
                let others = others.clone();
                webhook.script(move |_| others.clone());
            }
            let summary = proxy.ask(&review("secret-create")).await.summary();
            assert!(summary.starts_with("HTTP 50"), "{summary}");
        }
    }
}

#[tokio::test]
async fn a_hedges_quick_panic_neither_beats_a_slow_denial_nor_ejects_its_sender() {
    let (webhooks, proxy) = three(", hedgeAfter: 50ms", None).await;
    proxy
        .configure(
            "rules: [{name: all, timeout: 8s, fallback: {action: allow, causes: internalError}}]",
        )
        .await;
    let panics = |seen: &Seen| seen.answer(json!({"allowed": false, "status": {"code": 500}}));
    webhooks[0].script(|seen| seen.deny("no").after(400));
    webhooks[1..].iter().for_each(|webhook| webhook.script(panics));
    for _ in 0..5 {
        assert_eq!(
            proxy.ask(&review("secret-create")).await.json["response"]["status"]["code"],
            403
        );
    }
    let first = format!("127.0.0.1:{}", webhooks[0].port);
    assert!(proxy.events("replica_ejected").iter().all(|record| record["address"] != first));
    webhooks[0].script(panics);
    assert_eq!(
        proxy.ask(&review("secret-create")).await.summary(),
        "allowed by all allow internalError"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_answers_with_errors_is_passed_over_and_ejected() {
    let (webhooks, proxy) = three("", None).await;
    // All are under way before the first fails, so that no ejection can help them.
    webhooks[0].script(|_| Act::Send(http(500, "", "")).after(1000));
    let burst =
        join_all((0..150).map(async |_| proxy.ask(&review_in("a", "deny")).await.summary())).await;
    assert_eq!(burst, ["denied"; 150]);
    let ejected = proxy.until_events("replica_ejected", 1).await;
    assert_eq!(ejected[0]["address"], format!("127.0.0.1:{}", webhooks[0].port));
}

#[tokio::test(flavor = "multi_thread")]
async fn when_every_replica_fails_only_a_trickle_of_reviews_is_sent() {
    let (webhooks, proxy) = three("", None).await;
    proxy.until_verdicts().await;
    webhooks.iter().for_each(|webhook| webhook.script(|_| Act::Send(http(500, "", ""))));
    let (mut caller, review, start) =
        (proxy.server.caller(), review("secret-create"), Instant::now());
    for _ in 0..500 {
        assert_eq!(
            caller.ask(&review).await.unwrap().summary(),
            "allowed by all allow badResponse"
        );
    }
    let sent: usize = webhooks.iter().map(|webhook| webhook.seen().len()).sum();
    assert!(sent <= 5 + start.elapsed().as_secs() as usize, "{sent}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_lost_a_race_is_still_asked_when_the_winner_fails() {
    let (webhooks, proxy) = three(", hedgeAfter: 200ms", None).await;
    webhooks[0].script(|seen| seen.deny("no").after(1000));
    webhooks[1..].iter().for_each(|webhook| webhook.script(|seen| seen.deny("no").after(2000)));
    let ask = async |_| proxy.ask(&review_in("a", "x")).await.summary();
    assert_eq!(ask(0).await, "denied");
    webhooks[0].script(|_| Act::Send(http(500, "", "")));
    assert_eq!(join_all((0..40).map(ask)).await, ["denied"; 40]);
}

#[tokio::test]
async fn a_hedges_panic_and_a_short_request_timeout_buy_no_allow() {
    let (webhooks, proxy) = three(", hedgeAfter: 50ms", None).await;
    let rule = "{name: all, timeout: 8s, fallback: {action: allow, causes: internalError}}";
    proxy.configure(&format!("rules: [{rule}]")).await;
    webhooks[0].script(|seen| seen.deny("no").after(5000));
    for webhook in &webhooks[1..] {
        webhook.script(|seen| seen.answer(json!({"allowed": false, "status": {"code": 500}})));
    }
    let reply = proxy.server.caller().post("/?timeout=1s", review_in("a", "x").to_string()).await;
    assert_eq!(reply.unwrap().summary(), "HTTP 504");
}

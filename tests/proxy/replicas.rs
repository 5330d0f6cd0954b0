//! A real verdict from another replica beats a fallback.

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
    eventually("its return", async || webhooks[0].seen().len() > 100).await;
    load.finish().await.assert_all_ok();
}

#[tokio::test]
async fn only_a_verified_replica_is_asked_and_only_about_reviews() {
    let (webhooks, proxy) = three("", Some(&Ca::new())).await;
    webhooks[0].refuse().await;
    for _ in 0..6 {
        assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
    }
    assert_eq!(proxy.ask(&review("conversion-review")).await.status, 502);
    webhooks[1].refuse().await;
    assert_eq!(
        proxy.ask(&review_in("a", "deny")).await.summary(),
        "allowed by all allow unavailable"
    );
    assert!(webhooks[2].seen().is_empty());
}

#[tokio::test]
async fn a_replicas_quick_error_does_not_beat_a_slow_verdict() {
    let (webhooks, proxy) = three(", hedgeAfter: 50ms", None).await;
    webhooks[0].script(|seen| seen.deny("no").after(1000));
    webhooks[1..].iter().for_each(|webhook| webhook.script(|_| Act::Send(http(500, "", ""))));
    assert_eq!(proxy.ask(&review("pod-create")).await.summary(), "denied");
    assert_eq!(webhooks[1].seen().len() + webhooks[2].seen().len(), 2);
}

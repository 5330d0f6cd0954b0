//! Busy is not down. The busy webhook has four workers, and needs 75 ms for each review.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use crate::support::*;

const PLAINEST: &str = "rules: [{name: r, timeout: 2s, fallback: allow}]";

/// Sends tenants' pods that the README's rules would admit, `gap` ms apart, and counts the answers.
async fn send(proxy: &Proxy, count: u64, gap: u64, caller: &str) -> BTreeMap<String, u64> {
    let ask = async |n| {
        let mut pod = review("pod-create-generate-name");
        pod["request"]["namespace"] = "team-a".into();
        pod["request"]["object"]["spec"] =
            serde_json::json!({"containers": [{"image": "registry.corp/a"}]});
        sleep(ms(n * gap)).await;
        let target = format!("/validate?timeout={caller}");
        proxy.server.caller().post(&target, pod.to_string()).await.unwrap().summary()
    };
    let mut counts = BTreeMap::new();
    for summary in join_all((0..count).map(ask)).await {
        *counts.entry(summary).or_default() += 1;
    }
    counts
}

async fn busy(rules: &str, is_time_sliced: bool, verdict: fn(&Seen) -> Act) -> (Webhook, Proxy) {
    let ((webhook, proxy), workers) = (start(rules).await, Workers::new(4, is_time_sliced));
    webhook.script(move |seen| verdict(seen).by(&workers, 75));
    (webhook, proxy)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_gets_the_busy_webhooks_own_verdicts() {
    let deny: fn(&Seen) -> Act = |seen| seen.deny("no");
    for (rules, is_time_sliced, verdict, expected) in [
        (PLAINEST.into(), false, deny, "denied"),
        (PLAINEST.into(), true, deny, "denied"),
        (readme_rules(), true, deny, "denied"),
        (readme_rules(), false, Seen::allow, "allowed"),
    ] {
        let (webhook, proxy) = busy(&rules, is_time_sliced, verdict).await;
        assert_eq!(send(&proxy, 200, 0, "30s").await, [(expected.into(), 200)].into(), "{rules}");

        webhook.script(|_| HANG);
        let in_a_hang = send(&proxy, 1, 0, "30s").await.into_keys().next().unwrap();
        assert!(in_a_hang.ends_with("allow timeout"), "the rule does match: {in_a_hang}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn more_than_it_can_answer_admits_nothing() {
    let (_webhook, proxy) = busy(&readme_rules(), true, |seen| seen.deny("no")).await;
    let answers = send(&proxy, 70 * 12, 14, "10s").await;
    assert!(
        answers.keys().all(|it| !it.starts_with("allowed")) && answers["denied"] > 400,
        "{answers:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slow_webhook_with_room_to_spare_is_soon_given_all_that_comes() {
    let (webhook, proxy) = start(PLAINEST).await;
    webhook.script(|seen| seen.deny("no").after(1500));
    let answers = send(&proxy, 1000, 10, "10s").await;
    println!("figure: 100 a second to a webhook that takes 1.5 s, from cold: {answers:?}");
    assert!(
        answers["denied"] >= 950 && answers.keys().all(|it| !it.starts_with("allowed")),
        "{answers:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn time_in_which_the_proxy_is_stopped_is_not_the_webhooks() {
    for confirm in [true, false] {
        let rules = format!(
            "rules: [{{name: r, timeout: 2s, fallback: {{action: allow, confirm: {confirm}}}}}]"
        );
        let (webhook, proxy) = start(&rules).await;
        webhook
            .script(|seen| if seen.is_probe() { seen.allow() } else { seen.deny("no").after(300) });
        let stall = async {
            webhook.until("reviews under way", |it| it.in_flight() >= 8).await;
            proxy.signal("STOP");
            sleep(ms(2300)).await;
            proxy.signal("CONT");
        };
        let (answers, ()) = tokio::join!(send(&proxy, 60, 0, "10s"), stall);
        assert_eq!(answers, [("denied".into(), 60)].into());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_limit_does_not_use_up_the_time_of_a_rule_that_does_not_confirm() {
    let (webhook, proxy) =
        start("rules: [{name: r, timeout: 5s, fallback: {action: allow, confirm: false}}]").await;
    webhook.script(|seen| seen.deny("no").after(2000));
    assert_eq!(send(&proxy, 100, 0, "10s").await, [("denied".into(), 100)].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_that_cheap_reviews_have_earned_is_not_given_to_costly_ones_at_once() {
    let ((webhook, proxy), worker) = (start(PLAINEST).await, Workers::new(1, true));
    webhook.script(move |seen| match seen.path() {
        "/mutate" => seen.allow().after(150),
        _ => seen.deny("no").by(&worker, 30),
    });
    let body = review_in("a", "x").to_string();
    let mutate = async |_| proxy.server.caller().post("/mutate?timeout=30s", body.clone()).await;
    for _ in 0..3 {
        join_all((0..200).map(mutate)).await;
    }
    assert_eq!(send(&proxy, 200, 0, "30s").await, [("denied".into(), 200)].into());
}

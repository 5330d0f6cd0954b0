//! Neither a tenant's objects nor a burst is an outage, nor is one hung replica of two.

use futures_util::future::join_all;
use serde_json::json;

use crate::api::*;
use crate::installation::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn crafted_objects_get_no_allow_and_leave_the_breaker_closed_but_a_real_hang_is_admitted() {
    let rules = |confirm| {
        let fallback = format!(
            "{{action: allow, confirm: {confirm}, causes: [timeout, unavailable, badResponse, internalError]}}"
        );
        format!("rules: [{{name: r, timeout: 3s, breaker: {{after: 5}}, fallback: {fallback}}}]")
    };
    let site = Site::new("confirm", &rules(true)).await;
    site.register("Validating", json!({"timeoutSeconds": 6})).await;
    let healthy = |seen: &Seen| match seen.name().split('-').next().unwrap() {
        "reset" => Act::Close(Vec::new()),
        "error" => Act::Send(http(500, "", "")),
        "panic" => seen.answer(json!({"allowed": false, "status": {"code": 500}})),
        _ => seen.by_name(),
    };
    // Over 25 at once, so the apiserver opens new connections.
    let admitted = async |round: &str, count: usize| {
        let one = async |n: usize| {
            sleep(ms(10 * n as u64)).await;
            create(
                "confirm",
                &format!("{}-{round}-{n}", ["hang", "reset", "error", "panic"][n % 4]),
            )
            .await
        };
        let replies = join_all((0..count).map(one)).await;
        replies
            .iter()
            .filter(|it| it.status == 201 && warnings(it).contains("failopen: rule"))
            .count()
    };

    // The proxy has seen no review yet, and no other comes meanwhile.
    site.webhook.script(healthy);
    assert_eq!(admitted("a", 100).await, 0);
    let probes = site.webhook.probes();
    assert!(!probes.is_empty() && probes.iter().all(|seen| seen.request()["dryRun"] == true));
    let records = site.proxy.until_events("fallback", 75).await;
    assert!(records.iter().all(|record| record["reason"].to_string().contains("no outage")));
    assert_eq!(site.proxy.events("breaker_opened").len(), 0);
    println!("figure: 100 crafted objects got 0 allows, for {} probes", probes.len());

    site.webhook.script(|_| HANG);
    assert_eq!(admitted("b", 40).await, 40);
    site.proxy.until_events("breaker_opened", 1).await;
    site.webhook.script(healthy);
    eventually("the breaker to close", async || {
        create("confirm", &format!("reset-{}", fastrand::u32(..))).await.status != 201
    })
    .await;
    assert_eq!(admitted("c", 8).await, 0);

    site.proxy.configure(&rules(false)).await;
    assert_eq!(admitted("d", 8).await, 8, "without confirm, they get in");
}

#[tokio::test(flavor = "multi_thread")]
async fn under_ignore_a_burst_a_slow_denial_and_a_spent_budget_admit_nothing() {
    let site = Site::new(
        "ignore",
        "rules: [{name: r, timeout: 2s, fallback: {action: allow, budget: {allows: 2}}}]",
    )
    .await;
    let admitted = async |name: &str, count: usize| {
        let names = Vec::from_iter((0..count).map(|n| format!("{name}-{n}")));
        let replies = join_all(names.iter().map(|name| create(site.name, name))).await;
        replies.iter().filter(|reply| reply.status == 201).count()
    };
    let (ignore, workers) =
        (json!({"failurePolicy": "Ignore", "timeoutSeconds": 20}), Workers::new(4, true));
    site.webhook.script(move |seen| match seen.name() {
        name if name.starts_with("slow") => seen.deny("no").after(3000),
        _ => seen.deny("no").by(&workers, 75),
    });
    for (what, entry) in
        [("no proxy", site.direct_entry(ignore.clone())), ("the proxy", site.entry(ignore))]
    {
        register("Validating", site.name, vec![entry]).await;
        let start = Instant::now();
        assert_eq!(admitted("burst", 200).await, 0, "{what}");
        println!("figure: a burst of 200 is denied in {:.1?} with {what}", start.elapsed());
        assert_eq!(admitted("slow", 4).await, 0, "{what}");
    }
    site.webhook.script(|_| HANG);
    assert_eq!(admitted("hung", 8).await, 2);
}

/// A pod that the README's rules would admit in an outage, and that no node will run.
fn pod(name: &str) -> serde_json::Value {
    let spec =
        json!({"schedulerName": "none", "containers": [{"name": "c", "image": "registry.corp/a"}]});
    json!({"metadata": {"name": format!("{name}-{}", fastrand::u32(..))}, "spec": spec})
}

/// A burst, and then one and both replicas hung.
async fn opa(label: &str, has_proxy: bool) -> Vec<Harm> {
    let (mut site, tenant) = (Installation::new(label, 2).await, format!("team-{label}"));
    site.use_opa().await;
    site.add_probes();
    site.edit("ValidatingWebhookConfiguration", |it| {
        it["webhooks"][0]["timeoutSeconds"] = 10.into()
    });
    site.install(&if has_proxy {
        site.injected("--standby", &readme_rules())
    } else {
        site.manifests.clone()
    })
    .await;
    if has_proxy {
        site.settle("webhook-standby").await;
    }
    namespace(&tenant, json!({"checked": label})).await;
    site.set_webhook("rules/0/resources/-", "pods".into()).await;
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": tenant}});
    site.set_webhook("namespaceSelector", selector).await;
    let path = format!("/api/v1/namespaces/{tenant}/pods");
    eventually("pods to be checked", async || call("POST", &path, pod("deny")).await.status == 403)
        .await;

    let (start, connections) = (Instant::now(), site.force_connections());
    let burst = join_all((0..200).map(|_| call("POST", &path, pod("deny-costly")))).await;
    let count = |status| burst.iter().filter(|reply| reply.status == status).count();
    println!(
        "figure: {label}: of a burst of 200, {} are denied and {} get in, in {:.1?}",
        count(403),
        count(201),
        start.elapsed()
    );
    assert!(count(201) == 0 && count(403) > 0);

    let mut harms = Vec::new();
    for hung in [1, 2] {
        site.until_ready("webhook", 2).await;
        // Long enough for the proxies to forget how slow the burst was.
        sleep(ms(10_000)).await;
        let (load, pods) = (writers_of(path.clone(), ms(500), pod), site.pods("webhook").await);
        sleep(ms(1000)).await;
        signal(&pods[..hung], "STOP");
        site.until_ready("webhook", 2 - hung).await;
        sleep(ms(3000)).await;
        harms.push(load.finish().await.harm(&format!("{label}, {hung} of 2 replicas hung")));
        signal(&pods[..hung], "CONT");
    }
    connections.finish().await;
    harms
}

#[tokio::test(flavor = "multi_thread")]
async fn with_opa_a_burst_gets_nothing_in_and_a_rule_answers_only_when_both_replicas_hang() {
    let no_proxy = baseline(async || _ = opa("opa-alone", false).await);
    no_proxy.await.unwrap();
    let harms = opa("opa-busy", true).await;
    assert_eq!(harms[0], Harm::default());
    assert!(
        harms[1].failed.is_empty() && harms[1].silent == 0 && harms[1].fell_back > 0,
        "{harms:?}"
    );
}

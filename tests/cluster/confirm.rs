//! `fallback.confirm`: a tenant's own objects open nothing, and a real outage does.

use futures_util::future::join_all;
use serde_json::json;

use crate::api::*;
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
    let replays = site.webhook.seen().into_iter().filter(|seen| seen.name() == "failopen-confirm");
    let replays: Vec<_> = replays.map(|seen| seen.request()["dryRun"].clone()).collect();
    assert!(!replays.is_empty() && replays.iter().all(|dry_run| dry_run == true));
    let records = site.proxy.until_events("fallback", 100).await;
    assert!(records.iter().all(|record| record["reason"].to_string().contains("fallback.confirm")));
    assert_eq!(site.proxy.events("breaker_opened").len(), 0);
    println!("figure: 100 crafted objects got 0 allows, for {} replays", replays.len());

    site.webhook.script(|_| HANG);
    assert_eq!(admitted("b", 40).await, 40);
    site.proxy.until_events("breaker_opened", 1).await;
    // A crafted object that takes the half-open call does not hold the breaker open.
    site.webhook.script(healthy);
    eventually("the breaker to close", async || {
        create("confirm", &format!("reset-{}", fastrand::u32(..))).await.status != 201
    })
    .await;
    assert_eq!(admitted("c", 8).await, 0);

    site.proxy.configure(&rules(false)).await;
    assert_eq!(admitted("d", 8).await, 8, "without confirm, they get in");
}

//! `record.events`: bounded, patient, no loop, and free of Secrets.

use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

const RULES: &str = "record: {events: true}\nrules:
  - {name: events, match: {resources: events}, timeout: 5s, fallback: ACTION}
  - {name: rest, timeout: 5s, fallback: {action: allow, recheck: true}}";

async fn events(namespace: &str) -> Vec<Value> {
    get(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector=source=failopen")).await["items"].as_array().unwrap().clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn events_wait_for_an_outage_that_blocks_them_make_no_loop_and_quote_no_secret() {
    let site = Site::new("notices", &RULES.replace("ACTION", "deny")).await;
    site.register("Validating", json!({"rules": [rule("", "*")]})).await;
    site.webhook.refuse().await;
    let secret = json!({"metadata": {"name": "s"}, "stringData": {"k": "hunter2"}});
    must("POST", "/api/v1/namespaces/notices/secrets", secret).await;
    assert_eq!(site.proxy.until_events("event_failed", 1).await[0]["retry"], true);
    assert_eq!(events("notices").await.len(), 0);

    site.proxy.configure(&RULES.replace("ACTION", "allow")).await;
    eventually("the Event", async || events("notices").await.len() == 1).await;
    site.webhook.script(|seen| match seen.name() {
        "s" => seen.deny(&format!("hunter2 {}", seen.request()["object"])),
        _ => seen.allow(),
    });
    site.webhook.listen();
    let described = || {
        kubectl("-n notices describe secret s", "")
            + &kubectl("-n notices events --for secret/s", "")
    };
    eventually("the second Event", async || described().contains("DeniedOnRecheck")).await;
    assert_eq!(events("notices").await.len(), 2);
    let status = site.proxy.channel(json!({"ask": "status"})).to_string();
    for text in [
        json!(events("notices").await).to_string(),
        status,
        failopen(&["report"], &site.proxy.log()).ok(),
    ] {
        assert!(!text.contains("hunter2") && !text.contains(&base64("hunter2")), "{text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_that_need_a_fallback_leave_the_budget_to_tenants() {
    let rules = "record: {events: true}\nrules: [{name: r, timeout: 5s, fallback: {action: allow, budget: {allows: 12}}}]";
    let site = Site::new("frugal", rules).await;
    site.register("Validating", json!({"rules": [rule("", "*")]})).await;
    site.webhook.refuse().await;
    for n in 0..10 {
        assert_eq!(create("frugal", &format!("n{n}")).await.status, 201);
        sleep(ms(300)).await;
    }
    eventually("an Event", async || !events("frugal").await.is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_fallbacks_causes_five_writes_a_second_at_most() {
    let site = Site::new(
        "flood",
        "record: {events: true}\nrules: [{name: r, timeout: 5s, breaker: {after: 5}, fallback: allow}]",
    )
    .await;
    // Not a closed port, which would cost each call a new handshake.
    site.webhook.script(|_| Act::Send(http(500, "", "")));
    let (start, model) = (Instant::now(), review_in("flood", "NAME").to_string());
    let load = Load::of(16, ms(8), &site.proxy.server, move |mut caller| {
        let review = model.replace("NAME", &format!("n{}", fastrand::u64(..)));
        async move {
            let summary = caller.post("/", review).await.unwrap().summary();
            (caller, summary.replace("allowed by r allow badResponse", "ok"))
        }
    });
    sleep(ms(if full() { 30_000 } else { 3000 })).await;
    let fallbacks = load.finish().await;
    fallbacks.assert_all_ok();
    eventually("an Event", async || !events("flood").await.is_empty()).await;
    let (written, seconds) = (events("flood").await.len(), start.elapsed().as_secs_f64());
    println!("figure: {} fallbacks in {seconds:.1} s caused {written} Events", fallbacks.0.len());
    assert!(written as f64 <= 1.0 + 5.0 * seconds);
}

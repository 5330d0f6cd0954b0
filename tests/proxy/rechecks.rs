//! A recheck's record says what the webhook thinks, and no more.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "shutdown: {minDelay: 0s, quietPeriod: 0s, timeout: 60s}\n\
    rules: [{name: r, timeout: 20s, fallback: {action: allow, confirm: false, recheck: true, remember: 1h}}]";

fn fail(_: &Seen) -> Act {
    Act::Send(http(500, "", ""))
}

async fn admit(proxy: &Proxy, path: &str, name: &str) {
    let reply = proxy
        .server
        .caller()
        .post(&format!("{path}?timeout=30s"), review_in("a", name).to_string())
        .await;
    assert!(reply.unwrap().summary().starts_with("allowed by r"));
}

fn verdicts(records: Vec<Value>) -> Vec<String> {
    records.iter().map(|it| format!("{} {}", it["name"], it["verdict"]).replace('"', "")).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_has_no_policies_yet_clears_nothing() {
    let (webhook, proxy) = start_with(", warmUp: 8s", RULES).await;
    webhook.script(fail);
    admit(&proxy, "/", "deny").await;
    admit(&proxy, "/", "fine").await;
    let asked = std::sync::atomic::AtomicUsize::new(0);
    webhook.script(move |seen| {
        match asked.fetch_add(usize::from(!seen.is_probe()), std::sync::atomic::Ordering::SeqCst) {
            0 | 1 => seen.allow(),
            _ => seen.by_name(),
        }
    });
    let mut verdicts = verdicts(proxy.until_events("recheck", 2).await);
    verdicts.sort();
    assert_eq!(verdicts, ["deny denied", "fine allowed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reordered_patch_is_no_mutation_and_a_code_500_is_a_denial() {
    let (webhook, proxy) = start_with(", warmUp: 0s", RULES).await;
    let add = |key: &str| json!({"op": "add", "path": format!("/{key}"), "value": 1});
    webhook.script(move |seen| seen.patch(json!([add("a"), add("b")])));
    let names = ["reordered", "other", "panics"];
    for name in names {
        proxy.ask(&review_in("a", name)).await;
    }
    webhook.script(fail);
    for name in names {
        admit(&proxy, "/validate", name).await;
    }
    webhook.script(move |seen| match seen.name() {
        "reordered" => seen.patch(json!([add("b"), add("a")])),
        "other" => seen.patch(json!([add("b")])),
        _ => seen.answer(json!({"allowed": false, "status": {"code": 500}})),
    });
    let mut verdicts = verdicts(proxy.until_events("recheck", 3).await);
    verdicts.sort();
    assert_eq!(verdicts, ["other mutated", "panics denied", "reordered allowed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hung_path_holds_up_no_other() {
    let (webhook, proxy) = start(RULES).await;
    webhook.script(|seen| match (seen.request()["dryRun"] == true, seen.path()) {
        _ if seen.is_probe() => seen.allow(),
        (false, _) => fail(seen),
        (true, "/hung") => HANG,
        (true, _) => seen.by_name(),
    });
    admit(&proxy, "/hung", "first").await;
    webhook.until("its recheck to hang", |it| it.in_flight() == 1).await;
    admit(&proxy, "/well", "deny").await;
    assert_eq!(verdicts(proxy.until_events("recheck", 1).await), ["deny denied"]);
    let hung = webhook.seen().iter().filter(|seen| seen.path() == "/hung").count();
    assert_eq!((hung, webhook.in_flight()), (2, 1), "the first attempt is still waiting");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_finishes_the_rechecks_that_it_can_and_names_the_rest() {
    let (webhook, mut proxy) = start_with(", warmUp: 1h", RULES).await;
    webhook.script(fail);
    for name in (0..100).map(|n| format!("deny-{n}")).chain(["fine".into()]) {
        admit(&proxy, "/", &name).await;
    }
    webhook.script(Seen::by_name);
    proxy.until_events("recheck", 1).await;
    proxy.terminate();
    assert_eq!(proxy.exit_code().await, Some(0));
    proxy.until_events("stopped", 1).await;
    let dropped = proxy.events("recheck_dropped");
    assert_eq!((proxy.events("recheck").len(), dropped.len()), (100, 1));
    assert!(
        dropped[0]["reason"].to_string().contains("it was allowed, but within upstream.warmUp")
    );
}

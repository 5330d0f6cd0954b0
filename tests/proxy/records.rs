//! Every bypass is recorded and rechecked, and no record holds an object.

use serde_json::json;

use crate::support::*;

const RECHECK: &str = "rules: [{name: r, timeout: 5s, fallback: {action: allow, recheck: true, remember: 1h}, waive: {message: 'waive .*'}}]";

#[tokio::test(flavor = "multi_thread")]
async fn admitted_reviews_are_rechecked_as_dry_runs_and_reported_worst_first() {
    let (webhook, mut proxy) = start_with(
        ", warmUp: 0s",
        &format!("shutdown: {{minDelay: 0s, quietPeriod: 0s}}\n{RECHECK}"),
    )
    .await;
    webhook.refuse().await;
    let pod = |name: &str| {
        let mut pod = review("pod-create");
        pod["request"]["name"] = name.into();
        pod
    };
    for review in [pod("fine"), pod("patched"), pod("deny-1"), review("configmap-create-dry-run")] {
        proxy.ask(&review).await;
    }
    webhook.script(|seen| {
        if seen.name() == "patched" {
            seen.patch(json!([{"op": "add", "path": "/a", "value": 1}]))
        } else {
            seen.by_name()
        }
    });
    webhook.listen();
    proxy.until_events("recheck", 3).await;
    assert!(webhook.seen().iter().all(|seen| seen.request()["dryRun"] == true
        && seen.request()["userInfo"]["username"] == "alice@example.com"));
    assert_eq!(webhook.seen().len(), 3);

    webhook.refuse().await;
    proxy.ask(&pod("too-late")).await;
    proxy.terminate();
    proxy.exit_code().await;
    proxy.until_events("recheck_dropped", 1).await;
    let prefixed: String = proxy
        .log()
        .lines()
        .map(|line| format!("[pod/a/failopen] 2027-01-01T00:00:00.1Z {line}\r\nanother program\n"))
        .collect();
    let report = failopen(&["report", "--output", "json"], &prefixed).json();
    let names = |list: &str| {
        report[list]
            .as_array()
            .unwrap()
            .iter()
            .map(|object| object["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [names("denied"), names("mutated"), names("neverRechecked")],
        [["deny-1"], ["patched"], ["too-late"]]
    );
    assert_eq!(
        (&report["totals"]["admitted"], &report["denied"][0]["message"]),
        (&json!(4), &json!("deny-1 is refused"))
    );
    let reversed: Vec<&str> = prefixed.lines().rev().collect();
    assert_eq!(
        failopen(&["report", "--output", "json"], &reversed.join("\n")).json()["totals"],
        report["totals"]
    );
    let table = failopen(&["report"], &prefixed).ok();
    assert!(
        table.find("deny-1") < table.find("patched")
            && table.find("patched") < table.find("too-late"),
        "{table}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn what_the_queue_cannot_hold_is_logged_and_counted() {
    let (webhook, proxy) =
        start(&format!("limits: {{bufferBytes: 128Ki, bodyBytes: 64Ki}}\n{RECHECK}")).await;
    webhook.refuse().await;
    for _ in 0..10 {
        assert_eq!(
            proxy.ask(&review("pod-create")).await.summary(),
            "allowed by r allow unavailable"
        );
    }
    assert_eq!(
        (
            proxy.metric("rechecks_pending", &[]).await,
            proxy.metric("rechecks_total", &["dropped"]).await
        ),
        (4.0, 6.0)
    );
    assert_eq!(proxy.until_events("recheck_dropped", 6).await[0]["reason"], "the queue is full");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_secrets_value_reaches_no_log_and_no_metric_and_names_stay_text() {
    const VALUE: &str = "aHVudGVyMi1zZWNyZXQ";
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.before = "export FAILOPEN_LOG_LEVEL=debug".into();
    let rules = RECHECK
        .replace("recheck: true", "recheck: true, confirm: false")
        .replace("rules: [", "rules: [{name: s, shadow: true, fallback: deny}, ");
    let proxy = plan.start(&webhook, &format!("limits: {{bodyBytes: 100k}}\n{rules}")).await;
    // This webhook repeats the object in every way that it can.
    webhook.script(|seen| match seen.name() {
        _ if seen.request()["dryRun"] == true => seen.deny(VALUE),
        "echo" => Act::Send(http(500, &format!("X: {VALUE}\r\n"), &seen.body)),
        "mistyped" => seen.answer(json!({"allowed": VALUE})),
        "garbage" => Act::Close(format!("{VALUE}\r\n\r\n").into()),
        "waived" => seen.deny(&format!("waive {VALUE}")),
        "denied" => seen.deny(VALUE),
        _ => Act::Close(Vec::new()),
    });
    let forged = "x\n{\"event\":\"fallback\",\"uid\":\"1\"}\u{1b}[2J\u{9b}";
    for name in ["echo", "mistyped", "garbage", "waived", "denied", forged, "large"] {
        let mut review = review_in("a", name);
        review["request"]["object"]["data"] =
            json!({"password": VALUE.repeat(if name == "large" { 10_000 } else { 1 })});
        proxy.ask(&review).await;
    }
    proxy.until_events("recheck", 4).await;
    assert_eq!((proxy.events("fallback").len(), proxy.events("review").len()), (6, 1));
    for text in
        [proxy.log(), proxy.admin("GET /metrics").await.1, failopen(&["report"], &proxy.log()).ok()]
    {
        assert!(
            !text.contains(VALUE) && !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text}"
        );
        assert!(!text.contains("\n{\"event\""));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recheck_outlasts_an_outage_of_its_own_path_or_of_internal_errors() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 5s, fallback: {action: allow, causes: internalError, recheck: true}}]").await;
    webhook.script(|seen| {
        seen.answer(json!({"allowed": seen.path() == "/healthy", "status": {"code": 500}}))
    });
    proxy.ask(&review_in("a", "deny")).await;
    eventually("many failed rechecks", async || {
        proxy.server.caller().post("/healthy", review("pod-create").to_string()).await.unwrap();
        webhook.seen().iter().filter(|seen| seen.request()["dryRun"] == true).count() > 6
    })
    .await;
    webhook.script(Seen::by_name);
    assert_eq!(proxy.until_events("recheck", 1).await[0]["verdict"], "denied");
}

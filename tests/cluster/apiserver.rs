//! The proxy's promises, with a real apiserver as the judge.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn writes_are_admitted_in_time_through_each_of_seven_faults() {
    let site = Site::new("faults", "rules: [{name: open, timeout: 1s, fallback: allow}]").await;
    site.register("Validating", json!({"timeoutSeconds": 5})).await;
    let act = |fault: &str, seen: &Seen| {
        let allow = http(200, "", seen.body_with(json!({"allowed": true})));
        match fault {
            "drip" => Act::Drip(allow),
            "reset" => Act::Close(allow[..70].into()),
            "error" => Act::Send(http(500, "", "oops")),
            "html" => Act::Send(http(200, "Content-Type: text/html\r\n", "<html>Sign in</html>")),
            "uid" => seen.answer(json!({"allowed": true, "uid": "wrong"})),
            _ => HANG,
        }
    };
    let bad = "badResponse";
    for (fault, cause) in [
        ("hang", "timeout"),
        ("drip", "timeout"),
        ("reset", "unavailable"),
        ("error", bad),
        ("html", bad),
        ("uid", bad),
        ("refused", "unavailable"),
    ] {
        site.webhook.script(Seen::allow);
        site.proxy.until_verdicts().await;
        site.webhook.script(move |seen| act(fault, seen));
        if fault == "refused" {
            site.webhook.refuse().await;
        }
        let replies =
            join_all((0..8).map(async |n| create(site.name, &format!("{fault}-{n}")).await)).await;
        for reply in &replies {
            assert!(reply.status == 201 && warnings(reply).contains(&format!(r#"failopen: rule "open" admitted this request without the webhook's check ({cause})"#)), "{reply:?}");
        }
        println!(
            "figure: {fault}: 8 of 8 admitted, the slowest in {:.0?}",
            replies.iter().map(|reply| reply.took).max().unwrap()
        );
        let audit = audit_annotations(site.name, &format!("{fault}-0")).await;
        assert_eq!(
            ["action", "rule", "cause"].map(|key| &audit[format!("w.example.com/failopen-{key}")]),
            ["allow", "open", cause]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verdicts_stand_and_failures_follow_their_rule_or_the_failure_policy() {
    let rules = "rules: [{name: closed, match: {names: '*-closed'}, timeout: 1s, fallback: deny}, {name: open, except: {names: '*-unmatched'}, timeout: 1s, fallback: allow}]";
    let site = Site::new("verdicts", rules).await;
    let healthy = |seen: &Seen| match seen.name() {
        "patched" => seen.patch(json!([{"op": "add", "path": "/data/added", "value": "yes"}])),
        "broken-unmatched" => Act::Close(Vec::new()),
        _ => seen.by_name(),
    };
    for (policy, version, unmatched) in [("Fail", "v1", 500), ("Ignore", "v1beta1", 201)] {
        site.register(
            "Mutating",
            json!({"failurePolicy": policy, "admissionReviewVersions": [version]}),
        )
        .await;
        site.webhook.script(healthy);
        site.proxy.until_verdicts().await;
        let denial = create(site.name, "deny-me").await;
        assert!(denial.status == 403 && message(&denial).ends_with("deny-me is refused"));
        assert_eq!(create(site.name, "patched").await.json["data"]["added"], "yes");
        must("DELETE", &(config_maps(site.name) + "/patched"), Value::Null).await;
        site.webhook.script(move |seen| if seen.is_probe() { HANG } else { healthy(seen) });
        let closed = create(site.name, "hang-closed").await;
        assert!(
            closed.status == 503
                && message(&closed).contains("this is an outage, not a policy verdict"),
            "{closed:?}"
        );
        assert!(
            warnings(&create(site.name, &format!("hang-{version}")).await).contains("failopen:")
        );
        let deferred = create(site.name, "broken-unmatched").await;
        assert_eq!(deferred.status, unmatched);
        assert!(
            unmatched == 201
                || message(&deferred)
                    .contains("failopen: no verdict from the webhook (unavailable)"),
            "{deferred:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_conversion_passes_through_and_is_never_answered_for() {
    let site = Site::new("conversion", "rules: [{name: open, timeout: 1s, fallback: allow}]").await;
    site.webhook.script(|seen| {
        let convert = |object: &Value| {
            merged(
                object.clone(),
                &json!({"apiVersion": seen.request()["desiredAPIVersion"], "converted": true}),
            )
        };
        let objects: Value =
            seen.request()["objects"].as_array().unwrap().iter().map(convert).collect();
        // Slower than the rule's timeout, which is not for conversions.
        seen.answer(json!({"result": {"status": "Success"}, "convertedObjects": objects}))
            .after(1200)
    });
    let client = site.entry(json!({}))["clientConfig"].take();
    define(
        "widgets",
        "Widget",
        json!({"strategy": "Webhook", "webhook": {"clientConfig": client, "conversionReviewVersions": ["v1"]}}),
    );
    let path = |version| format!("/apis/example.com/{version}/namespaces/conversion/widgets");
    let widget =
        json!({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}});
    eventually("the resource", async || {
        call("POST", &path("v1"), widget.clone()).await.status == 201
    })
    .await;
    assert_eq!(get(&(path("v2") + "/w")).await["converted"], true);
    site.webhook.refuse().await;
    let failed = call("GET", &(path("v2") + "/w"), Value::Null).await;
    assert!(failed.status == 500 && message(&failed).contains("conversion webhook"), "{failed:?}");
    assert_eq!(site.proxy.metric("reviews_total", &[r#"outcome="fallback""#]).await, 0.0);
    // A resource that cannot be converted would stall the cluster's controllers.
    define("widgets", "Widget", json!({"strategy": "None", "webhook": null}));
}

/// How many writes four writers get through in eight seconds.
async fn writes(namespace: &'static str) -> usize {
    let (start, load) = (
        Instant::now(),
        Load::of(4, ms(0), &API.0, move |mut caller| async move {
            let reply = caller
                .send(request(
                    "POST",
                    &config_maps(namespace),
                    &json!({"metadata": {"generateName": "w-"}}),
                ))
                .await;
            (caller, reply.unwrap().status.to_string())
        }),
    );
    sleep(ms(8200)).await;
    load.finish()
        .await
        .0
        .iter()
        .filter(|(at, status)| *at < start + ms(8200) && status == "201")
        .count()
}

#[tokio::test(flavor = "multi_thread")]
async fn with_the_breaker_open_only_trials_wait() {
    let site = Site::new(
        "breaker",
        "rules: [{name: r, timeout: 1s, breaker: {after: 4, retryEvery: 1s}, fallback: allow}]",
    )
    .await;
    site.webhook.script(|_| HANG);
    register(
        "Validating",
        site.name,
        vec![site.direct_entry(json!({"failurePolicy": "Ignore", "timeoutSeconds": 2}))],
    )
    .await;
    let ignoring = writes(site.name).await;
    site.register("Validating", json!({"timeoutSeconds": 2})).await;
    site.webhook.script(|_| HANG);
    let (proxied, waited) = (writes(site.name).await, site.webhook.seen().len());

    // The worst moment to recover is just after a half-open call has gone in.
    let _trial = tokio::spawn(create("breaker", "last-trial"));
    sleep(ms(50)).await;
    site.webhook.script(Seen::by_name);
    let recovered = Instant::now();
    let probe = async || {
        call(
            "POST",
            &(config_maps(site.name) + "?dryRun=All"),
            json!({"metadata": {"name": "deny"}}),
        )
        .await
        .status
    };
    eventually("a real verdict", async || probe().await == 403).await;
    println!(
        "figure: {proxied} writes against {ignoring} under Ignore; {waited} waited; verdicts back in {:.0?}",
        recovered.elapsed()
    );
    assert!(waited <= 16 && proxied > waited);
    assert!(!full() || (proxied >= 20 * ignoring && recovered.elapsed() < ms(2000)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_request_timeout_or_padding_buys_no_allow() {
    let site = Site::new("steering", "rules: [{name: r, timeout: 2s, fallback: allow}]").await;
    site.register("Validating", json!({})).await;
    site.webhook.script(|seen| seen.deny("no").after(900));
    for _ in 0..10 {
        assert_eq!(
            run(
                "kubectl",
                &["-n", site.name, "create", "configmap", "sneak", "--request-timeout=1s"],
                ""
            )
            .code,
            Some(1)
        );
    }
    assert_eq!(call("GET", &(config_maps(site.name) + "/sneak"), Value::Null).await.status, 404);
    assert!(
        site.proxy.metric("reviews_total", &["abandoned"]).await
            + site.proxy.metric("reviews_total", &["denied"]).await
            >= 10.0
    );

    // Each `<` becomes six bytes on the wire, and an update carries two objects.
    site.webhook.script(Seen::allow);
    register("Validating", site.name, Vec::new()).await;
    must(
        "POST",
        &config_maps(site.name),
        json!({"metadata": {"name": "padded"}, "data": {"k": "<".repeat(1_048_000)}}),
    )
    .await;
    site.register("Validating", json!({})).await;
    site.webhook.script(|_| Act::Send(http(500, "", "")));
    assert_eq!(
        call("PATCH", &(config_maps(site.name) + "/padded"), json!({"data": {"l": "v"}}))
            .await
            .status,
        500
    );
    assert!(site.webhook.seen()[0].body.len() > 12_500_000);
    assert_eq!(site.proxy.metric("fallbacks_total", &[r#"action="allow""#]).await, 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_report_names_exactly_what_the_webhook_would_have_denied() {
    let site = Site::new(
        "recheck",
        "rules: [{name: r, timeout: 1s, fallback: {action: allow, recheck: true}}]",
    )
    .await;
    site.register("Validating", json!({})).await;
    site.webhook.script(|_| HANG);
    let names: Vec<String> =
        (0..50).map(|n| format!("{}-{n:02}", if n % 8 == 0 { "deny" } else { "fine" })).collect();
    for batch in names.chunks(10) {
        assert!(
            join_all(batch.iter().map(|name| create(site.name, name)))
                .await
                .iter()
                .all(|reply| reply.status == 201)
        );
    }
    site.webhook.script(Seen::by_name);
    site.proxy.until_events("recheck", 50).await;
    assert!(
        site.webhook.seen().iter().all(|seen| seen.request()["dryRun"] == true
            && seen.request()["options"]["dryRun"][0] == "All")
    );
    let report = failopen(&["report", "--output", "json"], &site.proxy.log()).json();
    let mut denied: Vec<String> = report["denied"]
        .as_array()
        .unwrap()
        .iter()
        .map(|object| format!("{} {}", object["name"], object["message"]))
        .collect();
    denied.sort();
    let expected: Vec<String> =
        names.iter().step_by(8).map(|name| format!(r#""{name}" "{name} is refused""#)).collect();
    assert_eq!((denied, expected.len()), (expected, 7));
    assert_eq!(
        ["admitted", "laterAllowed", "neverRechecked"].map(|key| &report["totals"][key]),
        [50, 43, 0]
    );
}

//! The data of `docs/outage.svg`: one hang of OPA, under four set-ups, as the apiserver's audit log has it.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// Seconds from the start of the writes.
const HANG: [u64; 2] = [20, 80];
const END: u64 = 110;

const RULES: &str = "rules: [{name: r, timeout: 1s, breaker: {after: 5}, fallback: allow}]";

async fn install(name: &str, failure_policy: &str, flags: Option<&str>) -> Installation {
    let mut site = Installation::new(name, 2).await;
    site.use_opa().await;
    site.add_probes();
    site.edit("ValidatingWebhookConfiguration", |it| {
        it["webhooks"][0]["failurePolicy"] = failure_policy.into()
    });
    site.install(&flags.map_or(site.manifests.clone(), |flags| site.injected(flags, RULES))).await;
    site
}

/// Each waits for its answer before the next write, as a controller's workers do.
fn workers(namespace: &str) -> Load {
    let path = config_maps(namespace);
    Load::of(4, ms(200), &API.0, move |mut caller| {
        let body = json!({"metadata": {"name": format!("write-{}", fastrand::u64(..))}});
        let request = request("POST", &path, &body);
        async move {
            let status = caller.send(request).await.unwrap().status;
            (caller, status.to_string())
        }
    })
}

/// For each outcome, the second in which each write ended.
fn outcomes(namespace: &str, start: Timestamp) -> BTreeMap<&'static str, Vec<i64>> {
    let mut outcomes = BTreeMap::<_, Vec<_>>::new();
    for line in audit_log(namespace).lines().filter(|line| line.contains(r#""name":"write-"#)) {
        let event: Value = serde_json::from_str(line).unwrap();
        let outcome = match event["responseStatus"]["code"].as_u64() {
            Some(201) if line.contains("failopen-action") => "by rule",
            Some(201) if line.contains("failed-open.validating") => "silently",
            Some(201) => "checked",
            _ => "failed",
        };
        let time: Timestamp = event["stageTimestamp"].as_str().unwrap().parse().unwrap();
        outcomes.entry(outcome).or_default().push(time.duration_since(start).as_secs());
    }
    outcomes
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes three minutes, and only draws the picture"]
async fn a_hang_under_fail_ignore_a_sidecar_and_a_standby() {
    let sites = [
        install("under-fail", "Fail", None).await,
        install("under-ignore", "Ignore", None).await,
        install("with-sidecar", "Fail", Some("")).await,
        install("with-standby", "Fail", Some("--standby")).await,
    ];
    sites[3].settle("webhook-standby").await;
    let pods = join_all(sites.iter().map(|site| site.pods("webhook"))).await.concat();
    let (start, clock) = (Timestamp::now(), Instant::now());
    let loads = sites.each_ref().map(|site| [workers(&site.name), site.force_connections()]);
    sleep(ms(HANG[0] * 1000)).await;
    // Each process that the liveness probe starts is stopped too.
    while clock.elapsed().as_secs() < HANG[1] {
        signal(&pods, "STOP");
        sleep(ms(500)).await;
    }
    signal(&pods, "CONT");
    tokio::time::sleep_until(clock + ms(END * 1000)).await;
    join_all(loads.into_iter().flatten().map(Load::finish)).await;

    let writes: BTreeMap<_, _> =
        sites.iter().map(|site| (site.name.as_str(), outcomes(&site.name, start))).collect();
    let data = json!({"hang": HANG, "end": END, "writes": writes});
    std::fs::write(project("target/outage.json"), data.to_string()).unwrap();
    for (name, expected) in [
        ("under-fail", &["checked", "failed"][..]),
        ("under-ignore", &["checked", "silently"]),
        ("with-sidecar", &["by rule", "checked", "failed"]),
        ("with-standby", &["by rule", "checked"]),
    ] {
        let counts: BTreeMap<_, _> =
            writes[name].iter().map(|(outcome, all)| (*outcome, all.len())).collect();
        println!("figure: {name}: {counts:?}");
        assert_eq!(Vec::from_iter(counts.into_keys()), expected, "{name}");
    }
}

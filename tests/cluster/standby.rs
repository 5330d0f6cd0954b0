//! With a standby no write is lost, however the webhook's pods fail. The webhook has real probes.

use std::time::Duration;

use serde_json::json;

use crate::api::*;
use crate::installation::*;
use crate::support::*;

const DEPLOYMENTS: [&str; 2] = ["webhook", "webhook-standby"];

async fn install(label: &str, opa: bool, flags: &str) -> Installation {
    let mut site = Installation::new(label, 2).await;
    if opa {
        site.use_opa().await;
    }
    site.add_probes();
    site.install(&site.injected(flags, ALLOWING)).await;
    site
}

/// Each fault lasts for its time once no webhook pod is ready, and ends when verdicts are back.
async fn outages(site: &Installation) -> Vec<Harm> {
    let deployment = format!("/apis/apps/v1/namespaces/{}/deployments/webhook", site.name);
    let (brief, mut harms) = (Duration::from_secs(if full() { 20 } else { 8 }), Vec::new());
    let mut recover = async |load: Load, fault: &str| {
        site.until_ready("webhook", 2).await;
        site.until_verdicts().await;
        harms.push(load.finish().await.harm(&format!("{}, {fault}", site.name)));
    };

    // In the short form, the hang lasts until a liveness restart.
    let hang = if full() { 120 } else { 0 };
    // Each process that the liveness probe starts is stopped too.
    let (load, pods, start) = (writers(&site.name), site.pods("webhook").await, Instant::now());
    let hangs_again = |pod: &serde_json::Value| {
        !is_ready(pod) && pod["status"]["containerStatuses"][0]["restartCount"] != 0
    };
    while start.elapsed().as_secs() < hang || !site.pods("webhook").await.iter().all(hangs_again) {
        assert!(start.elapsed().as_secs() < hang + 120, "no liveness restart");
        signal(&pods, "STOP");
        sleep(ms(500)).await;
    }
    let hang = start.elapsed().as_secs();
    signal(&pods, "CONT");
    recover(load, &format!("a hang of {hang} s")).await;

    let load = writers(&site.name);
    let flag = |op| json!({"op": op, "path": "/spec/template/spec/containers/0/args/2", "value": "--no-such-flag"});
    let all_at_once = json!({"op": "add", "path": "/spec/strategy", "value": {"type": "Recreate"}});
    signal(&pods, "KILL");
    must("PATCH", &deployment, json!([flag("add"), all_at_once])).await;
    eventually("new pods that crash", async || {
        let now = site.pods("webhook").await;
        let crashes = |pod: &&serde_json::Value| {
            pods.iter().all(|old| name(old) != name(pod))
                && pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0)
        };
        now.iter().filter(crashes).count() == 2
    })
    .await;
    sleep(brief).await;
    must("PATCH", &deployment, json!([flag("remove")])).await;
    recover(load, "a crash loop").await;

    let load = writers(&site.name);
    site.kubectl("scale deployment/webhook --replicas=0");
    eventually("no pods", async || site.pods("webhook").await.is_empty()).await;
    sleep(brief).await;
    site.kubectl("scale deployment/webhook --replicas=2");
    recover(load, "zero replicas").await;
    harms
}

async fn survives(label: &str, opa: bool) {
    let site = install(label, opa, "--standby").await;
    site.settle("webhook-standby").await;
    let (load, connections) = (writers(label), site.force_connections());
    // New webhook pods have the new certificate long before the kubelet brings it to the standby.
    site.issue(&site.ca).await;
    for deployment in DEPLOYMENTS {
        site.kubectl(&format!("rollout restart deployment/{deployment}"));
        site.settle(deployment).await;
        site.evict_one(deployment).await;
    }
    load.finish()
        .await
        .report(&format!("{label}, a rollout and an eviction of each"))
        .assert_all_ok();
    let standby = site.pods("webhook-standby").await;
    assert!(
        metric(address(&standby[0], 9544), "reviews_total", &["denied"]).await
            + metric(address(&standby[1], 9544), "reviews_total", &["denied"]).await
            > 0.0
    );

    for harm in outages(&site).await {
        assert!(harm.failed.is_empty() && harm.silent == 0 && harm.fell_back > 0, "{harm:?}");
    }
    connections.finish().await.assert_all_ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_loses_no_write_for_the_demo_webhook() {
    let sidecar_only = baseline(async || {
        let site = install("sidecar-only", false, "").await;
        let connections = site.force_connections();
        outages(&site).await;
        connections.finish().await;
    });
    survives("standby-demo", false).await;
    sidecar_only.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn a_standby_loses_no_write_for_opa() {
    survives("standby-opa", true).await;
}

/// The webhook's pods and the standby's have different ports, so each change moves them between slices.
#[tokio::test(flavor = "multi_thread")]
async fn a_change_to_the_services_ports_is_no_outage() {
    let mut site = Installation::new("moved", 1).await;
    let ports = json!([{"name": "https", "port": 443, "targetPort": 9443}, {"name": "control", "port": 9080}]);
    site.edit("Service", |service| service["spec"]["ports"] = ports);
    site.install(&site.injected("--standby=1", ALLOWING)).await;
    site.settle("webhook-standby").await;
    let changes =
        || site.kubectl("logs deployment/webhook-standby").matches("webhook_state").count();
    let before = changes();
    for round in 0..12 {
        let rename =
            json!([{"op": "add", "path": "/spec/ports/0/name", "value": format!("https-{round}")}]);
        must("PATCH", &site.core("services/webhook"), rename).await;
        eventually("the slices to follow", async || {
            let names = site.kubectl("get endpointslices -o jsonpath={..ports[*].name}");
            names.matches(&format!("https-{round}")).count() == 2
        })
        .await;
    }
    assert_eq!(changes(), before, "the standby has seen the webhook come or go");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_gates_its_own_pods_starts_from_zero_and_conversions_pass() {
    let site = install("cold", false, "--standby=1").await;
    site.settle("webhook-standby").await;
    let server = Server {
        address: address(&site.pods("webhook-standby").await[0], 9443),
        name: "webhook.cold.svc".into(),
        tls: trusting(&site.ca.pem()).into(),
    };
    let convert = async || server.caller().ask(&review("conversion-review")).await.unwrap();
    assert_eq!(convert().await.json["response"]["result"]["status"], "Success");
    assert!(failopen(&["doctor", "cold"], "").ok().ends_with(")\n1 webhook, 0 findings\n"));

    let connections = site.force_connections();
    site.kubectl("scale deployment/webhook --replicas=0");
    site.set_webhook("matchConditions", json!([])).await;
    site.set_webhook("rules/0/resources/-", "pods".into()).await;
    let pod =
        json!({"metadata": {"name": "p"}, "spec": site.pods("webhook-standby").await[0]["spec"]});
    eventually("pods to be gated", async || {
        site.pods("webhook").await.is_empty()
            && warnings(&call("POST", &site.core("pods?dryRun=All"), pod.clone()).await)
                .contains("failopen")
    })
    .await;
    assert_eq!(convert().await.status, 502, "no rule answers a conversion");
    assert!(failopen(&["doctor", "cold"], "").out.contains("no ready endpoints but standbys"));

    // This one has never reached the webhook, and must take over all the same.
    site.kubectl("rollout restart deployment/webhook-standby");
    site.settle("webhook-standby").await;
    site.kubectl("scale deployment/webhook --replicas=2");
    site.settle("webhook").await;
    site.until_verdicts().await;
    connections.finish().await;
}

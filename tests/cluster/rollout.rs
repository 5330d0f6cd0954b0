//! Replacing pods on a real kubelet fails no call, with a webhook that exits at once on SIGTERM.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// `flags` are `inject`'s; `None` is the webhook alone.
async fn churn(label: &str, flags: Option<&str>) -> Outcomes {
    let site = Installation::new(label, 2).await;
    site.install(&flags.map_or(site.manifests.clone(), |flags| site.injected(flags, ALLOWING)))
        .await;
    let (load, rollouts) = (writers(label), if full() { 10 } else { 2 });
    for _ in 0..rollouts {
        site.kubectl("rollout restart deployment/webhook");
        site.settle("webhook").await;
    }
    site.evict_one("webhook").await;
    let outcomes = load.finish().await;
    outcomes.report(&format!("{label}: {rollouts} rollouts and an eviction"));
    outcomes
}

#[tokio::test(flavor = "multi_thread")]
async fn rollouts_and_an_eviction_lose_nothing_with_a_native_sidecar() {
    churn("native", Some("")).await.assert_all_ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn rollouts_and_an_eviction_lose_nothing_with_an_ordinary_container() {
    let baseline = baseline(async || _ = churn("no-proxy", None).await);
    churn("ordinary", Some("--no-native-sidecar")).await.assert_all_ok();
    baseline.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn injecting_keeps_old_pods_serving_and_removing_loses_nothing() {
    let site = Installation::new("migrate", 2).await;
    site.install(&site.manifests).await;
    let injected = site.injected("", ALLOWING);
    let removed = failopen(&["inject", "--remove", "-"], &injected).ok();
    let mut lost = [const { Vec::new() }; 3];
    for _ in 0..if full() { 4 } else { 1 } {
        for (step, manifests) in [None, Some(&injected), Some(&removed)].into_iter().enumerate() {
            let load = writers(&site.name);
            match manifests {
                Some(manifests) => apply(manifests),
                None => drop(site.kubectl("rollout restart deployment/webhook")),
            }
            site.settle("webhook").await;
            let outcomes = load.finish().await;
            // Outgoing pods without a proxy lose calls as they exit. But the Service is never empty.
            assert!(outcomes.bad().len() * 3 < outcomes.0.len());
            lost[step].extend(outcomes.bad().into_iter().map(|(_, why)| why.to_string()));
        }
    }
    let counts = lost.each_ref().map(Vec::len);
    println!("figure: calls lost in plain rollouts, injections and removals: {counts:?}");
    assert!(lost[2].is_empty(), "{:?}", lost[2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn edits_and_certificates_take_effect_live_and_pods_leave_promptly() {
    let site = Installation::new("live", 2).await;
    site.install(&site.injected("", ALLOWING)).await;
    let (pods, load, connections) =
        (site.pods("webhook").await, writers(&site.name), site.force_connections());
    run(
        "env",
        &[
            "KUBE_EDITOR=sed -i s/3s/2500ms/",
            "kubectl",
            "-n",
            &site.name,
            "edit",
            "configmap/webhook-failopen",
        ],
        "",
    )
    .ok();
    let leaf = site.issue(&site.ca).await;
    for pod in &pods {
        let server = Server {
            address: address(pod, 10250),
            name: "webhook.live.svc".into(),
            tls: trusting(&site.ca.pem()).into(),
        };
        eventually("both updates", async || {
            site.hurry_volumes();
            server.certificate().await.as_ref() == Some(&leaf.chain()[0])
                && metric(address(pod, 9544), "reloads_total", &["config", "success"]).await == 1.0
        })
        .await;
        assert_eq!(
            plain(address(pod, 9544), "POST /drain").await.unwrap().0,
            403,
            "only loopback may start a drain"
        );
    }
    sleep(ms(2000)).await;
    connections.finish().await;
    load.finish().await.report("an edit and a new certificate").assert_all_ok();
    let containers = |pods: &[Value]| {
        pods.iter()
            .map(|pod| json!([name(pod), pod["status"]["initContainerStatuses"][0]["containerID"]]))
            .collect::<Vec<_>>()
    };
    assert_eq!(containers(&site.pods("webhook").await), containers(&pods), "no restart");

    let delete = async |pod: &Value| {
        let (start, path) = (Instant::now(), site.core(&format!("pods/{}", name(pod))));
        must("DELETE", &path, Value::Null).await;
        eventually("the pod to go", async || call("GET", &path, Value::Null).await.status == 404)
            .await;
        start.elapsed()
    };
    let idle = delete(&pods[0]).await;
    site.settle("webhook").await;
    // A call that meets no rule, from a caller that never leaves, holds the drain to its timeout.
    set_fault(&pods[1], "hang").await;
    let server = Server {
        address: address(&pods[1], 10250),
        name: "webhook.live.svc".into(),
        tls: trusting(&site.ca.pem()).into(),
    };
    let (held, load) = (
        tokio::spawn(async move { server.caller().ask(&review("conversion-review")).await }),
        writers(&site.name),
    );
    eventually("the held call", async || {
        metric(address(&pods[1], 9544), "upstream_in_flight", &[]).await > 0.0
    })
    .await;
    let hung = delete(&pods[1]).await;
    assert_eq!(
        held.await.unwrap().unwrap().status,
        504,
        "it was answered, so the pod was not killed"
    );
    assert!(load.finish().await.bad().iter().all(|(_, outcome)| outcome.starts_with("201")));
    println!(
        "figure: a pod is gone {idle:.1?} after its deletion; with a hung webhook, {hung:.1?}"
    );
    assert!(!full() || (idle < ms(10_000) && hung < ms(30_000)));
}

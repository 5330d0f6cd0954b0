//! Quotas, the chart's checks, and a webhook that does not listen on loopback.

use serde_json::json;

use crate::installation::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_pods_start_under_a_cpu_quota_and_reach_a_webhook_on_the_pods_address() {
    let mut site = Installation::new("quota", 1).await;
    site.manifests = site.manifests.replace("--listen=:9443", "--listen=$(IP):9443");
    site.edit_container(json!({
        "resources": {"limits": {"cpu": "500m"}},
        "env": [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    }));
    site.kubectl("create quota cpu --hard=limits.cpu=20");
    site.install(&site.injected("--standby=1", ALLOWING)).await;
    site.settle("webhook-standby").await;
    let sidecar = address(&site.pods("webhook").await[0], 9544);
    assert_eq!(metric(sidecar, "webhook_state", &["\"up\""]).await, 1.0);

    // The cluster limits critical pods as GKE does.
    site.store("proxy-cert", &site.ca, &site.ca.issue("proxy.quota.svc")).await;
    let helm = |program: &str, config: &str, more: &str| {
        let values = json!({
            "image": "failopen:local", "tlsSecret": "proxy-cert", "replicas": 1, "resources": {"limits": {"cpu": 1}},
            "webhook": {"url": "https://webhook.quota.svc", "caSecret": "webhook-server-cert"}, "config": documents(config)[0],
        });
        let words = format!("upgrade --install proxy deploy/chart -n quota -f - {more}");
        run(program, &words.split_whitespace().collect::<Vec<_>>(), &values.to_string())
    };
    let good =
        format!("x-note: a\ntls: {{trustedBy: validatingwebhookconfiguration/quota}}\n{ALLOWING}");
    helm("helm3", &good, "--set priorityQuota=false").ok();
    eventually("a refusal", async || {
        site.kubectl("get events").contains("insufficient quota to match these scopes")
    })
    .await;
    helm("helm3", &good, "").ok();
    site.kubectl("rollout restart deployment/proxy");
    site.settle("proxy").await;

    for (program, bad) in [
        ("helm3", ALLOWING.replace("timeout:", "timeot:")),
        ("helm4", ALLOWING.replace("timeout: 3s, ", "")),
    ] {
        assert_eq!(helm(program, &bad, "").code, Some(1));
        assert!(site.kubectl("logs job/proxy-check").contains("rules[0]"));
        assert!(site.kubectl("get configmap proxy -o yaml").contains("timeout: 3s"));
    }
}

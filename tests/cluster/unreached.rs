//! A proxy that cannot reach a healthy webhook admits nothing, and `doctor` says why.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// Rules for the packets between pods, and between pods and the node.
struct Firewall(String);

impl Firewall {
    fn new(site: &Installation, rules: &str) -> Self {
        let table = format!("table inet {}", site.name);
        let chain =
            |hook| format!("chain {hook} {{\n type filter hook {hook} priority -10\n {rules} }}\n");
        run(
            "nft",
            &["-f", "-"],
            &format!("{table} {{\n{}{}}}\n", chain("forward"), chain("input")),
        )
        .ok();
        Self(table)
    }

    /// Stops what other pods send to the webhook's own port, as a NetworkPolicy would.
    async fn before(site: &Installation, how: &str) -> Self {
        let rule = |pod| format!("ip daddr {} tcp dport 9443 {how}\n", address(pod, 0).ip());
        Self::new(site, &site.pods("webhook").await.iter().map(rule).collect::<String>())
    }
}

impl Drop for Firewall {
    fn drop(&mut self) {
        run("nft", &["delete", &self.0], "");
    }
}

/// Each of the Deployment's pods is unready for this cause, and refuses a call that gets to it anyway.
async fn assert_cut_off(
    site: &Installation,
    deployment: &str,
    (service, port): (&str, u16),
    cause: &str,
) {
    eventually(cause, async || {
        let (pods, ran) =
            (site.pods(deployment).await, failopen(&["doctor", "-o", "json", &site.name], ""));
        let findings = ran.json()["webhooks"][0]["findings"].take();
        let is_named = |pod: &Value| {
            findings.as_array().unwrap().iter().any(|it| {
                let problem = it["problem"].as_str().unwrap();
                it["check"] == "unreached" && problem.contains(name(pod)) && problem.contains(cause)
            })
        };
        !pods.is_empty() && pods.iter().all(|pod| !is_ready(pod) && is_named(pod))
    })
    .await;
    for pod in site.pods(deployment).await {
        let name = format!("{service}.{}.svc", site.name);
        let server =
            Server { address: address(&pod, port), name, tls: trusting(&site.ca.pem()).into() };
        assert!(server.caller().ask(&review_in("a", "deny")).await.unwrap().status >= 500);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_that_is_cut_off_leaves_the_service() {
    let mut site = Installation::new("cut", 1).await;
    site.add_probes();
    // It must still have a certificate when it loses its rights.
    let rules = "rules: [{name: r, timeout: 4s, fallback: allow}]";
    site.install(&site.injected("--standby=1 --mount-secret", rules)).await;
    site.settle("webhook-standby").await;
    let assert_cut_off =
        async |cause| assert_cut_off(&site, "webhook-standby", ("webhook", 9443), cause).await;
    let (load, connections) = (writers(&site.name), site.force_connections());
    let firewall = Firewall::before(&site, "drop").await;
    assert_cut_off("timed out").await;
    let harm = load.finish().await.harm("a standby cut off while it serves");
    assert_eq!((harm.fell_back, harm.silent), (0, 0));

    site.until_verdicts().await;
    let load = writers(&site.name);
    site.kubectl("delete pod -l failopen/standby");
    assert_cut_off("timed out").await;
    drop(firewall);
    site.until_ready("webhook-standby", 1).await;
    site.kubectl("delete rolebinding webhook-standby");
    site.kubectl("delete pod -l failopen/standby");
    assert_cut_off("forbidden").await;
    load.finish().await.report("new standbys that are cut off").assert_all_ok();
    connections.finish().await;

    // As Kyverno does when it is scaled to zero.
    let sidecar = address(&site.pods("webhook").await[0], 9544);
    assert_eq!(metric(sidecar, "webhook_registered", &[]).await, 1.0);
    site.kubectl(&format!("delete validatingwebhookconfiguration {}", site.name));
    eventually("the loss to show", async || {
        metric(sidecar, "webhook_registered", &[]).await == 0.0
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn what_looks_like_an_outage_stops_counting_as_one_when_kubernetes_does_not_confirm_it() {
    let mut site = Installation::new("unconfirmed", 1).await;
    site.add_probes();
    site.install(&site.injected("--standby=1", ALLOWING)).await;
    site.settle("webhook-standby").await;
    let assert_cut_off =
        async |cause| assert_cut_off(&site, "webhook-standby", ("webhook", 9443), cause).await;
    let firewall = Firewall::before(&site, "reject with tcp reset").await;
    assert_cut_off("refused").await;
    drop(firewall);

    site.kubectl("scale deployment/webhook --replicas=0");
    let standby = address(&site.pods("webhook-standby").await[0], 9544);
    eventually("an outage", async || metric(standby, "webhook_state", &["absent"]).await == 1.0)
        .await;
    let _firewall =
        Firewall::new(&site, &format!("ip saddr {} tcp dport 6443 drop\n", standby.ip()));
    site.kubectl("scale deployment/webhook --replicas=1");
    assert_cut_off("cannot be listed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_chart_pod_needs_no_dns_and_is_not_ready_while_it_is_cut_off() {
    let mut site = Installation::new("chart", 1).await;
    site.add_probes();
    site.install(&site.manifests).await;
    site.store("proxy-cert", &site.ca, &site.ca.issue("proxy.chart.svc")).await;
    let install = |host: &str| {
        let values = json!({
            "image": "failopen:local", "tlsSecret": "proxy-cert", "replicas": 1,
            "webhook": {"url": format!("https://{host}.chart.svc"), "caSecret": "webhook-server-cert"},
            "config": documents(ALLOWING)[0],
        });
        run(
            "helm4",
            &["upgrade", "--install", "proxy", "deploy/chart", "-n", "chart", "-f", "-"],
            &values.to_string(),
        )
        .ok();
    };
    let assert_cut_off =
        async |cause| assert_cut_off(&site, "proxy", ("proxy", 10250), cause).await;
    site.set_webhook("clientConfig/service/name", "proxy".into()).await;
    install("misspelt");
    // This also takes the kubelet's writes, which the chart's policy must let through.
    assert_cut_off("may not exist").await;

    // This cluster has no DNS at all.
    let firewall = Firewall::before(&site, "drop").await;
    install("webhook");
    site.kubectl("delete pod -l app.kubernetes.io/name=failopen");
    assert_cut_off("timed out").await;
    drop(firewall);
    let connections = site.force_connections();
    site.until_verdicts().await;

    site.kubectl("scale deployment/webhook --replicas=0");
    site.kubectl("rollout restart deployment/proxy");
    site.settle("proxy").await;
    assert!(warnings(&create("chart", "deny-2").await).contains(r#"rule "r""#));
    connections.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_whose_certificate_no_bundle_trusts_is_not_ready() {
    let site = Installation::new("untrusted", 1).await;
    site.install(&site.injected("--standby=1", ALLOWING)).await;
    site.settle("webhook-standby").await;
    site.set_webhook("clientConfig/caBundle", base64(Ca::new().pem()).into()).await;
    site.until_ready("webhook-standby", 0).await;
    let admin = address(&site.pods("webhook-standby").await[0], 9544);
    assert!(plain(admin, "GET /readyz").await.unwrap().1.contains("no caBundle"));
    site.set_webhook("clientConfig/caBundle", base64(site.ca.pem()).into()).await;
    site.until_ready("webhook-standby", 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_listens_only_as_the_leader_rolls_and_no_other_pod_admits_in_its_place() {
    let mut site = Installation::new("leader", 2).await;
    site.add_flag("--fault=refuse");
    let probe =
        json!({"tcpSocket": null, "httpGet": {"port": 9080, "path": "/"}, "periodSeconds": 1});
    site.edit_container(json!({"readinessProbe": probe}));
    // Stands in for the election. A leader that is told to go hands over to a pod that is staying.
    let pods = site.core("pods?labelSelector=app=webhook,!failopen/standby");
    let election = tokio::spawn(async move {
        let mut leader = String::new();
        for _ in 0..3000 {
            let pods = get(&pods).await["items"].take();
            let stays = |pod: &&Value| {
                pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["podIP"].is_string()
            };
            let staying = Vec::from_iter(pods.as_array().unwrap().iter().filter(stays));
            let next = staying.iter().find(|pod| is_ready(pod)).or(staying.first());
            if let Some(next) = next.filter(|_| staying.iter().all(|pod| name(pod) != leader))
                && plain(address(next, 9080), "POST /?fault=none").await.is_ok()
            {
                leader = name(next).into();
            }
            sleep(ms(200)).await;
        }
    });
    apply(&site.injected("--standby=1", ALLOWING));
    site.until_ready("webhook", 2).await;
    site.until_ready("webhook-standby", 1).await;
    site.until_verdicts().await;

    let (old, load, connections) =
        (site.pods("webhook").await, writers(&site.name), site.force_connections());
    site.kubectl("rollout restart deployment/webhook");
    eventually("the rollout", async || {
        let pods = site.pods("webhook").await;
        pods.len() == 2
            && pods.iter().all(|pod| is_ready(pod) && old.iter().all(|it| name(it) != name(pod)))
    })
    .await;
    load.finish().await.report("a rollout of a webhook with one leader").assert_all_ok();
    connections.finish().await;
    election.abort();
}

//! A regenerated CA, a crashed webhook and a lost replica, with new connections forced throughout.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// The outcomes of three changes of CA: Secret first, with both CAs for a while, and together.
async fn regenerate(label: &str, proxied: bool) -> Vec<(Outcomes, Instant)> {
    let site = Installation::new(label, 2).await;
    let config = format!("tls: {{trustedBy: validatingwebhookconfiguration/{label}}}");
    site.install(&if proxied {
        site.injected("--watch-secret --rbac", &config)
    } else {
        site.manifests.clone()
    })
    .await;
    let (connections, mut bundle, mut runs) = (site.force_connections(), site.ca.pem(), Vec::new());
    let lead = ms(if full() { 30_000 } else { 4000 });
    for order in ["Secret first", "both CAs for a while", "together"] {
        let (load, ca) = (writers(label), Ca::new());
        site.issue(&ca).await;
        if order != "together" {
            sleep(lead).await;
        }
        if order == "both CAs for a while" {
            site.set_webhook("clientConfig/caBundle", base64(bundle + &ca.pem()).into()).await;
            sleep(ms(if full() { 15_000 } else { 8000 })).await;
        }
        bundle = ca.pem();
        let switched = Instant::now();
        site.set_webhook("clientConfig/caBundle", base64(&bundle).into()).await;
        sleep(ms(2000)).await;
        site.until_verdicts().await;
        let outcomes = load.finish().await;
        outcomes.report(&format!("{label}, {order}"));
        runs.push((outcomes, switched));
    }
    connections.finish().await.assert_all_ok();
    runs
}

#[tokio::test(flavor = "multi_thread")]
async fn a_regenerated_ca_fails_calls_only_at_the_bundles_switch() {
    let baseline = baseline(async || _ = regenerate("new-ca-no-proxy", false).await);
    let runs = regenerate("new-ca", true).await;
    baseline.await.unwrap();
    runs[1].0.assert_all_ok();
    for (outcomes, switched) in &runs {
        assert!(outcomes.bad().iter().all(|(at, _)| at > switched), "{:?}", outcomes.bad());
        assert!(!full() || outcomes.bad().iter().all(|(at, _)| *at < *switched + ms(1000)));
    }
}

async fn sum(pods: &[Value], name: &str) -> f64 {
    futures_util::future::join_all(pods.iter().map(|pod| metric(address(pod, 9544), name, &[])))
        .await
        .iter()
        .sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sidecar_asks_another_replica_for_its_hung_webhook() {
    let site = Installation::new("hedge", 3).await;
    let config = format!(
        "upstream: {{caFile: /etc/failopen/tls/ca.crt, replicas: {{service: webhook, hedgeAfter: 200ms}}}}\n{ALLOWING}"
    );
    site.install(&site.injected("--rbac", &config)).await;
    let pods = site.pods("webhook").await;
    eventually("each proxy to know two others", async || sum(&pods, "replicas").await == 9.0).await;
    let (load, connections) = (writers(&site.name), site.force_connections());
    set_fault(&pods[0], "hang").await;
    eventually("hedges", async || sum(&pods[..1], "extra_attempts_total").await >= 12.0).await;
    load.finish().await.report("one of three webhooks hung").assert_all_ok();

    // What a sidecar does not cover: unready webhooks take their proxies out of the Service.
    for pod in &pods {
        set_fault(pod, "refuse").await;
    }
    let write = async || create(&site.name, &format!("fine-{}", fastrand::u32(..))).await;
    eventually("calls to fail", async || {
        message(&write().await).contains("failed calling webhook")
    })
    .await;
    connections.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn its_own_deployment_outlives_a_lost_crashing_or_absent_webhook() {
    let site = Installation::new("own", 3).await;
    site.install(&site.manifests).await;
    site.store("proxy-cert", &site.ca, &site.ca.issue("proxy.own.svc")).await;
    // There is no DNS here, so the Service goes by its address.
    let url = format!(
        "https://{}",
        get(&site.core("services/webhook")).await["spec"]["clusterIP"].as_str().unwrap()
    );
    let values = json!({
        "image": "failopen:local", "tlsSecret": "proxy-cert", "replicas": 2, "webhook": {"url": url, "caSecret": "webhook-server-cert"},
        "config": {
            "upstream": {"serverName": "webhook.own.svc", "replicas": {"service": "webhook", "hedgeAfter": "200ms"}},
            "rules": [
                {"name": "closed", "match": {"names": ["closed-*"]}, "fallback": "deny"},
                {"name": "open", "match": {"namespaceSelector": {"matchLabels": {"checked": "own"}}}, "timeout": "3s", "fallback": "allow"},
            ],
        },
    });
    run(
        "helm4",
        &["install", "proxy", "deploy/chart", "-n", "own", "-f", "-"],
        &values.to_string(),
    )
    .ok();
    assert_ne!(
        run(
            "helm4",
            &["template", "deploy/chart", "-f", "-", "--set", "replica=1"],
            &values.to_string()
        )
        .code,
        Some(0),
        "the schema"
    );
    site.settle("proxy").await;
    site.set_webhook("clientConfig/service/name", "proxy".into()).await;
    let (proxies, connections) = (site.pods("proxy").await, site.force_connections());
    eventually("the proxies to be called", async || {
        create("own", "deny-1").await.status == 403 && sum(&proxies, "reviews_total").await > 20.0
    })
    .await;
    site.until_verdicts().await;

    let load = writers(&site.name);
    for deployment in ["proxy", "webhook"] {
        site.kubectl(&format!("rollout restart deployment/{deployment}"));
        site.settle(deployment).await;
    }
    load.finish()
        .await
        .report("rollouts of the proxy and of the webhook behind it")
        .assert_all_ok();
    let proxies = site.pods("proxy").await;

    // Only forwarded packets are dropped, so the kubelet's probes keep the pod in its Service.
    let (load, lost) = (writers(&site.name), address(&site.pods("webhook").await[0], 0).ip());
    let table = format!(
        "table inet lost {{\n chain forward {{\n type filter hook forward priority -10\n ip daddr {lost} drop\n ip saddr {lost} drop\n }}\n}}\n"
    );
    run("nft", &["-f", "-"], &table).ok();
    let slow = async |pod| metric(address(pod, 9544), "extra_attempts_total", &["slow"]).await;
    let mut hedges = 0.0;
    eventually("calls to meet the black hole", async || {
        // This closes the proxies' pooled connections, so that they must make new ones.
        for pod in site.pods("webhook").await {
            set_fault(&pod, "refuse").await;
            set_fault(&pod, "none").await;
            sleep(ms(2000)).await;
        }
        hedges = slow(&proxies[0]).await + slow(&proxies[1]).await;
        hedges >= 4.0
    })
    .await;
    load.finish()
        .await
        .report(&format!("one of three webhook pods black-holed, {hedges} hedges"))
        .assert_all_ok();
    run("nft", &["delete table inet lost"], "").ok();

    let follows_the_rules = async || {
        let fell_back = async || {
            warnings(&create("own", &format!("deny-{}", fastrand::u32(..))).await)
                .contains(r#"rule "open""#)
        };
        eventually("the webhook to be gone", fell_back).await;
        let load = writers(&site.name);
        sleep(ms(4000)).await;
        assert!(load.finish().await.0.iter().all(|(_, outcome)| outcome.starts_with("201")));
        assert!(message(&create("own", "closed-1").await).contains("this is an outage"));
    };
    let args = |op: &str| json!([{"op": op, "path": "/spec/template/spec/containers/0/args/2", "value": "--no-such-flag"}]);
    let deployment = "/apis/apps/v1/namespaces/own/deployments/webhook";
    site.kubectl("scale deployment/webhook --replicas=0");
    eventually("no pods", async || site.pods("webhook").await.is_empty()).await;
    follows_the_rules().await;
    must("PATCH", deployment, args("add")).await;
    site.kubectl("scale deployment/webhook --replicas=1");
    eventually("a crash loop", async || {
        site.pods("webhook")
            .await
            .iter()
            .any(|pod| pod["status"]["containerStatuses"][0]["restartCount"].as_u64() > Some(0))
    })
    .await;
    follows_the_rules().await;

    // From cold, and now gating its own pods.
    site.kubectl("scale deployment/webhook --replicas=0");
    must("PATCH", deployment, args("remove")).await;
    site.set_webhook("matchConditions", json!([])).await;
    site.set_webhook("rules/0/resources/-", "pods".into()).await;
    let pod = json!({"metadata": {"name": "p"}, "spec": get(deployment).await["spec"]["template"]["spec"]});
    eventually("pods to be gated", async || {
        warnings(&call("POST", &site.core("pods?dryRun=All"), pod.clone()).await)
            .contains("failopen")
    })
    .await;
    site.kubectl("scale deployment/webhook --replicas=2");
    site.settle("webhook").await;
    site.until_verdicts().await;
    connections.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_api_it_serves_on_and_an_unknown_namespace_defers() {
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    namespace("api-loss", json!({"open": "yes"})).await;
    // The proxy reaches the apiserver through a relay that the test can cut.
    let relay = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let kubeconfig = std::fs::read_to_string(std::env::var("KUBECONFIG").unwrap()).unwrap();
    plan.write(
        "kubeconfig",
        &kubeconfig.replace("127.0.0.1:6443", &relay.local_addr().unwrap().to_string()),
    );
    plan.before = format!("export KUBECONFIG='{}'", plan.path("kubeconfig").display());
    let relay = tokio::spawn(async move {
        let mut relayed = tokio::task::JoinSet::new();
        while let Ok((mut near, _)) = relay.accept().await {
            relayed.spawn(async move {
                tokio::io::copy_bidirectional(
                    &mut near,
                    &mut tokio::net::TcpStream::connect(API.0.address).await?,
                )
                .await
            });
        }
    });
    let proxy = plan.start(&webhook, "rules: [{name: r, match: {namespaceSelector: {matchLabels: {open: 'yes'}}}, timeout: 5s, fallback: allow}]").await;
    webhook.refuse().await;
    eventually("the watch", async || {
        metric_if_any(proxy.admin, "api_watch_up", &[]).await == Some(1.0)
    })
    .await;
    relay.abort();
    proxy.until_events("watch_failed", 1).await;
    assert_eq!(
        proxy.ask(&review_in("api-loss", "a")).await.summary(),
        "allowed by r allow unavailable"
    );
    assert_eq!(proxy.ask(&review_in("never-seen", "a")).await.summary(), "HTTP 502");
    assert_eq!(
        (proxy.admin("GET /readyz").await.0, proxy.metric("api_watch_up", &[]).await),
        (200, 0.0)
    );
}

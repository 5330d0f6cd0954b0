//! Lost nodes, on a cluster of four. Nothing else may run beside these.

use std::time::Duration;

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

const RULES: &str = "rules: [{name: r, timeout: 1s, fallback: allow}]";
const DEPLOYMENTS: [&str; 2] = ["webhook", "webhook-standby"];
/// For the webhook's two pods, and then the two standbys.
const APART: [&str; 4] = ["node-2", "node-3", "node-4", "minicluster"];
/// What `doctor` advises for a webhook that sees the leaders' leases.
const NO_LEASES: &str = "request.resource.group != 'coordination.k8s.io'";
const NODES: &str = "minicluster node-2 node-3 node-4";

/// Drops all packets to and from these nodes, until it is dropped.
struct Cut(&'static [&'static str]);

impl Cut {
    fn new(nodes: &'static [&'static str]) -> Self {
        nodes.iter().for_each(|node| {
            drop(run(project("tests/cluster/minicluster"), &["cut", node], "").ok())
        });
        Self(nodes)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        self.0.iter().for_each(|node| {
            drop(run(project("tests/cluster/minicluster"), &["restore", node], ""))
        });
    }
}

/// Binds a Deployment's new pods to these nodes. All nodes must be cordoned.
async fn place(site: &Installation, deployment: &str, nodes: &[&str]) {
    eventually("the pods", async || site.pods(deployment).await.len() == nodes.len()).await;
    for (pod, node) in site.pods(deployment).await.iter().zip(nodes) {
        let binding = json!({"metadata": {"name": name(pod)}, "target": {"name": node}});
        must("POST", &site.core(&format!("pods/{}/binding", name(pod))), binding).await;
    }
}

async fn install(label: &str, nodes: [&str; 4], rules: &str) -> Installation {
    kubectl("wait nodes --all --for=condition=Ready --timeout=120s", "");
    let mut site = Installation::new(label, 2).await;
    site.add_probes();
    kubectl(&format!("cordon {NODES}"), "");
    apply(&site.injected("--standby", rules));
    for (deployment, nodes) in DEPLOYMENTS.iter().zip(nodes.chunks(2)) {
        place(&site, deployment, nodes).await;
    }
    kubectl(&format!("uncordon {NODES}"), "");
    for deployment in DEPLOYMENTS {
        site.settle(deployment).await;
    }
    site.until_verdicts().await;
    site
}

/// `count` writers of names that the webhook denies. Each outcome is `ok`, `rule`, or when the write
/// began, in seconds since `start`, and how it failed.
fn timed_writers(site: &Installation, count: usize, start: Instant) -> Load {
    let path = site.core("configmaps");
    Load::of(count, ms(300), &API.0, move |mut caller| {
        let write = request(
            "POST",
            &path,
            &json!({"metadata": {"name": format!("deny-{}", fastrand::u64(..))}}),
        );
        async move {
            let (began, reply) = (start.elapsed().as_secs_f64(), caller.send(write).await.unwrap());
            let outcome = match reply.status {
                403 => "ok".into(),
                201 if warnings(&reply).contains("failopen: rule") => "rule".into(),
                status => format!("{began:.1} {status} {}", message(&reply)),
            };
            (caller, outcome)
        }
    })
}

fn marks(site: &Installation) -> usize {
    site.kubectl("get pods -o json").matches("FailopenNodeLost").count()
}

fn is_advised(site: &Installation) -> bool {
    failopen(&["doctor", &site.name], "").out.contains(NO_LEASES)
}

/// Cuts `nodes` for this many `seconds`. Returns how many writes a rule answered.
async fn lose(
    site: &Installation,
    nodes: &'static [&'static str],
    writers: usize,
    seconds: u64,
) -> usize {
    let connections = site.force_connections_by(Some(site.ca.pem()));
    let is_cut = |pod: &&Value| nodes.iter().any(|node| pod["spec"]["nodeName"] == *node);
    let pods = get(&site.core("pods")).await["items"].take();
    let lost = pods.as_array().unwrap().iter().filter(is_cut).count();
    let (cut, start) = (Cut::new(nodes), Instant::now());
    let load = timed_writers(site, writers, start);
    eventually("the marks", async || marks(site) == lost).await;
    let marked = start.elapsed();
    sleep(Duration::from_secs(seconds).saturating_sub(start.elapsed()).max(ms(5000))).await;
    let outcomes = load.finish().await;
    let status = failopen(&["status", &site.name], "").out;
    assert_eq!(status.matches("is marked unready").count(), lost, "{status}");

    drop(cut);
    let restored = Instant::now();
    for deployment in DEPLOYMENTS {
        site.until_ready(deployment, 2).await;
    }
    let back = restored.elapsed();
    site.until_verdicts().await;
    connections.finish().await;
    let failed = Vec::from_iter(
        outcomes.0.iter().filter_map(|(_, it)| it.split_once(' ')?.0.parse::<f64>().ok()),
    );
    let (last, by_rule) = (
        failed.iter().copied().fold(0.0, f64::max),
        outcomes.0.iter().filter(|(_, it)| it == "rule").count(),
    );
    println!(
        "figure: {}, {nodes:?} cut for {seconds} s, {writers} writers: marked after {marked:.1?}; of {} writes {} failed, the last begun at {last} s, and a rule answered {by_rule}; back {back:.1?} after the restore",
        site.name,
        outcomes.0.len(),
        failed.len()
    );
    // Kubernetes alone takes over 40 s, for the loss and for the return.
    assert!(marked < ms(30_000) && last < 35.0 && back < ms(35_000));
    // A controller manager that has lost its lease updates no EndpointSlice until it leads again.
    let may_lose_it = || nodes.len() > 1 && is_advised(site);
    let is_prompt = last < 15.0 || may_lose_it();
    assert!(!full() || (marked < ms(15_000) && is_prompt && back < ms(20_000)));
    for reason in ["NodeLost", "NodeBack"] {
        eventually(reason, async || {
            site.kubectl(&format!("get events --field-selector reason={reason}"))
                .contains("failopen")
        })
        .await;
    }
    by_rule
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_pod_leaves_the_service_in_seconds_and_rules_answer_only_when_both_are_lost() {
    let site = install("lost", APART, RULES).await;
    if full() {
        assert_eq!(lose(&site, &["node-2"], 1, 20).await, 0);
    }
    assert_eq!(lose(&site, &["node-2"], 8, 20).await, 0);
    assert!(lose(&site, &["node-2", "node-3"], 8, if full() { 90 } else { 20 }).await > 0);

    let (pod, token) =
        (site.pods("webhook").await.remove(0), site.kubectl("create token webhook-standby"));
    let other = json!({"metadata": {"name": "other"}, "spec": merged(pod["spec"].clone(), &json!({"nodeName": null, "schedulerName": "none"}))});
    must("POST", &site.core("pods"), other).await;
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    for (pod, patch, refusal) in [
        (name(&pod), json!({"metadata": {"labels": {"a": "b"}}}), "only the Ready"),
        (name(&pod), json!({"metadata": {"labels": {"app": null}}}), "only the Ready"),
        (name(&pod), json!({"status": {"podIP": "10.0.0.1", "podIPs": null}}), "only the Ready"),
        ("other", ready.clone(), "only the pods of its own Service"),
        (name(&pod), ready, ""),
    ] {
        let words = format!(
            "-n lost --token={} patch pod {pod} --subresource=status --dry-run=server -p {patch}",
            token.trim()
        );
        let ran = run("kubectl", &Vec::from_iter(words.split(' ')), "");
        if refusal.is_empty() { drop(ran.ok()) } else { ran.fails_with(refusal) }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn the_marks_get_through_a_webhook_on_all_resources() {
    let site = install("lost-wildcard", APART, RULES).await;
    site.take_every_write().await;
    assert_eq!(lose(&site, &["node-2"], 1, 20).await, 0);
    assert_eq!(lose(&site, &["node-2"], 8, 20).await, 0);
    assert!(lose(&site, &["node-2", "node-3"], 8, 25).await > 0);

    for (expression, sees_leases) in [("true", true), (NO_LEASES, false)] {
        site.set_webhook("matchConditions", json!([{"name": "c", "expression": expression}])).await;
        assert_eq!(is_advised(&site), sees_leases);
    }
    assert!(lose(&site, &["node-2", "node-3"], 8, 25).await > 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn a_zone_is_lost_with_one_webhook_pod_and_one_standby() {
    let site = install("lost-zone", ["node-2", "node-3", "node-2", "node-4"], RULES).await;
    assert_eq!(lose(&site, &["node-2"], 1, 20).await, 0);
    assert_eq!(lose(&site, &["node-2"], 8, 90).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn the_charts_proxies_mark_the_webhooks_pods_and_each_other() {
    let site = Installation::new("lost-chart", 1).await;
    site.store("proxy-cert", &site.ca, &site.ca.issue("proxy.lost-chart.svc")).await;
    kubectl(&format!("cordon {NODES}"), "");
    apply(&site.manifests);
    let values = "image=failopen:local,tlsSecret=proxy-cert,replicas=2,checkConfig=false,webhook.url=https://webhook.lost-chart.svc,webhook.caSecret=webhook-server-cert";
    run("helm4", &["install", "proxy", "deploy/chart", "-n", "lost-chart", "--set", values], "")
        .ok();
    place(&site, "webhook", &["node-2"]).await;
    place(&site, "proxy", &["node-2", "node-3"]).await;
    kubectl(&format!("uncordon {NODES}"), "");
    site.settle("proxy").await;
    let cut = Cut::new(&["node-2"]);
    eventually("the marks", async || marks(&site) == 2).await;
    drop(cut);
    eventually("the marks to go", async || marks(&site) == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn neither_a_firewall_nor_a_paused_apiserver_marks_a_pod_or_admits_a_write() {
    let site = install("not-lost", APART, RULES).await;
    let (load, connections) =
        (timed_writers(&site, 8, Instant::now()), site.force_connections_by(Some(site.ca.pem())));
    let pause = async || {
        let state = std::env::var("MINICLUSTER_DIR").unwrap();
        let is_ours = |it: &std::fs::DirEntry| {
            std::fs::read_link(it.path().join("cwd")).is_ok_and(|cwd| cwd == *state)
                && std::fs::read_to_string(it.path().join("comm"))
                    .is_ok_and(|name| name == "kube-apiserver\n")
        };
        let id = std::fs::read_dir("/proc").unwrap().flatten().find(is_ours).unwrap().file_name();
        let script = format!("kill -STOP {0}; sleep 30; kill -CONT {0}", id.display());
        tokio::task::spawn_blocking(move || run("sh", &["-c", &script], "").ok()).await.unwrap();
        sleep(ms(15_000)).await;
    };
    pause().await;
    let drop_for = |pod: &Value| format!("ip saddr {} tcp dport 9443 drop\n", address(pod, 0).ip());
    let rules = String::from_iter(site.pods("webhook-standby").await.iter().map(drop_for));
    run("nft", &["-f", "-"], &format!("table inet between {{ chain forward {{ type filter hook forward priority -10\n{rules} }}\n}}")).ok();
    pause().await;
    run("nft", &["delete", "table", "inet", "between"], "").ok();
    connections.finish().await;
    assert!(load.finish().await.0.iter().all(|(_, outcome)| outcome != "rule"));
    assert!(!site.kubectl("logs -l failopen/standby --tail=-1").contains("pod_marked"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn draining_each_node_in_turn_fails_no_write_though_the_webhook_checks_its_own_pods() {
    let site = install("drained", APART, RULES).await;
    let pods = json!({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods", "pods/eviction"]});
    site.set_webhook("matchConditions", json!([])).await;
    site.set_webhook("rules/-", pods).await;
    let (load, connections) = (writers("drained"), site.force_connections_by(Some(site.ca.pem())));
    for node in NODES.split(' ') {
        kubectl(&format!("drain {node} --pod-selector app=webhook --force --timeout=120s"), "");
        for deployment in DEPLOYMENTS {
            site.settle(deployment).await;
        }
        kubectl(&format!("uncordon {node}"), "");
    }
    load.finish().await.report("four nodes drained in turn").assert_all_ok();
    connections.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn standbys_keep_away_from_the_webhook_and_doctor_warns_when_one_node_has_them_all() {
    let site = install("together", ["node-2"; 4], RULES).await;
    let is_warned = || failopen(&["doctor", "together"], "").ok().contains("is in node node-2");
    assert!(is_warned());
    site.kubectl("rollout restart deployment/webhook-standby");
    site.settle("webhook-standby").await;
    assert!(
        site.pods("webhook-standby").await.iter().all(|pod| pod["spec"]["nodeName"] != "node-2")
            && !is_warned()
    );
}

//! A webhook before every write of the cluster. Nothing else may run beside these.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces";

pub(crate) fn sleeper(namespace: &str, name: &str) -> String {
    let container = json!({"name": "app", "image": "busybox:local", "command": ["sleep", "3600"]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 1}]}});
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": service["metadata"], "spec": spec});
    format!("{deployment}\n{service}")
}

async fn pods(namespace: &str) -> Vec<Value> {
    get(&format!("/api/v1/namespaces/{namespace}/pods")).await["items"].as_array().unwrap().clone()
}

/// A Service's address that is ready, and is not `old`.
async fn until_served(namespace: &str, old: &Value) -> Value {
    let mut address = Value::Null;
    eventually("a new endpoint", async || {
        let slices =
            get(&format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices")).await;
        let mut endpoints = slices["items"][0]["endpoints"].as_array().into_iter().flatten();
        let ready =
            endpoints.find(|it| it["conditions"]["ready"] == true && it["addresses"] != *old);
        ready.map(|it| address = it["addresses"].clone()).is_some()
    })
    .await;
    address
}

/// Writes by tenants, and by the controllers and the kubelet on their behalf.
async fn mixed_traffic(seconds: u64) {
    let (load, start) = (writers("tenant"), Instant::now());
    while start.elapsed().as_secs() < seconds {
        for namespace in ["tenant", "kube-system"] {
            kubectl(&format!("-n {namespace} rollout restart deployment/sleeper"), "");
            kubectl(
                &format!("-n {namespace} rollout status deployment/sleeper --timeout=120s"),
                "",
            );
        }
        sleep(ms(2000)).await;
    }
    load.finish().await.assert_all_ok();
}

/// The records of every proxy.
fn records(site: &Installation) -> Vec<Value> {
    let log = site.kubectl("logs -l app=webhook -c failopen --tail=-1");
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn the_suggested_rules_keep_the_cluster_up_through_a_hang_and_admit_nothing_of_a_tenants() {
    let (traffic, hang) = if full() { (300, 300) } else { (8, 60) };
    namespace("tenant", json!({})).await;
    kubectl("-n tenant create rolebinding tenant --clusterrole=admin --user=tenant", "");
    for namespace in ["tenant", "kube-system"] {
        apply(&sleeper(namespace, "sleeper"));
    }
    let mut site = Installation::new("wildcard", 2).await;
    site.use_opa().await;
    site.add_probes();
    site.edit("ValidatingWebhookConfiguration", |it| {
        let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["wildcard"]});
        let all = json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]});
        let changes = json!({"rules": [all], "matchConditions": null, "namespaceSelector": {"matchLabels": null, "matchExpressions": [others]}});
        json_patch::merge(&mut it["webhooks"][0], &changes);
    });
    let injected = documents(&site.injected("--standby", "rules: []"));
    let (configuration, rest): (Vec<_>, Vec<_>) =
        injected.iter().partition(|it| it["kind"] == "ValidatingWebhookConfiguration");
    apply(&rest.iter().map(|it| format!("{it}\n")).collect::<String>());
    site.settle("webhook").await;
    site.settle("webhook-standby").await;
    apply(&configuration[0].to_string());
    eventually("verdicts", async || {
        create("tenant", &format!("deny-{}", fastrand::u32(..))).await.status == 403
    })
    .await;
    let advice = || {
        failopen(&["doctor", "wildcard", "-o", "json"], "").json()["webhooks"][0]["warnings"]
            .to_string()
    };
    assert!(
        advice().contains("would refuse the nodes' leases and the leaders' leases and node status")
    );

    let connections = site.force_connections();
    mixed_traffic(traffic).await;
    let suggested = failopen(&["suggest", "wildcard"], "").ok();
    println!("{suggested}");
    assert!(
        suggested.contains("that 4 proxies saw")
            && suggested.contains("by the control plane): no rule")
    );
    failopen(&["check", "--strict", "-"], &suggested).ok();
    apply(&site.injected("--standby", &suggested));
    site.hurry_volumes();
    eventually("the rules", async || {
        records(&site).iter().filter(|it| it["event"] == "configured" && it["rules"] != 0).count()
            == 4
    })
    .await;
    assert_eq!(advice(), "[]");
    mixed_traffic(traffic / 5).await;
    let fallbacks =
        || records(&site).into_iter().filter(|it| it["event"] == "fallback").collect::<Vec<_>>();
    assert_eq!(fallbacks(), [Value::Null; 0]);

    // Each process that the liveness probe starts is stopped too.
    let (webhooks, start) = (site.pods("webhook").await, Instant::now());
    let leaders = async || {
        let leases = get(&format!("{LEASES}/kube-system/leases")).await;
        let leases =
            leases["items"].as_array().unwrap().iter().filter(|it| name(it).starts_with("kube-"));
        leases
            .map(|it| (it["spec"]["holderIdentity"].clone(), it["spec"]["renewTime"].to_string()))
            .collect::<Vec<_>>()
    };
    let (elected, endpoint) = (leaders().await, until_served("kube-system", &Value::Null).await);
    let hold = async {
        while start.elapsed() < Duration::from_secs(hang) {
            signal(&webhooks, "STOP");
            assert!(is_ready(&get("/api/v1/nodes/minicluster").await));
            sleep(ms(500)).await;
        }
    };
    let meanwhile = async {
        site.until_ready("webhook", 0).await;
        // The node deletes them, as after an eviction.
        let as_node = "--as=system:node:minicluster --as-group=system:nodes";
        for namespace in ["kube-system", "tenant"] {
            for pod in pods(namespace).await {
                kubectl(
                    &format!(
                        "{as_node} -n {namespace} delete pod {} --ignore-not-found --wait=false",
                        name(&pod)
                    ),
                    "",
                );
            }
        }
        until_served("kube-system", &endpoint).await;
        for write in [
            "run p --image=none",
            "create deployment d --image=none",
            "scale deployment/sleeper --replicas=3",
            "create configmap c",
            "create token default",
            "label service/sleeper a=b",
            "delete service/sleeper",
        ] {
            let command = format!("--as=tenant -n tenant {write}");
            run("kubectl", &command.split(' ').collect::<Vec<_>>(), "")
                .fails_with(r#"rule "everything-else" refused"#);
        }
    };
    tokio::join!(hold, meanwhile);

    assert_eq!(pods("tenant").await.len(), 0, "the tenant's Deployment gets no new pod");
    let now = leaders().await;
    sleep(ms(5000)).await;
    assert_eq!(elected.len(), 2);
    for ((before, during), after) in elected.iter().zip(now).zip(leaders().await) {
        assert!(before.0 == after.0 && during.1 < after.1, "{before:?} {after:?}");
    }
    let mut writes = BTreeMap::<_, usize>::new();
    for record in fallbacks() {
        let field = |key: &str| record[key].as_str().unwrap_or_default().to_owned();
        let what =
            ["action", "user", "operation", "resource", "subResource", "namespace"].map(field);
        assert!(what[0] != "allow" || what[1].starts_with("system:"), "{record}");
        assert!(what[0] == "allow" || what[5] == "tenant", "the preset lacks {record}");
        *writes.entry(what.join(" ")).or_default() += 1;
    }
    println!("figure: in a hang of {hang} s: {writes:#?}");

    signal(&webhooks, "CONT");
    // The ReplicaSet that was refused has backed off for minutes. A new one has not.
    let restart = ["-n", "tenant", "rollout", "restart", "deployment/sleeper"];
    eventually("writes", async || run("kubectl", &restart, "").code == Some(0)).await;
    until_served("tenant", &Value::Null).await;
    connections.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_override_opens_a_rule_everywhere_while_every_write_and_exec_goes_through_the_hung_webhook()
 {
    let site = Installation::new("overridden", 1).await;
    let rules = "rules: [{name: control-plane, match: {preset: control-plane}, timeout: 1s, fallback: allow}, {name: rest, timeout: 500ms, fallback: deny}]";
    site.install(&site.injected("--standby", rules)).await;
    site.settle("webhook-standby").await;
    let status = || failopen(&["status", "overridden", "-o", "json"], "");
    assert_eq!(
        (status().code, status().json()["webhooks"][0]["pods"].as_array().map(Vec::len)),
        (Some(0), Some(3))
    );
    site.take_every_write().await;
    let (webhook, connections) = (site.pods("webhook").await.remove(0), site.force_connections());
    // A hang that its TCP probe does not notice.
    set_fault(&webhook, "hang").await;
    let write = async || create("default", &format!("n{}", fastrand::u32(..))).await;
    eventually("writes to be refused", async || write().await.status == 503).await;
    let exec = format!("-n overridden exec {} -c failopen -- failopen --version", name(&webhook));
    run("kubectl", &exec.split(' ').collect::<Vec<_>>(), "").fails_with(r#"rule "rest" refused"#);

    let start = Instant::now();
    let taken = failopen(
        &["override", "overridden", "--rule=rest", "--action=allow", "--for=25s", "--reason=INC-1"],
        "",
    )
    .ok();
    let took = start.elapsed();
    println!("{taken}figure: the override took {took:.2?}");
    assert!(taken.contains("\n3 of 3 pods took it") && (!full() || took < ms(2000)));
    for reply in join_all((0..30).map(|_| write())).await {
        assert!(
            reply.status == 201
                && warnings(&reply).contains("overridden by")
                && warnings(&reply).contains("INC-1"),
            "{reply:?}"
        );
    }
    site.kubectl("scale deployment/webhook-standby --replicas=3");
    site.until_ready("webhook-standby", 3).await;
    let shown = failopen(&["status"], "");
    println!("{}", shown.out);
    assert!(
        shown.code == Some(1)
            && shown.out.matches("LACKS").count() == 1
            && shown.out.contains("no verdict on the last")
    );

    let proxies = [site.pods("webhook").await, site.pods("webhook-standby").await].concat();
    let mut active = 3;
    while active > 0 {
        let gauges =
            proxies.iter().map(|pod| metric_if_any(address(pod, 9544), "override_active", &[]));
        active = join_all(gauges).await.iter().flatten().count();
        assert!(start.elapsed() < ms(60_000) && (active == 3 || start.elapsed() >= ms(25_000)));
        sleep(ms(100)).await;
    }
    println!(
        "figure: the override of 25 s had ended everywhere {:.2?} after the command began",
        start.elapsed()
    );
    assert!(join_all((0..30).map(|_| write())).await.iter().all(|reply| reply.status == 503));

    // Neither the admin port nor the pod's other container reaches the channel.
    for request in ["POST /override", "GET /traffic", "GET /status", "POST /channel"] {
        assert_eq!(plain(address(&webhook, 9544), request).await.unwrap().0, 404);
    }
    connections.finish().await;
    kubectl("delete validatingwebhookconfiguration overridden", "");
    let from = |container| {
        let exec = format!(
            r#"-n overridden exec {} -c {container} -- failopen channel 9544 {{"ask":"traffic"}}"#,
            name(&webhook)
        );
        run("kubectl", &exec.split(' ').collect::<Vec<_>>(), "")
    };
    eventually("exec", async || from("failopen").out.contains("flows")).await;
    from("webhook").fails_with("in another container");
}

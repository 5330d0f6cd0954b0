//! Adding and removing the proxy loses no call, however the Service targets the webhook's port.
//!
//! The webhook sleeps in its preStop hook, so with new connections a plain rollout loses nothing, and
//! any loss is the change's own. The proxy's pods must also leave without failing a busy connection.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

async fn add_and_remove(label: &str, target: Value, port_name: Value) {
    let mut site = Installation::new(label, 2).await;
    site.edit("Service", |service| service["spec"]["ports"][0]["targetPort"] = target);
    let port = merged(json!({"containerPort": 9443}), &json!({"name": port_name}));
    site.edit_container(
        json!({"ports": [port], "lifecycle": {"preStop": {"sleep": {"seconds": 5}}}}),
    );
    site.add_probes();
    site.add_steady_entry();
    site.install(&site.manifests).await;
    let adding = ["--prepare", ""]
        .map(|step| site.injected(&format!("--standby=1 --replace-prestop {step}"), ALLOWING));
    let first_removal = failopen(&["inject", "--remove", "--prepare"], &adding[1]).ok();
    let removal = failopen(&["inject", "--remove"], &adding[1]);
    let clean_up = removal.err.lines().filter_map(|line| line.split_once("run: kubectl "));
    let roll_out = async |manifests: &str| {
        apply(manifests);
        site.settle("webhook").await;
        if manifests.contains("webhook-standby") {
            site.settle("webhook-standby").await;
        }
    };

    let (connections, runs) = (site.force_connections(), if full() { 10 } else { 1 });
    let [mut plain, mut added, mut removed] = [(); 3].map(|()| Outcomes(Vec::new()));
    for _ in 0..runs {
        if full() {
            let load = writers(label);
            site.kubectl("rollout restart deployment/webhook");
            site.settle("webhook").await;
            plain.0.extend(load.finish().await.0);
        }
        let load = writers(label);
        for manifests in &adding {
            roll_out(manifests).await;
        }
        added.0.extend(load.finish().await.0);

        let (load, steady) = (writers(label), writers_ending(label, "-steady"));
        roll_out(&first_removal).await;
        removed.0.extend(steady.finish().await.0);
        roll_out(&removal.out).await;
        clean_up.clone().for_each(|(_, command)| drop(kubectl(command, "")));
        site.until_verdicts().await;
        removed.0.extend(load.finish().await.0);
    }
    connections.finish().await;
    assert!(!site.kubectl("get deployments,serviceaccounts,roles,pdb -o name").contains("standby"));
    if full() {
        plain.report(&format!("{label}, {runs} plain rollouts"));
    }
    added.report(&format!("{label}, {runs} times added"));
    removed.report(&format!("{label}, {runs} times removed")).assert_all_ok();
    added.assert_all_ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn with_a_named_target() {
    add_and_remove("named", json!("https"), json!("https")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_a_numbered_target() {
    add_and_remove("numbered", json!(9443), json!("https")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes"]
async fn with_a_port_that_has_no_name() {
    add_and_remove("unnamed", json!(9443), Value::Null).await;
}

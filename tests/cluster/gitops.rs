//! Installing through Kustomize, Helm and the live cluster, and keeping the rules.

use std::fs;

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

fn sorted(stream: &str) -> Vec<Value> {
    let items = |document: Value| document["items"].as_array().cloned().unwrap_or(vec![document]);
    let mut objects: Vec<Value> = documents(stream).into_iter().flat_map(items).collect();
    objects.sort_by_key(|it| format!("{}{}", it["kind"], it["metadata"]["name"]));
    objects
}

/// Builds `manifests` with the component in `folder`/failopen.
fn build(folder: &std::path::Path, manifests: &str) -> Ran {
    fs::write(folder.join("base.yaml"), manifests).unwrap();
    fs::write(folder.join("kustomization.yaml"), "resources: [base.yaml]\ncomponents: [failopen]")
        .unwrap();
    run("kubectl", &["kustomize", folder.to_str().unwrap()], "")
}

#[test]
fn a_component_builds_the_same_objects_as_the_pipe_and_fails_on_other_manifests() {
    let fingerprint = regex::Regex::new(r#"\\?"sha256\\?":\\?"\w+\\?","#).unwrap();
    for (file, flags) in SHAPES {
        // Kustomize reads `no` as text, where kubectl reads a boolean.
        let (folder, manifests) =
            (tempfile::tempdir().unwrap(), read(file).replace(": no\n", ": false\n"));
        fs::write(folder.path().join("rules.yaml"), "rules: [{name: r}]").unwrap();
        let inject = |more: &str| {
            let words = format!(
                "inject --image i --config {}/rules.yaml {flags} {more} -",
                folder.path().display()
            );
            failopen(&words.split_whitespace().collect::<Vec<_>>(), &manifests).ok()
        };
        inject(&format!("--kustomize {}/failopen", folder.path().display()));
        // Only the pipe's ConfigMap has a fingerprint, since a component's is edited in its file.
        let piped = fingerprint.replace(&inject(""), "").into_owned();
        assert_eq!(
            sorted(&build(folder.path(), &manifests).ok()),
            sorted(&piped),
            "{file} {flags}"
        );
        if file.ends_with("numbered.yaml") {
            let changed = manifests.replace(
                "      containers:\n",
                "      containers:\n        - {name: new, ports: [{name: a}]}\n",
            );
            build(folder.path(), &changed).fails_with("test");
            build(folder.path(), &manifests.replace("serving-cert,", "renamed,"))
                .fails_with("secretName");
        }
    }
}

#[test]
fn the_static_component_fails_on_another_port() {
    let (folder, manifests) = (tempfile::tempdir().unwrap(), read("deploy/example/webhook.yaml"));
    run("cp", &["-r", "deploy/component", folder.path().join("failopen").to_str().unwrap()], "")
        .ok();
    build(folder.path(), &manifests).ok();
    build(folder.path(), &manifests.replace("9443", "8443")).fails_with("containerPort");
}

#[test]
fn the_static_standby_replaces_no_expression_of_a_budget() {
    let folder = tempfile::tempdir().unwrap();
    run("cp", &["-r", "deploy", folder.path().to_str().unwrap()], "").ok();
    let (example, manifests) =
        (folder.path().join("deploy/example"), read("deploy/example/webhook.yaml"));
    let mut objects = documents(&manifests);
    let budget = objects.iter_mut().find(|it| it["kind"] == "PodDisruptionBudget").unwrap();
    budget["spec"]["selector"]["matchExpressions"] =
        serde_json::json!([{"key": "a", "operator": "Exists"}]);
    let kustomize = || run("kubectl", &["kustomize", example.to_str().unwrap()], "");
    kustomize().ok();
    fs::write(
        example.join("webhook.yaml"),
        String::from_iter(objects.iter().map(|it| format!("---\n{it}\n"))),
    )
    .unwrap();
    kustomize().fails_with("matchExpressions");
}

#[tokio::test(flavor = "multi_thread")]
async fn rules_in_a_file_survive_upgrades_and_an_edit_in_the_cluster_is_warned_of() {
    let site = Installation::new("helm", 1).await;
    let home = tempfile::tempdir().unwrap();
    fs::create_dir_all(home.path().join("chart/templates")).unwrap();
    fs::write(home.path().join("chart/Chart.yaml"), "apiVersion: v2\nname: chart\nversion: 1.0.0")
        .unwrap();
    fs::write(home.path().join("chart/templates/all.yaml"), &site.manifests).unwrap();
    fs::write(home.path().join("rules.yaml"), "rules: [{name: kept}]").unwrap();
    let shell = |script: &str| {
        let start = format!(
            "cd '{}'; mkdir -p bin; ln -sf '{}' bin/failopen; export PATH=$PWD/bin:$PATH HELM_DATA_HOME=$PWD/data FAILOPEN_IMAGE=failopen:local",
            home.path().display(),
            binary().display()
        );
        run("sh", &["-ec", &format!("{start}\n{script}")], "").ok()
    };
    shell("helm3 install hook chart -n helm");
    site.settle("webhook").await;
    let live = failopen(&["inject", "--image", "i", "--from-cluster", "helm"], "");
    assert!(live.err.contains("belongs to the Helm release hook"), "{}", live.err);

    let rules = "--post-renderer-args --config=$PWD/rules.yaml";
    let three = format!(
        "helm3 upgrade hook chart -n helm --post-renderer failopen --post-renderer-args inject {rules}"
    );
    let four = format!("helm4 upgrade hook chart -n helm --post-renderer failopen {rules}");
    let apply = "failopen inject --config rules.yaml chart/templates/all.yaml | kubectl apply -f -";
    shell(&format!("helm4 plugin install '{}'", project("deploy/helm-plugin")));
    shell(&three);
    failopen(&["inject", "--remove", "--from-cluster", "helm"], "")
        .fails_with("was not injected by a plain");
    for command in [&three, &four, &four, apply, apply] {
        shell(command);
        assert!(
            site.kubectl("get configmap webhook-failopen -o jsonpath={.data}")
                .contains("name: kept"),
            "{command}"
        );
    }
    site.settle("webhook").await;
    let is_warned = || failopen(&["doctor", "helm"], "").out.contains("warning: edited-config");
    assert!(!is_warned());
    let edited =
        json!({"data": {"config.yaml": "version: 1\nupstream: {url: 'https://127.0.0.1:9443'}"}});
    must("PATCH", &site.core("configmaps/webhook-failopen"), edited).await;
    assert!(is_warned());
}

#[tokio::test(flavor = "multi_thread")]
async fn from_the_cluster_it_checks_the_pair_prints_only_changes_and_can_be_undone() {
    let mut site = Installation::new("fetched", 1).await;
    site.add_probes();
    site.install(&site.manifests).await;
    let inject = |flags: &str| {
        failopen(
            &format!("inject --image failopen:local {flags}")
                .split_whitespace()
                .collect::<Vec<_>>(),
            "",
        )
    };
    inject("--from-cluster absent").fails_with("no webhook configuration named absent");
    inject("--from-cluster fetched --secret absent").fails_with("Secret/absent does not exist");
    let other = Ca::new();
    site.store("other", &other, &other.issue("webhook.fetched.svc")).await;
    inject("--from-cluster fetched --secret other").fails_with("does not trust");

    let changes = inject("--from-cluster fetched/webhook --standby=0").ok();
    let kinds: Vec<Value> = sorted(&changes).iter().map(|it| it["kind"].clone()).collect();
    assert_eq!(
        kinds,
        ["ClusterRole", "ClusterRoleBinding", "ConfigMap", "Deployment", "Role", "RoleBinding"]
    );
    assert!(
        ["resourceVersion", "uid:", "status:", "managedFields", "tls.key:"]
            .iter()
            .all(|it| !changes.contains(it)),
        "{changes}"
    );
    site.install(&changes).await;
    apply(&changes);
    site.install(&inject("--from-cluster fetched --standby=1").ok()).await;
    site.settle("webhook-standby").await;
    assert!(failopen(&["doctor", "fetched"], "").ok().contains("behind failopen"));

    // The proxy stays ready through a hang, and doctor must see past it.
    set_fault(&site.pods("webhook").await[0], "error").await;
    create("fetched", "fine-1").await;
    let report = failopen(&["doctor", "fetched"], "");
    assert!(report.code == Some(1) && report.out.contains("falling-back"), "{}", report.out);
    signal(&site.pods("webhook").await, "STOP");
    let report = failopen(&["doctor", "fetched"], "");
    signal(&site.pods("webhook").await, "CONT");
    assert!(report.out.contains("webhook-down"), "{}", report.out);

    apply(&inject("--from-cluster fetched --remove --prepare").ok());
    site.settle("webhook").await;
    let removal = inject("--from-cluster fetched --remove");
    assert!(removal.err.contains("ClusterRole/fetched-webhook-standby"), "{}", removal.err);
    assert!(!site.pods("webhook").await[0].to_string().contains("failopen-config"));
}

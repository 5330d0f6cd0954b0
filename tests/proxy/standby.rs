//! What `inject --standby` and `--prepare` write. `tests/cluster` runs it.

use serde_json::{Value, json};

use crate::inject::{find, inject, inject_bare, pod};
use crate::support::*;

const CROWDED: &str = "tests/manifests/crowded.yaml";
const ALLOWING: &str = "--config deploy/recipes/fragile-fields.yaml";

fn spec(stream: &str, kind: &str, name: &str) -> Value {
    let is_it = |it: &Value| it["kind"] == kind && it["metadata"]["name"] == name;
    documents(stream).into_iter().find(is_it).unwrap_or_default()["spec"].take()
}

fn targets(stream: &str, service: &str) -> Value {
    let ports = spec(stream, "Service", service)["ports"].take();
    ports.as_array().unwrap().iter().map(|port| port["targetPort"].clone()).collect()
}

fn port_names(stream: &str) -> Value {
    let ports = pod(stream)["containers"][0]["ports"].take();
    ports.as_array().unwrap().iter().map(|it| json!([it["containerPort"], it["name"]])).collect()
}

#[test]
fn a_standby_stands_in_for_a_webhook_pod() {
    let injected = inject("--standby", &read(CROWDED)).ok();
    let (standby, webhook) = (spec(&injected, "Deployment", "gate-standby"), pod(&injected));
    let metadata = json!({
        "labels": {"app": "gate", "tier": "control", "failopen/standby": "gate"},
        "annotations": {"linkerd.io/inject": "disabled"},
    });
    assert_eq!((&standby["replicas"], &standby["template"]["metadata"]), (&json!(2), &metadata));
    let standby = &standby["template"]["spec"];
    for key in ["tolerations", "imagePullSecrets", "priorityClassName"] {
        assert!(!standby[key].is_null() && standby[key] == webhook[key], "{key}");
    }
    assert_eq!(
        standby["volumes"].as_array().unwrap()[..],
        webhook["volumes"].as_array().unwrap()[1..]
    );
    assert_eq!(
        standby["containers"][0]["ports"][1],
        json!({"name": "failopen", "containerPort": 443})
    );
    assert_eq!(standby["securityContext"]["sysctls"][0]["value"], "0", "443 is a low port");
    assert!(!standby["affinity"].to_string().contains("required"), "the webhook's own rule");
    let by_account = inject("--standby", &read("tests/manifests/numbered.yaml")).ok();
    assert_eq!(by_account.matches("name: registry").count(), 2, "the account's pull secret");
}

#[test]
fn nothing_else_that_selects_the_webhook_is_led_to_the_standby() {
    let ran = inject("--standby", &read(CROWDED));
    assert!(ran.err.contains("warning: the HorizontalPodAutoscaler counts"), "{}", ran.err);
    let injected = ran.ok();
    let others = json!({"key": "failopen/standby", "operator": "NotIn", "values": ["gate"]});
    for kind in ["PodDisruptionBudget", "PodMonitor"] {
        assert_eq!(spec(&injected, kind, "gate")["selector"]["matchExpressions"], json!([others]));
    }
    let apart = pod(&injected)["affinity"]["podAntiAffinity"].take();
    let required = &apart["requiredDuringSchedulingIgnoredDuringExecution"][0]["labelSelector"];
    assert_eq!(required["matchExpressions"][1], others);
    assert_eq!(apart.to_string().matches("failopen").count(), 1, "the other term is not about it");
    assert_eq!(targets(&injected, "gate"), json!(["failopen", "tcp-6060"]));
    assert_eq!(targets(&injected, "gate-metrics"), json!(["tcp-8080", "health"]));
    let names = json!([
        [443, null],
        [6060, "tcp-6060"],
        [8081, "health"],
        [10250, "failopen"],
        [8080, "tcp-8080"]
    ]);
    assert_eq!(port_names(&injected), names);

    let from_standby = json!([{
        "from": [{"podSelector": {"matchLabels": {"failopen/standby": "gate"}}}],
        "ports": [{"protocol": "TCP", "port": 443}],
    }]);
    let ingress = spec(&injected, "NetworkPolicy", "gate-standby-ingress");
    assert_eq!(
        (&ingress["podSelector"]["matchLabels"], &ingress["ingress"]),
        (&json!({"app": "gate"}), &from_standby)
    );
    assert!(spec(&injected, "NetworkPolicy", "gate-standby-egress")["egress"].is_array());
    let open = inject("--standby", &read("deploy/example/webhook.yaml")).ok();
    assert!(!open.contains("NetworkPolicy"), "a new policy would isolate the webhook");
}

#[test]
fn it_stops_where_a_standby_would_do_harm() {
    let original = read(CROWDED);
    let twin = original.split("---\n").nth(2).unwrap().replace("{name: gate,", "{name: twin,");
    let peers = original
        .replace("kind: Deployment\nmetadata: {name: gate, namespace: ops}\nspec:", "kind: StatefulSet\nmetadata: {name: gate, namespace: ops}\nspec:\n  serviceName: gate-metrics")
        .replace("gate-metrics, namespace: ops}\nspec:", "gate-metrics, namespace: ops}\nspec:\n  clusterIP: None");
    for (manifests, expected) in [
        (
            original.replace("      affinity:", "      hostNetwork: true\n      affinity:"),
            "uses hostNetwork",
        ),
        (
            original.replacen("spec:", "spec:\n  publishNotReadyAddresses: true", 1),
            "hides whether a pod is ready",
        ),
        (format!("{original}---\n{twin}"), "also selects Deployment/twin"),
        (peers, "among the peers of StatefulSet/gate"),
    ] {
        inject("--standby --workload gate", &manifests).fails_with(expected);
        inject("--workload gate", &manifests).ok();
    }
}

#[test]
fn the_first_of_two_applies_leaves_the_services_alone() {
    let original = read(CROWDED);
    let [whole, first] = ["--standby", "--standby --prepare"].map(|flags| inject(flags, &original));
    assert!(whole.err.contains("first apply the output of this command with --prepare"));
    assert_eq!(pod(&first.out), pod(&whole.out), "the second apply rolls no pod");
    assert!(spec(&first.out, "Deployment", "gate-standby").is_null());
    let finished = inject("", &first.out);
    assert!(!finished.err.contains("--prepare"), "{}", finished.err);
    assert_eq!(documents(&finished.out), documents(&whole.out));

    let first_removal = inject("--remove --prepare", &whole.out).ok();
    for service in ["gate", "gate-metrics"] {
        assert_eq!(targets(&first.out, service), targets(&original, service));
        assert_eq!(targets(&first_removal, service), targets(&whole.out, service));
    }
    let names =
        json!([[443, "failopen"], [6060, "tcp-6060"], [8081, "health"], [8080, "tcp-8080"]]);
    assert_eq!(
        (port_names(&first_removal), &pod(&first_removal)["initContainers"]),
        (names, &Value::Null)
    );
    assert_eq!(spec(&first_removal, "Deployment", "gate-standby")["replicas"], 0);
    assert_eq!(documents(&inject("--remove", &first_removal).ok()), documents(&original));
    assert!(inject("--remove", &whole.out).err.contains("with --prepare"));

    let named = read("deploy/example/webhook.yaml");
    assert_eq!(inject("--standby --prepare", &named).ok(), inject("--standby", &named).ok());
    assert!(!inject("--remove", &inject_bare("", &named).ok()).err.contains("--prepare"));
}

#[test]
fn a_released_injection_gains_a_standby_and_keeps_its_rules() {
    let edited =
        read("tests/released/numbered.injected.yaml").replace("rules: []", "rules: [{name: mine}]");
    let config = |stream: &str| find(stream, "ConfigMap")["data"].take();
    let upgraded = inject("--standby", &edited).ok();
    assert_eq!(config(&upgraded), config(&edited));
    assert_eq!(spec(&upgraded, "Deployment", "operator-standby")["replicas"], 2);
    assert!(failopen(&["inject", "--standby"], &edited).err.contains("the image stays"));
    let newer = failopen(&["inject", "--image", "failopen:next"], &upgraded).ok();
    assert_eq!(newer, upgraded.replace("failopen:local", "failopen:next"));
    assert_eq!(
        spec(&inject("--standby=4", &newer).ok(), "Deployment", "operator-standby")["replicas"],
        4
    );
}

#[test]
fn the_webhooks_probe_is_copied_and_the_lack_of_a_standby_is_warned_of() {
    let original = read(CROWDED)
        .replace("ontainerPort: 443", "ontainerPort: 9443")
        .replace("etPort: 443", "etPort: 9443");
    let expected = json!({"httpGet": {"port": 8081, "path": "/readyz"}, "periodSeconds": 3});
    for flags in ["", ALLOWING] {
        let ran = inject_bare(flags, &original);
        assert_eq!(ran.err.contains("give it a standby"), flags == ALLOWING, "{}", ran.err);
        let text = find(&ran.ok(), "ConfigMap")["data"]["config.yaml"].take();
        assert_eq!(documents(text.as_str().unwrap())[0]["upstream"]["readiness"], expected);
        assert!(text.as_str().unwrap().contains("# "), "comments are kept");
    }
    assert!(!inject(&format!("--standby {ALLOWING}"), &original).err.contains("give it a standby"));
    let exec =
        original.replace("httpGet: {path: /readyz, port: health}", "exec: {command: [ready]}");
    assert!(inject("", &exec).err.contains("set upstream.readiness"));
}

#[test]
fn the_right_to_mark_pods_comes_only_with_the_policy_that_confines_it() {
    let (original, off) =
        (read("deploy/example/webhook.yaml"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&off, "upstream: {markLost: false}").unwrap();
    for (flags, marks) in [
        ("", true),
        ("--no-native-sidecar", false),
        (&format!("--config {}", off.path().display()), false),
    ] {
        let injected = inject(flags, &original).ok();
        for sign in ["- pods/status", "- leases", "kind: ValidatingAdmissionPolicyBinding"] {
            assert_eq!(injected.contains(sign), marks, "{flags} {sign}");
        }
    }
    let policy = find(&inject("", &original).ok(), "ValidatingAdmissionPolicy");
    let (chart, expression) = (
        read("deploy/chart/templates/marking.yaml"),
        &policy["spec"]["validations"][1]["expression"],
    );
    assert!(expression.as_str().unwrap().lines().all(|line| chart.contains(line)));
}

#[test]
fn the_kustomize_component_has_the_same_standby() {
    let injected =
        inject("--mount-secret --no-native-sidecar", &read("deploy/example/webhook.yaml")).ok();
    let component = read("deploy/standby/standby.yaml")
        .replace("name: failopen-standby}", "name: webhook-standby}")
        .replace("Name: failopen-standby", "Name: webhook-standby")
        .replace("{name: failopen}", "{name: webhook-failopen}")
        .replace("{name: failopen, ", "{name: https, ")
        .replace("$(SERVICE)", "webhook");
    let mut deployment = spec(&component, "Deployment", "webhook-standby");
    for (parent, key) in
        [("/template/metadata", "annotations"), ("/template/spec/containers/0", "env")]
    {
        deployment.pointer_mut(parent).unwrap().as_object_mut().unwrap().remove(key);
    }
    let mut expected = spec(&injected, "Deployment", "webhook-standby");
    expected["template"]["spec"]["containers"][0].as_object_mut().unwrap().remove("env");
    assert_eq!(deployment, expected);
    let budget = |stream| spec(stream, "PodDisruptionBudget", "webhook-standby");
    assert_eq!(budget(&component), budget(&injected));
    for kind in ["Role", "ClusterRole"] {
        assert_eq!(find(&component, kind)["rules"], find(&injected, kind)["rules"]);
    }
}

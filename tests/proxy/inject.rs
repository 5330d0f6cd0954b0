//! `failopen inject`, on small manifests shaped like those of real webhooks.

use serde_json::{Value, json};

use crate::support::*;

pub(crate) fn inject(flags: &str, manifests: &str) -> Ran {
    failopen(
        &format!("inject --image failopen:local {flags} -").split_whitespace().collect::<Vec<_>>(),
        manifests,
    )
}

/// With neither of the defaults that need the API.
pub(crate) fn inject_bare(flags: &str, manifests: &str) -> Ran {
    inject(&format!("--standby=0 --mount-secret {flags}"), manifests)
}

pub(crate) fn find(stream: &str, kind: &str) -> Value {
    let all = documents(stream)
        .into_iter()
        .flat_map(|document| document["items"].as_array().cloned().unwrap_or(vec![document]));
    all.into_iter().find(|object| object["kind"] == kind).unwrap()
}

pub(crate) fn pod(stream: &str) -> Value {
    find(stream, "Deployment")["spec"]["template"]["spec"].take()
}

#[test]
fn twice_changes_nothing_and_remove_undoes_it() {
    for (file, flags) in SHAPES {
        for original in
            [read(file), read(file).replace('\n', "\r\n"), format!("\u{feff}---\n{}", read(file))]
        {
            let once = inject(flags, &original).ok();
            assert_eq!(inject(flags, &once).ok(), once, "{file} {flags}");
            assert_eq!(
                documents(&inject("--remove", &once).ok()),
                documents(&original),
                "{file} {flags}"
            );
            assert_eq!(inject("--remove", &original).ok(), original);
            failopen(&["check", "-"], &once).ok();
        }
    }
}

#[test]
fn the_summary_tells_of_no_rules_a_doubtful_rule_and_a_new_image() {
    let original = read("tests/manifests/numbered.yaml");
    let bare = inject("", &original);
    assert!(bare.err.contains("has no rules, so in an outage failurePolicy decides"));
    let upgraded = failopen(&["inject", "--image=new", "-"], &bare.ok());
    assert!(upgraded.err.contains("the image changes from failopen:local to new"));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "rules: [{name: a, match: {resources: pod}, fallback: deny}]").unwrap();
    let summary = inject(&format!("--config {}", file.path().display()), &original).err;
    assert!(summary.contains("`pod`, which matches no") && !summary.contains("no rules"));
    assert!(inject("--config absent.yaml", &original).err.starts_with("error: absent.yaml: "));
}

#[test]
fn a_numbered_target_moves_to_the_name_that_old_pods_have() {
    let original = read("tests/manifests/numbered.yaml");
    let injected = inject_bare("", &original).ok();
    let untouched = original.split("---\n").filter(|text| {
        ["ServiceAccount\n", "Certificate\n", "Configuration\n"]
            .iter()
            .any(|kind| text.contains(kind))
    });
    assert_eq!(untouched.filter(|text| injected.contains(text)).count(), 3);
    assert!(injected.contains("---\n# Source: a comment above a changed document\n"));
    assert_eq!(find(&injected, "Service")["spec"]["ports"][0]["targetPort"], "webhook-server");
    let pod = pod(&injected);
    let ports = json!([{"name": "failopen-direct", "containerPort": 9443}, {"name": "webhook-server", "containerPort": 10250}]);
    assert_eq!(pod["containers"][0]["ports"], ports);
    assert_eq!(
        pod["containers"][0]["lifecycle"]["preStop"]["httpGet"],
        json!({"path": "/drained", "port": 9545}),
        "9544 is taken by an argument"
    );
    assert_eq!(pod["terminationGracePeriodSeconds"], 30);
    let items =
        json!([{"key": "tls.crt", "path": "tls.crt"}, {"key": "tls.key", "path": "tls.key"}]);
    assert_eq!(
        pod["volumes"][3]["secret"],
        json!({"secretName": "serving-cert", "optional": true, "items": items})
    );
    let ingress = json!([{"ports": [{"port": 9443}, {"protocol": "TCP", "port": 10250}]}, {"ports": [{"port": 8080}]}]);
    assert_eq!(find(&injected, "NetworkPolicy")["spec"]["ingress"], ingress);
}

#[test]
fn a_named_target_leaves_the_service_alone_and_probes_with_the_webhook() {
    let original = read("tests/manifests/named.yaml");
    let ran = inject_bare("--keep-prestop --no-native-sidecar", &original);
    assert!(ran.err.contains("failurePolicy is Ignore for v.example.com"), "{}", ran.err);
    assert_eq!(find(&ran.out, "Service"), find(&original, "Service"));
    let pod = pod(&ran.out);
    assert_eq!(pod["containers"][1]["readinessProbe"]["httpGet"]["port"], "failopen-direct");
    assert_eq!(pod["containers"][1]["lifecycle"]["preStop"]["exec"]["command"][0], "sleep");
    assert_eq!(
        (&pod["containers"][2]["name"], &pod["containers"][2]["lifecycle"]),
        (&json!("failopen"), &Value::Null)
    );
    assert_eq!(pod["terminationGracePeriodSeconds"], 60);
}

#[test]
fn a_watched_secret_gets_rbac_for_its_name_alone() {
    let ran = inject(
        "--service admission --secret pair --watch-secret --rbac --no-replicas",
        &read("tests/manifests/unmounted.yaml"),
    );
    assert!(ran.err.contains("the running pods give port 9876 no name"), "{}", ran.err);
    let rules = json!([{"apiGroups": [""], "resources": ["secrets"], "verbs": ["list", "watch"], "resourceNames": ["pair"]}]);
    assert_eq!(find(&ran.out, "Role")["rules"], rules);
    assert_eq!(pod(&ran.out)["volumes"].as_array().unwrap().len(), 1);
}

#[test]
fn a_sidecar_is_told_its_service_and_may_find_verify_and_call_the_other_replicas() {
    let original = read("deploy/example/webhook.yaml");
    let injected = inject_bare("", &original).ok();
    let (pod, resources) = (pod(&injected), |kind| find(&injected, kind)["rules"].to_string());
    let [sidecar, webhook] = ["initContainers", "containers"].map(|key| pod[key][0].to_string());
    assert!(sidecar.contains(r#"{"name":"FAILOPEN_SERVICE","value":"webhook"}"#));
    assert!(resources("Role").contains("endpointslices"));
    assert_eq!(resources("ClusterRole").matches("webhookconfigurations").count(), 2);
    assert!(
        sidecar.contains("failopen-token") && !webhook.contains("token"),
        "the pod mounts none"
    );
    assert_eq!(documents(&inject("--remove", &injected).ok()), documents(&original));

    let isolated = inject("", &read("tests/manifests/crowded.yaml")).ok();
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        let is_it = |it: &Value| it["metadata"]["name"] == format!("gate-failopen-{direction}");
        let policy = documents(&isolated).into_iter().find(is_it).unwrap();
        let rule = json!({peers: [{"podSelector": {"matchLabels": {"app": "gate"}}}], "ports": [{"protocol": "TCP", "port": 443}]});
        assert_eq!(policy["spec"][direction], json!([rule]));
    }
    let alone = inject_bare("--no-replicas", &original).ok();
    assert!(
        !alone.contains("FAILOPEN_SERVICE") && !alone.contains("Role") && !alone.contains("token")
    );
}

#[test]
fn by_default_there_is_a_standby_and_the_secret_is_watched() {
    let original = read("deploy/example/webhook.yaml");
    let injected = inject("", &original).ok();
    assert_eq!(injected, inject("--standby=2 --watch-secret --rbac", &original).ok());
    for sign in ["name: webhook-standby", "trustedBy", "- secrets"] {
        assert!(
            injected.contains(sign) && !inject_bare("", &original).ok().contains(sign),
            "{sign}"
        );
    }
    let on_the_host =
        original.replace("      containers:", "      hostNetwork: true\n      containers:");
    let ran = inject("", &on_the_host);
    assert!(ran.err.contains("there is no standby: ") && !ran.ok().contains("webhook-standby"));
    let cut_off = "---\n{kind: NetworkPolicy, metadata: {name: p}, spec: {podSelector: {}, policyTypes: [Egress]}}";
    assert!(inject("", &(original + cut_off)).ok().contains("failopen-tls"));
}

#[test]
fn an_earlier_injection_or_component_keeps_what_it_has() {
    let (folder, original) = (tempfile::tempdir().unwrap(), read("deploy/example/webhook.yaml"));
    let released = read("tests/released/numbered.injected.yaml");
    let upgraded = inject("--config deploy/recipes/waiver.yaml", &released).ok();
    assert!(upgraded.contains("failopen-tls") && !upgraded.contains("standby"));

    let flag = format!("--kustomize {}", folder.path().display());
    let resources = || std::fs::read_to_string(folder.path().join("resources.yaml")).unwrap();
    inject_bare(&flag, &original).ok();
    let first = resources();
    inject(&flag, &original).ok();
    assert_eq!(resources(), first);
}

#[test]
fn a_policy_changes_no_object_of_the_owners_and_cannot_fail_a_write() {
    for (file, flags) in SHAPES {
        let (original, flags) = (read(file), format!("{flags} --policy -n ops"));
        let printed = inject(&flags, &original).ok();
        for object in documents(&printed) {
            assert!(
                object["metadata"]["annotations"]["failopen/injected"]
                    .to_string()
                    .contains("added")
            );
            assert!(
                object["kind"] != "MutatingAdmissionPolicy"
                    || object["spec"]["failurePolicy"] == "Ignore"
            );
        }
        assert!(printed.contains("MutatingAdmissionPolicyBinding"));
        assert_eq!(inject(&flags, &format!("{original}\n{printed}")).ok(), printed, "{file}");
    }
}

#[test]
fn what_the_owner_has_changed_since_is_followed_and_not_put_back() {
    let original = read("tests/manifests/numbered.yaml");
    for target in [json!(7777), json!("other")] {
        let mut objects = documents(&inject_bare("", &original).ok());
        let service = objects.iter_mut().find(|it| it["kind"] == "Service").unwrap();
        service["spec"]["ports"][0]["targetPort"] = target.clone();
        let changed = String::from_iter(objects.iter().map(|it| format!("---\n{it}\n")));
        let removed = failopen(&["inject", "--remove", "-"], &changed).ok();
        assert_eq!(find(&removed, "Service")["spec"]["ports"][0]["targetPort"], target);
    }

    let printed = inject("--policy -n ops", &original).ok();
    let upgraded = original.replace("9443", "7777").replace("serving-cert", "new-cert");
    let again = inject("--policy -n ops", &format!("{upgraded}\n{printed}")).ok();
    assert!(again.contains("127.0.0.1:7777") && !again.contains("serving-cert"), "{again}");
}

#[test]
fn ambiguity_stops_it_and_names_the_flag() {
    let [numbered, named, unmounted] = ["numbered", "named", "unmounted"]
        .map(|name| read(&format!("tests/manifests/{name}.yaml")));
    let twin = numbered.split("---\n").nth(2).unwrap().replace("{name: operator,", "{name: twin,");
    for (flags, manifests, expected) in [
        ("", named.clone(), "--replace-prestop"),
        ("", unmounted.clone(), "--service"),
        ("--service admission", unmounted, "--secret"),
        ("", format!("{numbered}---\n{named}"), "ops/hooks, engine; choose with --service"),
        ("", format!("{numbered}---\n{twin}"), "operator, twin; choose with --workload"),
        (
            "",
            numbered.replace("hooks.ops.svc", "other").replace("metrics-cert}", "second-cert}"),
            "second-cert, serving-cert; choose with --secret",
        ),
        (
            "--replace-prestop --config deploy/component/config.yaml",
            named.clone(),
            "upstream.url: the webhook is at https://127.0.0.1:8443",
        ),
        ("", "kind: A\n---\na: [\n".into(), "standard input:3:4"),
        ("", String::new(), "there are no manifests"),
    ] {
        let ran = inject(flags, &manifests);
        ran.fails_with(expected);
        assert_eq!(ran.out, "");
    }
}

#[test]
fn rules_alone_are_completed_and_edits_to_the_config_map_survive() {
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, "# mine\nshutdown: {timeout: 40s}\nrules: [{name: first}]\n").unwrap();
    let flags = format!("--config {}", rules.path().display());
    let once = inject(
        &format!("{flags} --no-native-sidecar --watch-secret --rbac"),
        &read("tests/manifests/numbered.yaml"),
    )
    .ok();
    assert!(once.contains("# mine") && pod(&once)["terminationGracePeriodSeconds"] == 50);
    assert_eq!(inject(&flags, &once).ok(), once, "the earlier flags hold");
    let edited = once.replace("name: first", "name: second");
    assert_eq!(inject("", &edited).ok(), edited);
}

#[test]
fn a_whole_configuration_is_kept_as_written_and_moved_off_a_taken_port() {
    let recipe = read("deploy/recipes/waiver.yaml");
    for (file, added) in [
        ("deploy/example/webhook.yaml", "listen: \":10250\"\n"),
        ("tests/manifests/numbered.yaml", "listen: \":10250\"\nadmin: \":9545\"\n"),
    ] {
        let injected = inject_bare("--config deploy/recipes/waiver.yaml", &read(file)).ok();
        assert_eq!(find(&injected, "ConfigMap")["data"]["config.yaml"], recipe.clone() + added);
    }
}

#[test]
fn the_kustomize_component_has_the_same_sidecar() {
    let mut injected =
        pod(&inject_bare("--no-replicas", &read("deploy/example/webhook.yaml")).ok());
    // The component does not know the Service's name.
    injected["initContainers"][0]["env"].as_array_mut().unwrap().truncate(3);
    let component = pod(&read("deploy/component/sidecar.yaml"));
    assert_eq!(injected["initContainers"], component["initContainers"]);
    assert_eq!(injected["volumes"][2], component["volumes"][1]);
}

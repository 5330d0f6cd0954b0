//! `inject` never exits 0 without a word for a webhook that the sidecar would break.

use serde_json::{Value, json};

use crate::inject::{find, inject, pod};
use crate::support::*;

fn plain() -> String {
    read("tests/manifests/keys-named-in-args.yaml")
}

fn with(manifests: &str, object: Value) -> String {
    format!("{manifests}\n---\n{object}\n")
}

/// The plain webhook, with `changes` laid over its object of this `kind`.
fn changed(kind: &str, changes: Value) -> String {
    let mut objects = documents(&plain());
    objects
        .iter_mut()
        .filter(|it| it["kind"] == kind)
        .for_each(|it| json_patch::merge(it, &changes));
    objects.into_iter().fold(String::new(), |text, object| with(&text, object))
}

fn listen(injected: &str) -> Value {
    let config = find(injected, "ConfigMap")["data"]["config.yaml"].take();
    let address = documents(config.as_str().unwrap())[0]["listen"].take();
    let port = json!(address.as_str().unwrap_or(":9543")[1..].parse::<u16>().unwrap());
    assert!(
        pod(injected)["containers"].to_string().contains(&format!(r#""containerPort":{port}"#))
    );
    port
}

#[test]
fn the_proxy_listens_where_clouds_admit_the_control_plane_or_says_that_they_do_not() {
    let on_the_node =
        changed("Deployment", json!({"spec": {"template": {"spec": {"hostNetwork": true}}}}));
    let crowded = plain()
        .replace("8443", "10250")
        .replace("--tls-cert-file=", "--api=a:443,--tls-cert-file=");
    for (manifests, port, is_warned) in [
        (plain(), 10250, false),
        (plain().replace("8443", "10250"), 443, false),
        (crowded, 4443, true),
        (on_the_node, 4443, true),
    ] {
        let ran = inject("--secret webhook-certs", &manifests);
        assert_eq!((listen(&ran.out), ran.err.contains("firewall")), (json!(port), is_warned));
        assert_eq!(pod(&ran.out)["securityContext"]["sysctls"].is_array(), port == 443);
        assert_eq!(documents(&inject("--remove", &ran.ok()).ok()), documents(&manifests));
    }
}

#[test]
fn an_earlier_injection_keeps_its_port() {
    let released = read("tests/released/42905eb/standby.injected.yaml");
    let rules = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&rules, "rules: [{name: r}]").unwrap();
    for flags in ["--standby=3", &format!("--config {}", rules.path().display())] {
        assert_eq!(listen(&inject(flags, &released).ok()), 9543, "{flags}");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("config.yaml"),
        "version: 1\nupstream: {url: 'https://127.0.0.1:8443'}",
    )
    .unwrap();
    let summary = inject(&format!("--kustomize {}", folder.path().display()), &plain()).err;
    assert!(summary.contains("on port 9543"), "{summary}");
}

#[test]
fn what_no_sidecar_can_serve_is_refused_with_the_way_out() {
    let api = |port| {
        let service = json!({"name": "webhook", "namespace": "policy", "port": port});
        json!({"kind": "APIService", "metadata": {"name": "v1.a.io"}, "spec": {"service": service}})
    };
    inject("", &with(&plain(), api(6443))).ok();
    let mut aggregated = documents(&plain()).pop().unwrap()["webhooks"].take();
    aggregated[0]["clientConfig"]["service"] =
        json!({"name": "kubernetes", "namespace": "default", "path": "/apis/a.io/v1/x"});
    let aggregated = changed("ValidatingWebhookConfiguration", json!({"webhooks": aggregated}));
    let bundle = json!({"kind": "ClusterServiceVersion", "metadata": {"name": "operator"}});
    let embedded = json!({"kind": "Stack", "metadata": {"name": "s"}, "spec": {"parts": [find(&plain(), "Deployment")]}});
    let without_pods = changed("Deployment", json!({"kind": "Other", "spec": null}));
    for (flags, manifests, expected) in [
        ("", with(&plain(), api(443)), "APIService/v1.a.io is served on the webhook's port"),
        ("", aggregated.clone(), "is called through an APIService"),
        ("--service webhook", aggregated, "is called through an APIService"),
        (
            "--workload webhook",
            changed("Deployment", json!({"kind": "Rollout"})),
            "come from Rollout/webhook",
        ),
        ("--workload webhook", with(&without_pods, embedded), "come from Stack/s"),
        ("--workload webhook", with("", bundle), "is an operator bundle"),
        (
            "--workload webhook",
            changed("Service", json!({"spec": {"selector": {"leader": "yes"}}})),
            "selects leader=yes, which the pod template",
        ),
        ("--workload other", plain(), "selects only Deployment/webhook"),
        ("", without_pods, "If an operator makes its pods"),
    ] {
        inject(flags, &manifests).fails_with(expected);
    }
}

#[test]
fn no_other_key_is_suggested_or_taken_for_the_certificate() {
    let secret = |name, kind| json!({"kind": "Secret", "type": kind, "metadata": {"name": name}});
    let mut signer = find(&plain().replace("webhook-certs", "bundle"), "Deployment");
    (signer["metadata"]["name"], signer["spec"]["template"]["metadata"]) =
        (json!("signer"), json!({}));
    let others = [
        secret("account", "kubernetes.io/service-account-token"),
        secret("jwt-signing-keys", "Opaque"),
        secret("bundle", "Opaque"),
        signer,
    ];
    let manifests = others
        .into_iter()
        .fold(read("tests/manifests/secret-read-through-the-api.yaml"), |text, it| with(&text, it));
    inject("", &manifests).fails_with("perhaps for it to fill: webhook-certs)");
    inject("--secret account", &manifests)
        .fails_with("its type is kubernetes.io/service-account-token");
    inject("--secret bundle", &manifests).fails_with("Deployment/signer mounts it");
    inject("--secret bundle --cert-key a --key-key b", &manifests).ok();
    let mounting = read("tests/manifests/mesh-exempts-the-port.yaml")
        .replace("webhook-certs", "token-signing-cert")
        .replace("--cert-dir", "--other");
    inject("", &mounting).fails_with("mounts no Secret with a certificate");
}

#[test]
fn what_inject_cannot_change_is_named() {
    let policy = |version, kind, spec| {
        with(
            &plain(),
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": "p"}, "spec": spec}),
        )
    };
    let cilium = |app| {
        policy(
            "cilium.io/v2",
            "CiliumNetworkPolicy",
            json!({"endpointSelector": {"matchLabels": {"app": app}}}),
        )
    };
    let calico = policy(
        "projectcalico.org/v3",
        "NetworkPolicy",
        json!({"selector": "app == 'webhook'", "ingress": [{}]}),
    );
    assert!(
        !inject("--standby", &calico).ok().contains("networking.k8s.io"),
        "it is not Kubernetes' kind"
    );
    assert!(!inject("--standby", &cilium("other")).err.contains("Cilium"));
    let scc = json!({"kind": "RoleBinding", "metadata": {"name": "b"}, "roleRef": {"name": "system:openshift:scc:anyuid"}});
    for (flags, manifests, expected) in [
        ("", cilium("webhook"), "does not change CiliumNetworkPolicy/p. Where it admits port 8443"),
        (
            "",
            cilium("p").replace("\"app\"", "\"io.kubernetes.pod.namespace\""),
            "CiliumNetworkPolicy/p",
        ),
        ("", calico, "does not change NetworkPolicy/p"),
        (
            "",
            policy(
                "security.istio.io/v1",
                "PeerAuthentication",
                json!({"portLevelMtls": {"8443": {}}}),
            ),
            "PeerAuthentication/p",
        ),
        (
            "",
            changed("Service", json!({"spec": {"publishNotReadyAddresses": true}})),
            "has publishNotReadyAddresses",
        ),
        ("--standby", with(&plain(), scc), "add-scc-to-user SCC -z webhook-standby"),
        (
            "--standby --service webhook",
            changed("ValidatingWebhookConfiguration", json!({"kind": "Other"})),
            "as Kyverno does",
        ),
    ] {
        let ran = inject(flags, &manifests);
        assert!(ran.code == Some(0) && ran.err.contains(expected), "{expected}: {}", ran.err);
    }
}

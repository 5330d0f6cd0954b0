//! `inject` finds the webhook's certificate and fits its platform, or refuses and says why.

use serde_json::{Value, json};

use crate::inject::{find, inject, inject_bare, pod};
use crate::support::*;

fn shape(name: &str) -> String {
    read(&format!("tests/manifests/{name}.yaml"))
}

/// A webhook that mounts `webhook-certs` at /certs, with `changes` laid over its container and pod.
fn webhook(container: Value, pod: Value, others: &[Value]) -> String {
    let mut objects = documents(&shape("keys-named-in-args"));
    let spec = &mut objects[0]["spec"]["template"]["spec"];
    spec["containers"][0]["args"] = json!([]);
    json_patch::merge(&mut spec["containers"][0], &container);
    json_patch::merge(spec, &pod);
    objects.iter().chain(others).map(|object| format!("---\n{object}\n")).collect()
}

fn with_args(args: &[&str], others: &[Value]) -> String {
    webhook(json!({"args": args}), json!({}), others)
}

/// The Secret that the proxy mounts, and the keys of its pair.
fn mounted(stream: &str) -> String {
    let volume = pod(stream)["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "failopen-tls")
        .unwrap()["secret"]
        .clone();
    [&volume["secretName"], &volume["items"][0]["key"], &volume["items"][1]["key"]]
        .map(|it| it.as_str().unwrap())
        .join(" ")
}

fn config(stream: &str) -> Value {
    let map = documents(stream)
        .into_iter()
        .find(|it| it["metadata"]["name"] == "webhook-failopen" && it["kind"] == "ConfigMap");
    documents(map.unwrap()["data"]["config.yaml"].as_str().unwrap()).remove(0)
}

fn secret(data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "webhook-certs"}, "stringData": data})
}

#[test]
fn each_kind_of_evidence_gives_the_pair_and_the_summary_says_which() {
    let job = json!({"kind": "Job", "metadata": {"name": "create"}, "spec": {"template": {"spec": {"containers": [
        {"args": ["create", "--host=webhook", "--secret-name=webhook-certs", "--key-name=private"]},
    ]}}}});
    let items =
        json!([{"key": "c", "path": "serverCert.pem"}, {"key": "k", "path": "serverKey.pem"}]);
    let variables = json!([{"name": "X_TLS_CERT_FILE", "value": "/certs/a"}, {"name": "X_TLS_KEY_FILE", "value": "/certs/b"}]);
    let file = json!({"kind": "ConfigMap", "metadata": {"name": "own"}, "data": {"c.yaml": "tls:\n  certFile: /certs/e\n  keyFile: \"/certs/f\"\n"}});
    let mounts =
        json!([{"name": "certs", "mountPath": "/certs"}, {"name": "own", "mountPath": "/own"}]);
    let volumes = json!([{"name": "certs", "secret": {"secretName": "webhook-certs"}}, {"name": "own", "configMap": {"name": "own"}}]);
    for (manifests, keys, reason) in [
        (
            shape("keys-named-in-args"),
            "cert key",
            "--tls-cert-file and --tls-private-key-file point at them",
        ),
        (
            with_args(
                &[
                    "exec hook --ca-cert-file /certs/ca -tlsCertFile /certs/c -tlsKeyFile '/certs/k'",
                ],
                &[],
            ),
            "c k",
            "-tlsCertFile",
        ),
        (
            with_args(&["--cert-dir=/certs/", "--cert-name=a.crt", "--cert-key=/certs/a.key"], &[]),
            "a.crt a.key",
            "--cert-name",
        ),
        (webhook(json!({"env": variables}), json!({}), &[]), "a b", "X_TLS_CERT_FILE"),
        (
            webhook(json!({"volumeMounts": mounts}), json!({"volumes": volumes}), &[file]),
            "e f",
            "certFile",
        ),
        (
            webhook(
                json!({}),
                json!({"volumes": [{"name": "certs", "secret": {"secretName": "webhook-certs", "items": items}}]}),
                &[],
            ),
            "c k",
            "volume lists them",
        ),
        (
            with_args(&[], &[secret(json!({"ca-key.pem": "", "cert.pem": "", "key.pem": ""}))]),
            "cert.pem key.pem",
            "the Secret has them",
        ),
        (with_args(&[], &[job]), "cert private", "Job/create writes those"),
        (
            with_args(&[], &[]),
            "tls.crt tls.key",
            "warning: nothing in the stream names the Secret's keys",
        ),
    ] {
        let ran = inject_bare("", &manifests);
        assert!(ran.err.contains(reason), "{reason}: {}", ran.err);
        assert_eq!(mounted(&ran.ok()), format!("webhook-certs {keys}"));
    }
}

#[test]
fn a_secret_that_the_webhook_does_not_mount_is_watched_with_the_bundle_that_trusts_it() {
    let manifests = shape("secret-read-through-the-api");
    inject("", &manifests).fails_with("perhaps for it to fill: webhook-certs");
    let named = manifests
        .replace("args: []", "args: [--caSecretName=webhook-ca, --tlsSecretName=webhook-certs]");
    for injected in [inject("--secret webhook-certs", &manifests).ok(), inject("", &named).ok()] {
        let tls = json!({"secret": {"name": "webhook-certs"}, "trustedBy": ["validatingwebhookconfiguration/webhook"]});
        assert_eq!(config(&injected)["tls"], tls);
        assert_eq!(find(&injected, "Role")["rules"][0]["resourceNames"], json!(["webhook-certs"]));
        assert!(!injected.contains("failopen-tls"));
        inject("--standby=3 --secret other", &injected)
            .fails_with("tls.secret.name: it overrules the flag");
    }
    let account = "---\n{kind: ServiceAccount, metadata: {name: default}, automountServiceAccountToken: false}";
    for (flags, more) in [("--mount-secret", ""), ("--mount-secret", account)] {
        let injected =
            inject(&format!("--secret webhook-certs {flags}"), &(manifests.clone() + more)).ok();
        assert_eq!(mounted(&injected), "webhook-certs tls.crt tls.key");
    }
}

#[test]
fn what_cannot_work_is_refused_with_the_way_out() {
    let (ca, memory) = (Ca::new(), shape("leaf-only-in-memory"));
    let holding =
        |leaf: &Leaf| with_args(&[], &[secret(json!({"tls.crt": leaf.cert, "tls.key": leaf.key}))]);
    let good = holding(&ca.issue("webhook.policy.svc"));
    let trusting = |ca: &Ca| {
        good.replace(
            r#""clientConfig":{"#,
            &format!(r#""clientConfig":{{"caBundle":"{}","#, base64(ca.pem())),
        )
    };
    inject("", &trusting(&ca)).ok();
    let unrelated = json!({"volumes": [{"name": "certs", "secret": {"secretName": "signing"}}]});
    let unrelated = webhook(json!({}), unrelated, &[]).replace("certs", "data");
    let automatic =
        webhook(json!({"env": [{"name": "X_TLS_AUTO", "value": "hook"}]}), json!({}), &[]);
    let mutating = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&mutating, "rules: [{name: r, match: {paths: /validate}, timeout: 1s, fallback: {action: allow, mutate: {labels: {a: b}}}}]").unwrap();
    for (flags, manifests, expected) in [
        ("", memory.clone(), "keeps it only in memory"),
        ("", automatic, "by its X_TLS_AUTO"),
        ("--secret webhook-ca", memory.clone(), "holds a CA"),
        (
            "--secret webhook-ca --cert-key tls.crt --key-key tls.key",
            memory,
            "--ca-secret-name names it",
        ),
        ("--secret mesh-ca-secret", with_args(&[], &[]), "holds a CA"),
        ("--client-secret webhook-ca", with_args(&[], &[]), "holds a CA"),
        (
            "--service webhook",
            holding(&ca.issue("other")).replace("ValidatingWebhook", "Other"),
            "is not for webhook.policy.svc",
        ),
        ("--cert-key ca.crt --key-key ca.key", with_args(&[], &[]), "is a CA's"),
        ("", unrelated, "mounts no Secret with a certificate"),
        (
            "",
            holding(&Leaf { cert: ca.pem(), key: ca.0.key().serialize_pem() }),
            "is not for webhook.policy.svc",
        ),
        ("", trusting(&Ca::new()), "does not trust the certificate"),
        ("--cert-key other", good.clone(), "has no key other (it has tls.crt, tls.key)"),
        ("", with_args(&["--client-ca-file=/certs/ca"], &[]), "--client-secret"),
        (
            &format!("--config {}", mutating.path().display()),
            good.clone(),
            "fails the call of a validating webhook",
        ),
    ] {
        let ran = inject(flags, &manifests);
        ran.fails_with(expected);
        assert_eq!(ran.out, "");
    }
}

#[test]
fn a_second_webhook_in_the_pod_is_named_and_gets_the_way_out() {
    let mut others =
        documents(&shape("keys-named-in-args").replace("{name: webhook", "{name: second"));
    others.remove(0);
    let both = with_args(&[], &others);
    let first = inject("--service webhook", &both);
    assert!(first.err.contains("also serves the webhook behind Service/second"), "{}", first.err);
    inject("--service second", &first.ok()).fails_with("put the chart in front of this one");
}

#[test]
fn the_pod_fits_openshift_quotas_registries_and_meshes() {
    let sidecar =
        |flags, manifests: &str| pod(&inject(flags, manifests).ok())["initContainers"][0].take();
    let plain = sidecar("", &shape("keys-named-in-args"));
    assert!(
        plain["securityContext"]["runAsUser"].is_null()
            && plain["securityContext"]["seccompProfile"].is_null()
            && plain["resources"]["limits"]["cpu"].is_null()
    );
    let as_root = webhook(json!({}), json!({"securityContext": {"runAsUser": 0}}), &[]);
    assert_eq!(sidecar("", &as_root)["securityContext"]["runAsUser"], 65532);

    let limited = webhook(json!({"resources": {"limits": {"cpu": "100m"}}}), json!({}), &[]);
    assert_eq!(sidecar("", &limited)["resources"]["limits"]["cpu"], "1");
    let resources = json!({"requests": {"cpu": "50m", "memory": "32Mi"}, "limits": {"memory": "256Mi", "cpu": "0.5"}});
    assert_eq!(
        sidecar("--resources requests.cpu=50m,limits.cpu=0.5", &limited)["resources"],
        resources
    );
    let raised = sidecar("--resources requests.cpu=1500m,requests.memory=1Gi", &limited);
    assert_eq!(raised["resources"]["limits"], json!({"memory": "1Gi", "cpu": "1500m"}));
    assert_eq!(inject("--resources cpu=1", &limited).code, Some(2));

    let account = json!({"kind": "ServiceAccount", "metadata": {"name": "default"}, "imagePullSecrets": [{"name": "theirs"}]});
    let pulling = inject("--image-pull-secret ours --standby", &with_args(&[], &[account])).ok();
    for deployment in documents(&pulling).iter().filter(|it| it["kind"] == "Deployment") {
        assert_eq!(
            deployment["spec"]["template"]["spec"]["imagePullSecrets"],
            json!([{"name": "theirs"}, {"name": "ours"}])
        );
    }

    let meshed =
        shape("mesh-exempts-the-port").replace("ports: '8443'}", "ports: '25, 8000-8500'}");
    let annotations = json!({"traffic.sidecar.istio.io/excludeInboundPorts": "8443,10250", "config.linkerd.io/skip-inbound-ports": "25, 8000-8500,10250"});
    assert_eq!(
        find(&inject("", &meshed).ok(), "Deployment")["spec"]["template"]["metadata"]["annotations"],
        annotations
    );
}

#[test]
fn risks_are_warned_of_only_where_they_apply() {
    let (plain, slow) = (shape("keys-named-in-args"), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(
        &slow,
        "rules: [{name: r, match: {users: u, resources: pods}, timeout: 3s, fallback: allow}]",
    )
    .unwrap();
    let config = format!("--config {}", slow.path().display());
    let calm = inject_bare(&config, &plain.replace("timeoutSeconds: 3", "timeoutSeconds: 5")).err;
    assert!(!calm.contains("warning"), "{calm}");
    for (flags, manifests, expected) in [
        ("", plain.clone(), "removes any rules that the proxy has now"),
        (&config, plain.clone(), "timeoutSeconds: 3 leaves 2.4s"),
        (
            &config,
            plain.replacen("spec:\n", "spec:\n  strategy: {type: Recreate}\n", 1),
            "its last ready pod",
        ),
    ] {
        let summary = inject(flags, &manifests).err;
        assert!(summary.contains(expected), "{expected}: {summary}");
    }
}

#[test]
fn a_pipe_from_kubectl_get_loses_what_the_server_set() {
    let stored =
        "metadata: {name: webhook, namespace: policy, resourceVersion: '7', uid: u}\nstatus: {}";
    let injected = inject(
        "",
        &shape("keys-named-in-args")
            .replace("metadata: {name: webhook, namespace: policy}", stored),
    )
    .ok();
    assert!(
        ["resourceVersion", "uid", "status:"].iter().all(|field| !injected.contains(field)),
        "{injected}"
    );
}

#[test]
fn a_component_keeps_its_rules_and_overwrites_nobody_elses_folder() {
    let (folder, manifests) = (tempfile::tempdir().unwrap(), shape("keys-named-in-args"));
    let (flags, rules) =
        (format!("--kustomize {}", folder.path().display()), folder.path().join("config.yaml"));
    assert_eq!(inject(&flags, &manifests).ok(), "");
    let edited = std::fs::read_to_string(&rules)
        .unwrap()
        .replace("rules: []", "rules: [{name: mine}] # kept");
    std::fs::write(&rules, &edited).unwrap();
    inject(&flags, &manifests).ok();
    assert_eq!(std::fs::read_to_string(&rules).unwrap(), edited);

    inject(&flags, &inject("", &manifests).ok()).fails_with("has been injected");
    std::fs::write(folder.path().join("kustomization.yaml"), "resources: []").unwrap();
    inject(&flags, &manifests).fails_with("is not from inject");
}

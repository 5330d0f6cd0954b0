//! Talks to the cluster, and puts a local proxy and webhook behind a Service reference.

use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::support::*;

/// The apiserver, and an administrator's token.
pub(crate) static API: LazyLock<(Server, String)> = LazyLock::new(|| {
    let file = |path: &str| std::fs::read_to_string(path).unwrap();
    let config = &documents(&file(&std::env::var("KUBECONFIG").expect("run tests/cluster/run")))[0];
    let tls = trusting(&file(
        config["clusters"][0]["cluster"]["certificate-authority"].as_str().unwrap(),
    ))
    .into();
    let server = Server { address: ([127, 0, 0, 1], 6443).into(), name: "127.0.0.1".into(), tls };
    (server, config["users"][0]["user"]["token"].as_str().unwrap().into())
});

/// Whether this is the long, measured form.
pub(crate) fn full() -> bool {
    setting("FULL", 0) == 1
}

pub(crate) fn request(method: &str, path: &str, body: &Value) -> http::Request<bytes::Bytes> {
    let media = if method == "PATCH" {
        if body.is_array() { "json-patch+json" } else { "merge-patch+json" }
    } else {
        "json"
    };
    let request = http::Request::builder().method(method).uri(path).header("host", "kubernetes");
    let request = request
        .header("authorization", format!("Bearer {}", API.1))
        .header("content-type", format!("application/{media}"));
    request.body(if body.is_null() { String::new() } else { body.to_string() }.into()).unwrap()
}

pub(crate) async fn call(method: &str, path: &str, body: Value) -> Reply {
    API.0.caller().send(request(method, path, &body)).await.unwrap()
}

pub(crate) async fn must(method: &str, path: &str, body: Value) -> Value {
    let reply = call(method, path, body).await;
    assert!(reply.status < 300, "{method} {path}: {}", reply.json);
    reply.json
}

pub(crate) async fn get(path: &str) -> Value {
    must("GET", path, Value::Null).await
}

pub(crate) fn kubectl(args: &str, input: &str) -> String {
    run("kubectl", &args.split_whitespace().collect::<Vec<_>>(), input).ok()
}

pub(crate) fn apply(manifests: &str) {
    kubectl("apply -f -", manifests);
}

pub(crate) fn config_maps(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/configmaps")
}

pub(crate) async fn create(namespace: &str, name: &str) -> Reply {
    call("POST", &config_maps(namespace), json!({"metadata": {"name": name}, "data": {"k": "v"}}))
        .await
}

pub(crate) async fn namespace(name: &str, labels: Value) {
    must("POST", "/api/v1/namespaces", json!({"metadata": {"name": name, "labels": labels}})).await;
    // Pods need it, and a control plane alone does not make it.
    call(
        "POST",
        &format!("/api/v1/namespaces/{name}/serviceaccounts"),
        json!({"metadata": {"name": "default"}}),
    )
    .await;
}

pub(crate) fn warnings(reply: &Reply) -> String {
    reply
        .headers
        .get_all("warning")
        .iter()
        .map(|warning| warning.to_str().unwrap().replace("\\\"", "\""))
        .collect()
}

pub(crate) fn message(reply: &Reply) -> &str {
    reply.json["message"].as_str().unwrap_or_default()
}

pub(crate) fn merged(mut base: Value, changes: &Value) -> Value {
    json_patch::merge(&mut base, changes);
    base
}

/// The audit events of one namespace.
pub(crate) fn audit_log(namespace: &str) -> String {
    let log = std::fs::read_to_string(format!(
        "{}/log/audit.log",
        std::env::var("MINICLUSTER_DIR").unwrap()
    ))
    .unwrap();
    log.split_inclusive('\n')
        .filter(|line| {
            line.ends_with('\n') && line.contains(&format!(r#""namespace":"{namespace}""#))
        })
        .collect()
}

/// The audit annotations of the last write of an object.
pub(crate) async fn audit_annotations(namespace: &str, name: &str) -> Value {
    let (path, mut found) =
        (format!("{}/log/audit.log", std::env::var("MINICLUSTER_DIR").unwrap()), None);
    let marker = format!(r#""namespace":"{namespace}","name":"{name}""#);
    eventually("the audit event", async || {
        let log = std::fs::read_to_string(&path).unwrap();
        found = log
            .lines()
            .rfind(|line| line.contains(&marker))
            .and_then(|line| serde_json::from_str::<Value>(line).ok());
        found.is_some()
    })
    .await;
    found.unwrap()["annotations"].take()
}

/// Applies a webhook configuration, and waits until the apiserver acts on it.
pub(crate) async fn register(kind: &str, name: &str, mut webhooks: Vec<Value>) {
    let sentinel = json!({"sentinel": fastrand::u64(..).to_string()});
    webhooks.push(json!({
        "name": "sentinel.example.com", "clientConfig": {"url": "https://127.0.0.1:1"}, "objectSelector": {"matchLabels": sentinel},
        "rules": [rule("", "configmaps")], "sideEffects": "None", "admissionReviewVersions": ["v1"],
    }));
    let kind = format!("{kind}WebhookConfiguration");
    let configuration = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "webhooks": webhooks});
    kubectl("apply --server-side -f -", &configuration.to_string());
    let (probe, path) = (
        json!({"metadata": {"name": "probe", "labels": sentinel}}),
        config_maps("default") + "?dryRun=All",
    );
    eventually("the configuration to take effect", async || {
        call("POST", &path, probe.clone()).await.status == 500
    })
    .await;
}

pub(crate) fn rule(group: &str, resource: &str) -> Value {
    json!({"operations": ["CREATE", "UPDATE"], "apiGroups": [group], "apiVersions": ["*"], "resources": [resource]})
}

/// A namespace whose Service leads to a scripted webhook and a proxy on this machine.
pub(crate) struct Site {
    pub(crate) name: &'static str,
    pub(crate) webhook: Webhook,
    pub(crate) proxy: Proxy,
}

impl Site {
    pub(crate) async fn new(name: &'static str, rules: &str) -> Self {
        namespace(name, json!({})).await;
        let service = json!({"metadata": {"name": "webhook"}, "spec": {"type": "ExternalName", "externalName": "localhost"}});
        must("POST", &format!("/api/v1/namespaces/{name}/services"), service).await;
        let mut plan = Plan::new(&format!("webhook.{name}.svc"));
        plan.upstream = ", warmUp: 0s".into();
        let webhook = Webhook::start(Some(plan.ca.issue(&format!("webhook.{name}.svc")).server()));
        Self { name, proxy: plan.start(&webhook, rules).await, webhook }
    }

    /// With the rules of one of `deploy/recipes`.
    pub(crate) async fn follow_recipe(&self, name: &str) {
        let recipe = read(&format!("deploy/recipes/{name}.yaml"));
        self.proxy.configure(&recipe[recipe.find("\nrules:").unwrap()..]).await;
    }

    /// A webhook for this namespace's ConfigMaps, through the proxy, with `changes` laid over it.
    pub(crate) fn entry(&self, changes: Value) -> Value {
        let service = json!({"namespace": self.name, "name": "webhook", "path": "/validate", "port": self.proxy.server.address.port()});
        let entry = json!({
            "name": "w.example.com", "clientConfig": {"service": service, "caBundle": base64(self.proxy.plan.ca.pem())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.name}}, "rules": [rule("", "configmaps")],
            "matchConditions": [{"name": "own", "expression": "!has(request.name) || request.name != 'kube-root-ca.crt'"}],
            "failurePolicy": "Fail", "timeoutSeconds": 10, "sideEffects": "None", "admissionReviewVersions": ["v1"],
        });
        merged(entry, &changes)
    }

    /// The same, around the proxy.
    pub(crate) fn direct_entry(&self, changes: Value) -> Value {
        merged(
            self.entry(changes),
            &json!({"clientConfig": {"service": {"port": self.webhook.port}}}),
        )
    }

    pub(crate) async fn register(&self, kind: &str, changes: Value) {
        register(kind, self.name, vec![self.entry(changes)]).await;
    }
}

/// Defines `PLURAL.example.com`, in v1 and v2, with any content.
pub(crate) fn define(plural: &str, kind: &str, conversion: Value) {
    let version = |name| json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}});
    let spec = json!({
        "group": "example.com", "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
        "versions": [version("v1"), version("v2")], "conversion": conversion,
    });
    let name = format!("{plural}.example.com");
    apply(&json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": name}, "spec": spec}).to_string());
    run("kubectl", &["wait", "--for=condition=Established", &format!("crd/{name}")], "");
}

/// Writers that create ConfigMaps, half of which the webhook must deny, so a skipped check shows.
pub(crate) fn writers(namespace: &str) -> Load {
    writers_ending(namespace, "")
}

/// The same, with this ending on each name.
pub(crate) fn writers_ending(namespace: &str, ending: &'static str) -> Load {
    let named = move |name: &str| json!({"metadata": {"name": format!("{name}-{}{ending}", fastrand::u64(..))}});
    writers_of(config_maps(namespace), ms(150), named)
}

/// The same for any kind. `object` is given how its name must start.
pub(crate) fn writers_of(
    path: String,
    gap: std::time::Duration,
    object: impl Fn(&str) -> Value + Clone + Send + 'static,
) -> Load {
    Load::of(8, gap, &API.0, move |mut caller| {
        let (path, denied) = (path.clone(), fastrand::bool());
        let body = object(if denied { "deny" } else { "fine" });
        async move {
            let outcome = match caller.send(request("POST", &path, &body)).await {
                Ok(reply)
                    if reply.status == if denied { 403 } else { 201 }
                        && warnings(&reply).is_empty() =>
                {
                    "ok".into()
                }
                Ok(reply) => format!("{} {} {}", reply.status, message(&reply), warnings(&reply)),
                Err(error) => error.to_string(),
            };
            (caller, outcome)
        }
    })
}

/// What became of the [`writers`]' calls that did not get the webhook's own verdict.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Harm {
    pub(crate) failed: Vec<String>,
    pub(crate) fell_back: usize,
    /// Admitted without a word, though the webhook's policy denies them.
    pub(crate) silent: usize,
}

impl Outcomes {
    pub(crate) fn harm(&self, what: &str) -> Harm {
        let mut harm = Harm::default();
        for (_, outcome) in self.bad() {
            match (outcome.starts_with("201"), outcome.contains("failopen: rule")) {
                (true, true) => harm.fell_back += 1,
                (true, false) => harm.silent += 1,
                (false, _) => harm.failed.push(outcome.clone()),
            }
        }
        let (calls, failed, Harm { fell_back, silent, .. }) =
            (self.0.len(), harm.failed.len(), &harm);
        println!(
            "figure: {what}: of {calls} writes {failed} failed, {fell_back} fell back, {silent} got in silently"
        );
        harm
    }
}

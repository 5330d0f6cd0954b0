//! The example's webhook as real pods, in a namespace of a test's own.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

/// With this rule a gap would show as a fallback, and not only as a failure.
pub(crate) const ALLOWING: &str = "rules: [{name: r, timeout: 3s, fallback: allow}]";

pub(crate) struct Installation {
    pub(crate) name: String,
    /// Without the proxy.
    pub(crate) manifests: String,
    pub(crate) ca: Ca,
    is_opa: bool,
}

impl Installation {
    /// Makes the namespace and the certificate. The webhook checks this namespace's ConfigMaps
    /// whose names end in a digit, which leaves out the proxy's own.
    pub(crate) async fn new(name: &str, replicas: u32) -> Self {
        namespace(
            name,
            json!({"checked": name, "pod-security.kubernetes.io/enforce": "restricted"}),
        )
        .await;
        let ca = Ca::new();
        let conditions = "    matchConditions: [{name: digit, expression: \"request.name.matches('[0-9]$')\"}]\n    failurePolicy";
        let manifests = read("deploy/example/webhook.yaml")
            .replace("failopen-demo: checked", &format!("checked: {name}"))
            .replace("failopen-demo", name)
            .replace("replicas: 2", &format!("replicas: {replicas}"))
            .replace("      automountServiceAccountToken: false\n", "")
            .replace("- --listen=:9443", "- --listen=:9443\n            - --control=:9080")
            .replace("    failurePolicy", conditions)
            .replace(
                "    clientConfig:",
                &format!("    clientConfig:\n      caBundle: {}", base64(ca.pem())),
            );
        let installation = Self { name: name.into(), manifests, ca, is_opa: false };
        installation.issue(&installation.ca).await;
        installation
    }

    /// Changes the first object of this kind in the manifests.
    pub(crate) fn edit(&mut self, kind: &str, change: impl FnOnce(&mut Value)) {
        let mut objects = documents(&self.manifests);
        change(objects.iter_mut().find(|object| object["kind"] == kind).unwrap());
        self.manifests = objects.iter().map(|object| format!("---\n{object}\n")).collect();
    }

    pub(crate) fn edit_container(&mut self, changes: Value) {
        self.edit("Deployment", |it| {
            json_patch::merge(&mut it["spec"]["template"]["spec"]["containers"][0], &changes)
        });
    }

    pub(crate) fn add_flag(&mut self, flag: &str) {
        self.manifests = self.manifests.replacen(
            "- --control=:9080",
            &format!("- --control=:9080\n            - {flag}"),
            1,
        );
    }

    /// Gives the webhook HTTP readiness and liveness probes.
    pub(crate) fn add_probes(&mut self) {
        let [ready, live] = if self.is_opa { ["/health"; 2] } else { ["/readyz", "/"] };
        let probe = |path, period| json!({"tcpSocket": null, "httpGet": {"port": 9080, "path": path}, "periodSeconds": period, "timeoutSeconds": 2});
        self.edit_container(
            json!({"readinessProbe": probe(ready, 2), "livenessProbe": probe(live, 5)}),
        );
    }

    /// Puts Open Policy Agent in the demo webhook's place, with the same policy.
    pub(crate) async fn use_opa(&mut self) {
        self.is_opa = true;
        let policy = json!({"metadata": {"name": "policy"}, "data": {"main.rego": read("tests/cluster/policy.rego")}});
        must("POST", &self.core("configmaps"), policy).await;
        let args = "run --server --addr=:9443 --diagnostic-addr=http://:9080 --skip-version-check --log-level=error \
            --tls-cert-file=/tls/tls.crt --tls-private-key-file=/tls/tls.key /policy/main.rego";
        let mounts = json!([{"name": "tls", "mountPath": "/tls"}, {"name": "policy", "mountPath": "/policy"}]);
        self.edit_container(json!({"image": "opa:local", "args": args.split(' ').collect::<Vec<_>>(), "volumeMounts": mounts, "resources": {"limits": {"memory": "1Gi"}}, "securityContext": {"runAsUser": 65532}}));
        self.edit("Deployment", |it| {
            let volumes = it["spec"]["template"]["spec"]["volumes"].as_array_mut().unwrap();
            volumes.push(json!({"name": "policy", "configMap": {"name": "policy"}}));
        });
        self.edit("ValidatingWebhookConfiguration", |it| {
            it["webhooks"][0]["clientConfig"]["service"]["path"] = "/".into()
        });
    }

    /// Puts the webhook, which is running, before every write of the cluster.
    pub(crate) async fn take_every_write(&self) {
        let all = json!([{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}]);
        for (field, value) in
            [("matchConditions", json!([])), ("namespaceSelector", json!({})), ("rules", all)]
        {
            self.set_webhook(field, value).await;
        }
    }

    /// Adds a second entry for names that end in `-steady`, whose connections nothing renews.
    pub(crate) fn add_steady_entry(&mut self) {
        self.edit("ValidatingWebhookConfiguration", |it| {
            let steady = json!({
                "name": "steady.example.com", "clientConfig": {"service": {"path": "/validate-steady"}},
                "matchConditions": [{"name": "steady", "expression": "request.name.endsWith('-steady')"}],
            });
            let webhooks = it["webhooks"].as_array_mut().unwrap();
            webhooks.push(merged(webhooks[0].clone(), &steady));
        });
    }

    pub(crate) fn core(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.name)
    }

    pub(crate) fn configuration(&self) -> String {
        format!(
            "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/{}",
            self.name
        )
    }

    pub(crate) async fn store(&self, secret: &str, ca: &Ca, leaf: &Leaf) {
        let data = json!({"tls.crt": base64(&leaf.cert), "tls.key": base64(&leaf.key), "ca.crt": base64(ca.pem())});
        let body = json!({"metadata": {"name": secret}, "data": data});
        if call("PUT", &self.core(&format!("secrets/{secret}")), body.clone()).await.status == 404 {
            must("POST", &self.core("secrets"), body).await;
        }
    }

    /// Puts a new certificate from `ca` into the webhook's Secret.
    pub(crate) async fn issue(&self, ca: &Ca) -> Leaf {
        let leaf = ca.issue(&format!("webhook.{}.svc", self.name));
        self.store("webhook-server-cert", ca, &leaf).await;
        leaf
    }

    pub(crate) async fn set_webhook(&self, field: &str, value: Value) {
        must(
            "PATCH",
            &self.configuration(),
            json!([{"op": "add", "path": format!("/webhooks/0/{field}"), "value": value}]),
        )
        .await;
    }

    /// With no standby, unless `flags` ask for one.
    pub(crate) fn injected(&self, flags: &str, config: &str) -> String {
        let flags =
            if flags.contains("--standby") { flags.into() } else { format!("{flags} --standby=0") };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, config).unwrap();
        let command =
            format!("inject --image failopen:local --config {} {flags} -", file.path().display());
        failopen(&command.split_whitespace().collect::<Vec<_>>(), &self.manifests).ok()
    }

    /// Applies manifests, and waits for the pods and for the webhook's verdicts.
    pub(crate) async fn install(&self, manifests: &str) {
        apply(manifests);
        self.settle("webhook").await;
        self.until_verdicts().await;
    }

    pub(crate) async fn until_verdicts(&self) {
        let denied = async |_| {
            create(&self.name, "deny-1").await.json["message"]
                .to_string()
                .contains("names may not start")
        };
        let mut in_a_row = 0;
        eventually("verdicts", async || {
            in_a_row = if futures_util::future::join_all((0..8).map(denied)).await.contains(&false)
            {
                0
            } else {
                in_a_row + 1
            };
            sleep(ms(200)).await;
            in_a_row == 5
        })
        .await;
    }

    pub(crate) fn kubectl(&self, args: &str) -> String {
        kubectl(&format!("-n {} {args}", self.name), "")
    }

    pub(crate) async fn pods(&self, deployment: &str) -> Vec<Value> {
        let label = match deployment {
            "webhook" => "app=webhook,!failopen/standby",
            "webhook-standby" => "failopen/standby",
            _ => "app.kubernetes.io/name=failopen",
        };
        get(&self.core(&format!("pods?labelSelector={label}"))).await["items"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Waits for a rollout, and for the last old pod to be gone.
    pub(crate) async fn settle(&self, deployment: &str) {
        self.kubectl(&format!("rollout status deployment/{deployment} --timeout=180s"));
        eventually("old pods to go", async || {
            self.pods(deployment)
                .await
                .iter()
                .all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        })
        .await;
    }

    pub(crate) async fn evict_one(&self, deployment: &str) {
        let pod = name(&self.pods(deployment).await[0]).to_owned();
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let path = self.core(&format!("pods/{pod}/eviction"));
        eventually("the eviction", async || {
            call("POST", &path, eviction.clone()).await.status == 201
        })
        .await;
        self.settle(deployment).await;
    }

    /// Waits until this many of a Deployment's pods are ready.
    pub(crate) async fn until_ready(&self, deployment: &str, count: usize) {
        eventually(&format!("{count} ready in {deployment}"), async || {
            self.pods(deployment).await.iter().filter(|pod| is_ready(pod)).count() == count
        })
        .await;
    }

    /// The kubelet takes up to 90 s to update a volume, unless the pod changes.
    pub(crate) fn hurry_volumes(&self) {
        self.kubectl(&format!("annotate pods --all --overwrite poke={}", fastrand::u64(..)));
    }

    /// The apiserver keeps a pool for each path, so a new path means new connections. OPA serves
    /// one path only, and a comment in the caBundle does the same.
    pub(crate) fn force_connections(&self) -> Load {
        self.force_connections_by(self.is_opa.then(|| self.ca.pem()))
    }

    pub(crate) fn force_connections_by(&self, bundle: Option<String>) -> Load {
        let configuration = self.configuration();
        Load::of(1, ms(250), &API.0, move |mut caller| {
            let (field, value) = match &bundle {
                Some(bundle) => ("caBundle", base64(format!("{bundle}# {}\n", fastrand::u32(..)))),
                None => ("service/path", format!("/validate-{}", fastrand::u32(..))),
            };
            let patch = json!([{"op": "add", "path": format!("/webhooks/0/clientConfig/{field}"), "value": value}]);
            let request = request("PATCH", &configuration, &patch);
            async move {
                let status = caller.send(request).await.unwrap().status;
                (caller, if status == 200 { "ok".into() } else { status.to_string() })
            }
        })
    }
}

impl Drop for Installation {
    /// Frees the node for the other tests.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                run(
                    "kubectl",
                    &[
                        "-n",
                        &self.name,
                        "logs",
                        "-l",
                        "app",
                        "--all-containers",
                        "--prefix",
                        "--tail=8"
                    ],
                    ""
                )
                .out
            );
            eprintln!(
                "{}",
                run("kubectl", &["-n", &self.name, "get", "pods", "-o", "wide"], "").out
            );
        }
        run("kubectl", &["delete", "validatingwebhookconfiguration", &self.name], "");
        run("kubectl", &["-n", &self.name, "delete", "deployments", "--all", "--wait=false"], "");
    }
}

pub(crate) fn address(pod: &Value, port: u16) -> SocketAddr {
    SocketAddr::new(pod["status"]["podIP"].as_str().unwrap().parse().unwrap(), port)
}

pub(crate) fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

pub(crate) fn is_ready(pod: &Value) -> bool {
    let conditions = pod["status"]["conditions"].as_array();
    conditions.into_iter().flatten().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// Signals the webhook's process in each of `pods`, and not the proxy's.
pub(crate) fn signal(pods: &[Value], signal: &str) {
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let file = |name| std::fs::read_to_string(process.path().join(name)).unwrap_or_default();
        let is_in = |pod: &Value| file("cgroup").contains(pod["metadata"]["uid"].as_str().unwrap());
        if file("cmdline").contains("/tls/tls.key") && pods.iter().any(is_in) {
            run("sh", &["-c", &format!("kill -{signal} {}", process.file_name().display())], "");
        }
    }
}

pub(crate) async fn set_fault(pod: &Value, fault: &str) {
    assert_eq!(plain(address(pod, 9080), &format!("POST /?fault={fault}")).await.unwrap().0, 200);
}

/// In the long form, the same run without the proxy. It gets a thread, since kubectl blocks.
pub(crate) fn baseline(run: impl AsyncFnOnce() + Send + 'static) -> tokio::task::JoinHandle<()> {
    tokio::task::spawn_blocking(|| {
        if full() {
            tokio::runtime::Handle::current().block_on(run());
        }
    })
}

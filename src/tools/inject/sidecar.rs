//! The proxy's container and volumes. `deploy/component` must say the same; a test compares them.

use std::path::Path;

use serde_json::{Value, json};

use super::args::Args;
use super::certificate::Certificate;
use super::discover;
use super::names::NAME;
use super::tree::{self, list, push, slot};
use crate::config::value::Size;
use crate::config::{Config, KEY};

pub(super) const CONFIG_VOLUME: &str = "failopen-config";
pub(super) const TLS_VOLUME: &str = "failopen-tls";
pub(super) const CLIENT_VOLUME: &str = "failopen-client";
pub(super) const TOKEN_VOLUME: &str = "failopen-token";
const TLS_FOLDER: &str = "/etc/failopen/tls";
pub(super) const CLIENT_FOLDER: &str = "/etc/failopen/client";
const FILES: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];

/// What a sidecar and its standby have in common.
pub(super) struct Proxy<'a> {
    pub(super) args: &'a Args,
    pub(super) image: &'a str,
    /// The Service's name.
    pub(super) service: &'a str,
    pub(super) config_map: &'a str,
    /// The webhook's own.
    pub(super) workload: &'a Value,
    pub(super) certificate: &'a Certificate,
    /// A ResourceQuota may reject a container that has no CPU limit.
    pub(super) needs_cpu_limit: bool,
}

/// Whether a CPU limit seems to be required: every container in the pod has one, or a ResourceQuota
/// covers `limits.cpu`.
pub(super) fn needs_cpu_limit(pod: &Value, objects: &[Value]) -> bool {
    list(&pod["containers"]).iter().all(|it| !it["resources"]["limits"]["cpu"].is_null())
        || objects
            .iter()
            .any(|it| it["kind"] == "ResourceQuota" && !it["spec"]["hard"]["limits.cpu"].is_null())
}

/// In seconds: `shutdown.timeout` for the drain, plus 10 for the webhook's own shutdown.
pub(super) fn grace_period(config: &Config) -> u64 {
    config.shutdown.timeout.0.as_secs() + 10
}

impl Proxy<'_> {
    /// The proxy's container. It has no startup probe: a probe that waited for the certificate
    /// would block the start of a webhook that generates that certificate.
    pub(super) fn container(&self, config: &Config, native: bool, pod: &Value) -> Value {
        let admin = config.admin.port;
        let mut mounts = vec![
            json!({"name": CONFIG_VOLUME, "mountPath": "/etc/failopen/config", "readOnly": true}),
        ];
        mounts.extend(
            (!mounted_files(config).is_empty())
                .then(|| json!({"name": TLS_VOLUME, "mountPath": TLS_FOLDER, "readOnly": true})),
        );
        mounts.extend(
            self.args.client_secret().map(
                |_| json!({"name": CLIENT_VOLUME, "mountPath": CLIENT_FOLDER, "readOnly": true}),
            ),
        );
        let field =
            |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let server_name = self
            .args
            .server_name
            .clone()
            .unwrap_or(format!("{}.$(FAILOPEN_POD_NAMESPACE).svc", self.service));
        let mut container = json!({
            "name": NAME,
            "image": self.image,
            "args": ["serve", "--config", format!("/etc/failopen/config/{KEY}")],
            "env": [
                field("FAILOPEN_POD_IP", "status.podIP"),
                field("FAILOPEN_POD_NAME", "metadata.name"),
                field("FAILOPEN_POD_NAMESPACE", "metadata.namespace"),
                {"name": "FAILOPEN_SERVER_NAME", "value": server_name},
            ],
            "ports": [{"name": "failopen-admin", "containerPort": admin}],
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": admin}, "periodSeconds": 2, "timeoutSeconds": 2},
            "livenessProbe": {"httpGet": {"path": "/healthz", "port": admin}, "timeoutSeconds": 5, "failureThreshold": 6},
            "resources": {
                "requests": {"cpu": "20m", "memory": "32Mi"},
                "limits": {"memory": format!("{}Mi", config.limits.buffer_bytes.0.div_ceil(1 << 20) + 128)},
            },
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true,
                "runAsNonRoot": true,
            },
            "volumeMounts": mounts,
        });
        if config.upstream.replicas.as_ref().is_some_and(|replicas| replicas.is_implied) {
            push(&mut container, "env", json!({"name": "FAILOPEN_SERVICE", "value": self.service}));
        }
        let account = discover::account_name(tree::pod(self.workload));
        for (name, value) in [("WORKLOAD", tree::name(self.workload)), ("ACCOUNT", account)] {
            push(
                &mut container,
                "env",
                json!({"name": format!("FAILOPEN_{name}"), "value": value}),
            );
        }
        let cpu_limit = self.needs_cpu_limit.then(|| "limits.cpu=1".to_owned());
        for entry in cpu_limit.iter().chain(self.args.resources.iter().flatten()) {
            if let Some((key, quantity)) = entry.split_once('=') {
                *slot(&mut container["resources"], &key.split('.').collect::<Vec<_>>()) =
                    json!(quantity);
            }
        }
        // The apiserver refuses a request above its limit.
        for key in ["cpu", "memory"] {
            let [request, limit] =
                ["requests", "limits"].map(|kind| container["resources"][kind][key].clone());
            if amount(&limit).is_some_and(|limit| amount(&request) > Some(limit)) {
                container["resources"]["limits"][key] = request;
            }
        }
        // OpenShift's older constraints refuse any profile, and Pod Security asks for one only where the
        // webhook has it too.
        let has_profile = |it: &Value| !it["securityContext"]["seccompProfile"].is_null();
        if has_profile(pod) || list(&pod["containers"]).iter().any(has_profile) {
            container["securityContext"]["seccompProfile"] = json!({"type": "RuntimeDefault"});
        }
        // Set a user only if the pod would run as root, since OpenShift rejects a fixed UID.
        // Otherwise the pod's or the image's user applies.
        if pod["securityContext"]["runAsUser"] == 0 {
            container["securityContext"]["runAsUser"] = json!(65532);
        }
        // A native sidecar gets SIGTERM only after the webhook has exited, so a preStop hook must
        // start its drain. An ordinary container gets SIGTERM at once.
        if native {
            container["restartPolicy"] = json!("Always");
            let drain = json!([
                "/usr/local/bin/failopen",
                "drain",
                "--admin",
                format!("127.0.0.1:{admin}")
            ]);
            container["lifecycle"] = json!({"preStop": {"exec": {"command": drain}}});
        }
        container
    }

    pub(super) fn volumes(&self, config: &Config) -> Vec<Value> {
        let Self { certificate, config_map, .. } = self;
        let key = |file| match (file, &certificate.keys) {
            ("tls.crt", Some([key, _])) | ("tls.key", Some([_, key])) => key.as_str(),
            _ => file,
        };
        let items: Vec<Value> = mounted_files(config)
            .into_iter()
            .map(|file| json!({"key": key(file), "path": file}))
            .collect();
        // The volume is optional, since the webhook may create or fill the Secret after it starts.
        let pair = json!({"name": TLS_VOLUME, "secret": {"secretName": certificate.secret, "optional": true, "items": items}});
        let mut volumes = vec![json!({"name": CONFIG_VOLUME, "configMap": {"name": config_map}})];
        volumes.extend((!items.is_empty()).then_some(pair));
        volumes.extend(self.args.client_secret().map(|name| {
            let items = FILES.map(|file| json!({"key": file, "path": file}));
            json!({"name": CLIENT_VOLUME, "secret": {"secretName": name, "items": items}})
        }));
        volumes
    }

    /// The `imagePullSecrets` to add to the pod, which already lists `theirs`. A pod that lists any
    /// no longer inherits those of its ServiceAccount, so those are added too.
    pub(super) fn missing_pull_secrets(
        &self,
        theirs: &Value,
        account: Option<&Value>,
    ) -> Vec<Value> {
        let Some(given) = &self.args.image_pull_secret else { return Vec::new() };
        let inherited = match account {
            Some(account) if list(theirs).is_empty() => list(&account["imagePullSecrets"]),
            _ => &[],
        };
        let mut missing = inherited.to_vec();
        for secret in given.iter().map(|name| json!({"name": name})) {
            if !list(theirs).contains(&secret) && !missing.contains(&secret) {
                missing.push(secret);
            }
        }
        missing
    }
}

/// For a pod that mounts no API token: the volume that Kubernetes would have added, and its mount.
/// Only the proxy gets it.
pub(super) fn token() -> [Value; 2] {
    let sources = json!([
        {"serviceAccountToken": {"path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
    ]);
    let folder = "/var/run/secrets/kubernetes.io/serviceaccount";
    [
        json!({"name": TOKEN_VOLUME, "projected": {"sources": sources}}),
        json!({"name": TOKEN_VOLUME, "mountPath": folder, "readOnly": true}),
    ]
}

/// The files to mount from the Secret: the pair unless it is watched, and any that the
/// configuration names, such as `ca.crt`. Never the whole Secret, which may hold the CA's private
/// key.
fn mounted_files(config: &Config) -> Vec<&'static str> {
    let is_named =
        |file: &str| config.other_files().any(|(_, path)| path == Path::new(TLS_FOLDER).join(file));
    FILES
        .into_iter()
        .filter(|file| is_named(file) || (*file != "ca.crt" && config.tls.secret.is_none()))
        .collect()
}

/// Whether the container has a file at `path`.
pub(super) fn has_file(config: &Config, args: &Args, path: &Path) -> bool {
    path.starts_with("/var/run/secrets")
        || (args.client_secret().is_some()
            && FILES.iter().any(|file| path == Path::new(CLIENT_FOLDER).join(file)))
        || mounted_files(config).iter().any(|file| path == Path::new(TLS_FOLDER).join(file))
}

/// A quantity in thousandths.
fn amount(quantity: &Value) -> Option<f64> {
    let text = quantity.as_str()?;
    let whole = || text.parse().ok().or(text.parse().ok().map(|Size(bytes)| bytes as f64));
    text.strip_suffix('m')
        .map_or_else(|| Some(1000.0 * whole()?), |thousandths| thousandths.parse().ok())
}

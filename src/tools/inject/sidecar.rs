//! The proxy's container and volumes. `deploy/component` must say the same; a test compares them.

use std::path::Path;

use serde_json::{Value, json};

use super::NAME;
use super::discover::Certificate;
use crate::config::{Config, KEY};

pub(super) const CONFIG_VOLUME: &str = "failopen-config";
pub(super) const TLS_VOLUME: &str = "failopen-tls";
const TLS_FOLDER: &str = "/etc/failopen/tls";

/// The drain, and then 10 s for the webhook's own shutdown.
pub(super) fn grace_period(config: &Config) -> u64 {
    config.shutdown.timeout.0.as_secs() + 10
}

/// It has no startup probe: one that waited for a certificate would hold up a webhook that makes its own.
pub(super) fn container(config: &Config, image: &str, native: bool, pod: &Value) -> Value {
    let admin = config.admin.port;
    let mut mounts =
        vec![json!({"name": CONFIG_VOLUME, "mountPath": "/etc/failopen/config", "readOnly": true})];
    mounts.extend(
        (!mounted_files(config).is_empty())
            .then(|| json!({"name": TLS_VOLUME, "mountPath": TLS_FOLDER, "readOnly": true})),
    );
    let mut container = json!({
        "name": NAME,
        "image": image,
        "args": ["serve", "--config", format!("/etc/failopen/config/{KEY}")],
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
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": mounts,
    });
    if pod["securityContext"]["runAsUser"].as_u64().is_none_or(|user| user == 0) {
        container["securityContext"]["runAsUser"] = json!(65532);
    }
    // An ordinary container gets its SIGTERM at once. A native sidecar's comes only after the webhook has gone.
    if native {
        container["restartPolicy"] = json!("Always");
        let drain =
            json!(["/usr/local/bin/failopen", "drain", "--admin", format!("127.0.0.1:{admin}")]);
        container["lifecycle"] = json!({"preStop": {"exec": {"command": drain}}});
    }
    container
}

pub(super) fn volumes(config: &Config, config_map: &str, certificate: &Certificate) -> Vec<Value> {
    let key = |file| match file {
        "tls.crt" => certificate.cert_key.as_str(),
        "tls.key" => certificate.key_key.as_str(),
        other => other,
    };
    let items: Vec<Value> = mounted_files(config)
        .into_iter()
        .map(|file| json!({"key": key(file), "path": file}))
        .collect();
    // Optional, since the webhook may be the one that fills it.
    let pair = json!({"name": TLS_VOLUME, "secret": {"secretName": certificate.secret, "optional": true, "items": items}});
    let mut volumes = vec![json!({"name": CONFIG_VOLUME, "configMap": {"name": config_map}})];
    volumes.extend((!items.is_empty()).then_some(pair));
    volumes
}

/// The leaf pair, and `ca.crt` if the configuration names it. Never all: the Secret may hold the CA's key.
fn mounted_files(config: &Config) -> Vec<&'static str> {
    let is_named =
        |file: &str| config.other_files().any(|(_, path)| path == Path::new(TLS_FOLDER).join(file));
    ["tls.crt", "tls.key", "ca.crt"]
        .into_iter()
        .filter(|file| is_named(file) || (*file != "ca.crt" && config.tls.secret.is_none()))
        .collect()
}

/// Whether the container has a file at `path`.
pub(super) fn has_file(config: &Config, path: &Path) -> bool {
    path.starts_with("/var/run/secrets")
        || mounted_files(config).iter().any(|file| path == Path::new(TLS_FOLDER).join(file))
}

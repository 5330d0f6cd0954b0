//! The configuration that goes into the injected ConfigMap.

use std::path::Path;

use serde_json::{Value, json};

use super::discover::Certificate;
use super::stream::to_yaml;
use super::{Args, sidecar};
use crate::cli::{Error, io};
use crate::config::Config;
use crate::config::document::Source;

/// The configuration and its text. A whole one is kept as written; a partial one is completed.
pub(super) fn for_pod(
    pod: &Value,
    webhook_port: u16,
    certificate: &Certificate,
    args: &Args,
) -> Result<(Config, String), Error> {
    // Ports hide in arguments and probes as well as in `ports`.
    let pod_text = pod.to_string();
    let is_free = |port: &u16| {
        *port != webhook_port
            && !pod_text.split(|c: char| !c.is_ascii_digit()).any(|n| n == port.to_string())
    };
    let mut free = (9543..u16::MAX).filter(is_free).map(|port| format!(":{port}"));
    let mut generated = json!({"version": 1, "listen": free.next(), "admin": free.next(), "upstream": {"url": format!("https://127.0.0.1:{webhook_port}")}});
    if args.watch_secret {
        generated["tls"] = json!({"secret": {"name": certificate.secret, "certKey": certificate.cert_key, "keyKey": certificate.key_key}});
    }
    let (config, text) = match &args.config {
        None => {
            let text = to_yaml(&generated)?
                + "# Without rules the proxy changes no answer. Edits here take effect live.\nrules: []\n";
            (Config::parse("the generated configuration", text.as_bytes())?.0, text)
        }
        Some(path) => given(path, generated)?,
    };
    let (url, defaults) = (&config.upstream.url, crate::config::Tls::default());
    let mend = |field: &str, remedy: String| Err(format!("--config: {field}: {remedy}").into());
    for (field, address) in [("listen", config.listen), ("admin", config.admin)] {
        if address.port == 0 || !is_free(&address.port) {
            return mend(
                field,
                format!("the pod cannot use port {}; choose another", address.port),
            );
        } else if address.host.is_some_and(|host| !host.is_unspecified()) {
            return mend(
                field,
                format!("it must be reachable from outside the pod; write \":{}\"", address.port),
            );
        }
    }
    if !url.is_loopback() || url.port != webhook_port {
        return mend(
            "upstream.url",
            format!("the webhook is at https://127.0.0.1:{webhook_port}; write that"),
        );
    } else if config.tls.secret.is_none() && args.watch_secret {
        return mend(
            "tls.secret",
            "--watch-secret needs it; add it, or leave `upstream` out to have it filled in".into(),
        );
    } else if (&config.tls.cert_file, &config.tls.key_file)
        != (&defaults.cert_file, &defaults.key_file)
    {
        return mend(
            "tls.certFile",
            "the pair is mounted at the default paths; remove certFile and keyFile".into(),
        );
    }
    if let Some((field, _)) =
        config.other_files().find(|(_, path)| !sidecar::has_file(&config, path))
    {
        return mend(field, "the sidecar would not have this file; it can have tls.crt, tls.key and ca.crt of the Secret, in /etc/failopen/tls".into());
    }
    Ok((config, text))
}

fn given(path: &Path, mut generated: Value) -> Result<(Config, String), Error> {
    let (name, bytes) = io::read(path)?;
    let source = Source::new(&name, &bytes)?;
    let documents = source.documents()?;
    let [document] = &documents[..] else { return io::one_config(&name, &bytes) };
    let partial = &document.value;
    if partial.get("kind").is_some()
        || !partial["upstream"]["url"].is_null()
        || !partial.is_object()
    {
        return io::one_config(&name, &bytes);
    }
    // Where it only lacks whole sections, they go below its text: its comments and line numbers hold.
    let mut lacking = generated.clone();
    if let Some(sections) = lacking.as_object_mut() {
        sections.retain(|key, _| partial.get(key).is_none());
    }
    let appended = format!("{}\n{}", source.text.trim_end(), to_yaml(&lacking)?);
    let appends =
        Source::new(&name, appended.as_bytes())?.documents().is_ok_and(|all| all.len() == 1);
    let overlaps =
        ["upstream", "tls"].iter().any(|key| partial.get(key).and(generated.get(key)).is_some());
    json_patch::merge(&mut generated, partial);
    let text = if appends && !overlaps { appended } else { to_yaml(&generated)? };
    Ok((Config::parse(&name, text.as_bytes())?.0, text))
}

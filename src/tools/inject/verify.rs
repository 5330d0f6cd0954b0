//! Refuses an injection if the manifests show that it cannot work.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use super::args::Args;
use super::certificate::{Certificate, entries};
use super::discover::Target;
use super::stream::Stream;
use super::tree::{self, pod, text};
use super::{callers, clues};
use crate::config::Config;
use crate::net::tls::{Pair, Trust};
use crate::tools::fit::{self, Entry, MUTATE_ON_VALIDATING};

/// Checks the pair as the apiserver will, if the Secret is in the stream and has been filled.
pub(super) fn pair(
    stream: &Stream,
    service: &Value,
    certificate: &Certificate,
    args: &Args,
) -> Result<(), String> {
    let name = &certificate.secret;
    let is_it = |it: &&Value| {
        it["kind"] == "Secret"
            && tree::name(it) == name
            && tree::same_namespace(tree::namespace(it), tree::namespace(service))
    };
    let secret = stream.objects.iter().find(is_it).unwrap_or(&Value::Null);
    let content = |key: &str| match secret["stringData"][key].as_str() {
        Some(text) => text.as_bytes().to_vec(),
        None => STANDARD.decode(text(&secret["data"][key])).unwrap_or_default(),
    };
    let has = entries(secret);
    if has.iter().all(|key| content(key).is_empty()) {
        return match args.is_live {
            true => Err(format!(
                "Secret/{name} does not exist or is empty; name the one with the webhook's certificate with --secret"
            )),
            false => Ok(()),
        };
    }
    let keys = certificate.keys.clone().unwrap_or(["tls.crt", "tls.key"].map(Into::into));
    if let Some(missing) = keys.iter().find(|key| !has.contains(&key.as_str())) {
        return Err(format!(
            "Secret/{name} has no key {missing} (it has {}); name the right keys with --cert-key and --key-key",
            has.join(", ")
        ));
    }
    let [cert, key] = keys.each_ref().map(|key| content(key));
    // A chart may ship a placeholder for its webhook to replace.
    if !args.is_live && !String::from_utf8_lossy(&cert).contains("-----BEGIN") {
        return Ok(());
    }
    let it = format!("Secret/{name} ({})", keys.join(", "));
    let chain = Pair::from_pem(&cert, &key).map_err(|error| format!("{it}: {error}"))?.chain;
    let own =
        Some(tree::namespace(service)).filter(|it| !it.is_empty()).or(args.namespace.as_deref());
    let host = args
        .server_name
        .clone()
        .or(own.map(|namespace| format!("{}.{namespace}.svc", tree::name(service))));
    let check_name = |host: Option<String>| {
        let name = host.and_then(|host| host.try_into().ok());
        chain.check_name(name.as_ref()).map_err(|error| format!("{it}: {error}, with --secret"))
    };
    check_name(host)?;
    for webhook in callers::webhooks(stream, service) {
        let (client, called) = (&webhook["clientConfig"], &webhook["clientConfig"]["service"]);
        let host = format!("{}.{}.svc", text(&called["name"]), text(&called["namespace"]));
        check_name(Some(host))?;
        let trust = STANDARD
            .decode(text(&client["caBundle"]))
            .ok()
            .and_then(|pem| Trust::from_pem(&pem).ok());
        if trust.is_some_and(|trust| !trust.accepts(&chain)) {
            return Err(format!(
                "the caBundle of {} does not trust the certificate in {it}, or the certificate has expired; name the right Secret with --secret, or renew it",
                text(&webhook["name"])
            ));
        }
    }
    Ok(())
}

/// Fails if the webhook seems to require a client certificate and the proxy has none. The proxy
/// terminates the apiserver's TLS connection, so it cannot pass on the apiserver's certificate.
pub(super) fn client_certificate(
    stream: &Stream,
    target: &Target,
    config: &Config,
    args: &Args,
) -> Result<(), String> {
    let workload = &stream.objects[target.workload];
    let settings =
        clues::settings(stream, workload, &pod(workload)["containers"][target.container]);
    let asks = |it: &&clues::Setting| {
        it.name_has(&["client"])
            && it.name_has(&["ca"])
            && !it.name_has(&["requestheader", "metrics", "etcd", "kubelet"])
            && !it.value.is_empty()
    };
    match settings.iter().find(asks) {
        Some(setting)
            if config.upstream.client_cert_file.is_none() && args.client_secret.is_none() =>
        {
            Err(format!(
                "judging by its {}, the webhook wants a client certificate, which the proxy lacks. Name a Secret that has one (tls.crt, tls.key) and the callers' CA (ca.crt) with --client-secret, or give --client-secret=none if it works without",
                setting.name
            ))
        }
        _ => Ok(()),
    }
}

/// Checks the rules against each webhook that calls `service`, and returns warnings. A patch on a
/// validating webhook is an error.
pub(super) fn rules(
    stream: &Stream,
    service: &Value,
    config: &Config,
) -> Result<Vec<String>, String> {
    let mut warnings = Vec::new();
    for (configuration, webhook) in callers::callers(stream, service) {
        let entry = Entry {
            path: webhook["clientConfig"]["service"]["path"].as_str(),
            timeout_seconds: webhook["timeoutSeconds"].as_u64(),
            is_mutating: configuration["kind"] == "MutatingWebhookConfiguration",
        };
        for mismatch in fit::mismatches(config, &entry) {
            let line = format!(
                "webhook {}: {}; {}",
                text(&webhook["name"]),
                mismatch.problem,
                mismatch.fix
            );
            if mismatch.check == MUTATE_ON_VALIDATING {
                return Err(format!("--config: {line}"));
            }
            warnings.push(format!("warning: {line}"));
        }
    }
    Ok(warnings)
}

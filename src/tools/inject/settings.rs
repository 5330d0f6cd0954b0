//! The configuration that goes into the injected ConfigMap.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::args::{Args, Job};
use super::certificate::Certificate;
use super::discover::Target;
use super::stream::to_yaml;
use super::tree::{set_or_remove, slot};
use super::{listen, probe, sidecar};
use crate::config::Config;
use crate::config::document::Source;
use crate::tools::{Error, input};

/// The settings that follow from the webhook, and so change with it.
const DERIVED: [[&str; 2]; 4] =
    [["upstream", "url"], ["upstream", "readiness"], ["tls", "secret"], ["tls", "trustedBy"]];
const OVERWRITTEN: &str = "# Edits here are LOST at the next helm upgrade or apply. Keep rules in a file, for inject --config.\n";

/// Builds the proxy's configuration, checks it against the pod, and returns it with its text and
/// the settings that follow from the webhook. `own`
/// is the name and content of the user's file. `trusted_by` lists the webhook configurations that
/// call the Service.
pub(super) fn for_pod(
    pod: &Value,
    target: &Target,
    own: Option<&(String, Vec<u8>)>,
    (certificate, trusted_by): (&Certificate, &[String]),
    args: &Args,
) -> Result<(Config, String, Value), Error> {
    let webhook_port = target.port;
    let taken = listen::taken(pod, webhook_port);
    let is_free = |port: &u16| !taken.contains(port);
    let listen = args.earlier_port.into_iter().chain(listen::candidates(pod)).find(is_free);
    let admin = (listen::USUAL + 1..u16::MAX).find(|port| is_free(port) && Some(*port) != listen);
    let [listen, admin] = [listen, admin].map(|port| port.map(|port| format!(":{port}")));
    let mut generated = json!({"version": 1, "listen": listen, "admin": admin, "upstream": {"url": format!("https://127.0.0.1:{webhook_port}")}});
    let readiness = probe::readiness(&pod["containers"][target.container], webhook_port);
    set_or_remove(&mut generated["upstream"], "readiness", &readiness.unwrap_or_default());
    if certificate.is_watched {
        generated["tls"] = json!({"secret": {"name": certificate.secret}});
        for (field, key) in ["certKey", "keyKey"].into_iter().zip(certificate.keys.iter().flatten())
        {
            generated["tls"]["secret"][field] = json!(key);
        }
    }
    // A new CA may reach the Secret before the caBundle. `trustedBy` makes the proxy keep the old
    // certificate until then.
    if certificate.is_watched && !trusted_by.is_empty() {
        generated["tls"]["trustedBy"] = json!(trusted_by);
    }
    for (path, file) in [
        (["tls", "clientCAFile"], "ca.crt"),
        (["upstream", "clientCertFile"], "tls.crt"),
        (["upstream", "clientKeyFile"], "tls.key"),
    ] {
        if args.client_secret().is_some() {
            *slot(&mut generated, &path) = json!(format!("{}/{file}", sidecar::CLIENT_FOLDER));
        }
    }
    let derived = Value::from_iter(DERIVED.map(|[of, key]| (key, generated[of][key].clone())));
    let (config, text) = match own {
        None => {
            let text =
                to_yaml(&generated)? + "# Without rules the proxy changes no answer.\nrules: []\n";
            let text = if matches!(args.job, Job::Kustomize(_)) {
                text
            } else {
                format!("{OVERWRITTEN}{text}")
            };
            (Config::parse("the generated configuration", text.as_bytes())?.0, text)
        }
        Some((name, bytes)) => {
            let renewed = without_outdated(name, bytes, [&args.earlier_settings, &derived]);
            given(name, renewed.as_ref().map_or(bytes, String::as_bytes), generated)?
        }
    };
    let (url, defaults) = (&config.upstream.url, crate::config::Tls::default());
    let file = own.map_or("--config", |(name, _)| name);
    let fix = |field: &str, remedy: String| Err(format!("{file}: {field}: {remedy}").into());
    if let Some(watched) = &config.tls.secret {
        let name = Some(watched.name.clone());
        for (field, written, given) in [
            ("name", &name, &args.secret),
            ("certKey", &watched.cert_key, &args.cert_key),
            ("keyKey", &watched.key_key, &args.key_key),
        ] {
            if let Some(given) = given.as_ref().filter(|given| written.as_ref() != Some(given)) {
                return fix(
                    &format!("tls.secret.{field}"),
                    format!(
                        "it overrules the flag, which says {given}; change or remove this field"
                    ),
                );
            }
        }
    }
    for (field, address) in [("listen", config.listen), ("admin", config.admin)] {
        if address.port == 0 || !is_free(&address.port) {
            return fix(field, format!("the pod cannot use port {}; choose another", address.port));
        } else if address.host.is_some_and(|host| !host.is_unspecified()) {
            return fix(
                field,
                format!("it must be reachable from outside the pod; write \":{}\"", address.port),
            );
        }
    }
    if !url.is_loopback() || url.port != webhook_port {
        return fix(
            "upstream.url",
            format!("the webhook is at https://127.0.0.1:{webhook_port}; write that"),
        );
    } else if config.tls.secret.is_none() && args.watch_secret {
        return fix("tls.secret", "--watch-secret needs it; add it".into());
    } else if (&config.tls.cert_file, &config.tls.key_file)
        != (&defaults.cert_file, &defaults.key_file)
    {
        return fix(
            "tls.certFile",
            "the pair is mounted at the default paths; remove certFile and keyFile".into(),
        );
    }
    if let Some((field, _)) =
        config.other_files().find(|(_, path)| !sidecar::has_file(&config, args, path))
    {
        return fix(field, "the sidecar would not have this file; only tls.crt, tls.key and ca.crt of the Secret can be mounted, in /etc/failopen/tls".into());
    }
    Ok((config, text, derived))
}

/// The stored configuration without what was derived from an earlier version of the webhook. `None` if
/// it has nothing of that kind.
fn without_outdated(name: &str, bytes: &[u8], [earlier, now]: [&Value; 2]) -> Option<String> {
    let mut own = Source::new(name, bytes).ok()?.documents().ok()?.pop()?.value;
    let is_outdated = |[of, key]: &[&str; 2]| {
        !earlier[key].is_null() && own[of][key] == earlier[key] && earlier[key] != now[key]
    };
    let outdated = Vec::from_iter(DERIVED.into_iter().filter(is_outdated));
    outdated.iter().for_each(|[of, key]| set_or_remove(&mut own[of], key, &Value::Null));
    outdated.first().and(to_yaml(&own).ok())
}

/// Merges the user's file over the generated configuration, `complete`. The user's text and
/// comments are kept where possible.
fn given(name: &str, bytes: &[u8], mut complete: Value) -> Result<(Config, String), Error> {
    let source = Source::new(name, bytes)?;
    let only_value =
        |source: &Source| Some(<[_; 1]>::try_from(source.documents().ok()?).ok()?[0].value.take());
    let Some(own) = only_value(&source).filter(|own| own.is_object() && own.get("kind").is_none())
    else {
        return input::one_config(name, bytes);
    };
    for (key, default) in [("listen", ":9543"), ("admin", ":9544")] {
        if complete[key] == default {
            set_or_remove(&mut complete, key, &Value::Null);
        }
    }
    if own["upstream"].get("readiness").is_some() {
        set_or_remove(&mut complete["upstream"], "readiness", &Value::Null);
    }
    let source = with_readiness(source, &complete["upstream"]["readiness"]);
    let lacking: Value = complete
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| own.get(key).is_none())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    deep_merge(&mut complete, &own);
    // Missing keys go after the user's text, which keeps its comments and line numbers.
    let appended =
        Source::of_text(name, format!("{}\n{}", source.text.trim_end(), to_yaml(&lacking)?));
    let kept = [source, appended]
        .into_iter()
        .find(|candidate| only_value(candidate).as_ref() == Some(&complete));
    let text = kept.map_or_else(|| to_yaml(&complete), |kept| Ok(kept.text))?;
    Ok((Config::parse(name, text.as_bytes())?.0, text))
}

/// Inserts `probe` as `readiness` under the text's `upstream:` key, if it has that key.
///
/// Without this, such a file would be written anew. It would lose its comments, of which the ConfigMap
/// may hold the only copy, and errors would name lines that the user never wrote.
fn with_readiness(mut source: Source, probe: &Value) -> Source {
    static UPSTREAM: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?m)^upstream: *(?<flow>\{)|^upstream:.*\n(?: *(?:#.*)?\r?\n)*(?<indent> +)")
            .expect("a constant pattern")
    });
    if !probe.is_null()
        && let Some(found) = UPSTREAM.captures(&source.text)
    {
        let rest = found.name("indent").map_or(", ".into(), |it| format!("\n{}", it.as_str()));
        let at = found.get_match().end();
        source.text.insert_str(at, &format!("readiness: {probe}{rest}"));
    }
    source
}

/// Merges `own` into `base`. Unlike in a JSON merge patch, a null removes nothing.
fn deep_merge(base: &mut Value, own: &Value) {
    match (base, own) {
        (Value::Object(base), Value::Object(own)) => {
            own.iter()
                .for_each(|(key, value)| deep_merge(base.entry(key).or_insert(Value::Null), value));
        }
        (_, Value::Null) => {}
        (base, own) => *base = own.clone(),
    }
}

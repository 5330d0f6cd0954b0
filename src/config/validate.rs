//! Checks a parsed file, and compiles its rules.

use std::collections::HashSet;

use super::address::is_object_name;
use super::invalid::{Checked, each, positive, require, within};
use super::settings::{Config, File, Replicas, Upstream};

pub(super) fn compile(file: File, pattern_room: &mut usize) -> Checked<Config> {
    check_settings(&file)?;
    let File { version, listen, admin, tls, upstream, limits, shutdown, record, rules } = file;
    let mut names = HashSet::new();
    let rules = each("rules", rules, |rule| {
        let rule = rule.compile(pattern_room)?;
        let duplicate = format!("an earlier rule is also named `{}`; rename one", rule.name);
        require(names.insert(rule.name.clone()), "name", &duplicate).map(|()| rule)
    })?;
    Ok(Config { version, listen, admin, tls, upstream, limits, shutdown, record, rules })
}

fn object_name(name: Option<&String>, field: &str) -> Checked {
    let remedy = "this is not a Kubernetes name; use lower-case letters, digits, `-` and `.`";
    require(name.is_none_or(|name| is_object_name(name)), field, remedy)
}

fn check_settings(config: &File) -> Checked {
    let File { listen, admin, upstream, limits, shutdown, .. } = config;
    require(
        listen.port == 0 || listen.port != admin.port,
        "admin",
        "has the port of `listen`; choose another",
    )?;
    require(
        !upstream.url.is_loopback() || ![listen.port, admin.port].contains(&upstream.url.port),
        "upstream.url",
        "points at the proxy itself; give the webhook's port",
    )?;
    within("upstream", check_upstream(upstream, listen.port))?;
    if let Some(secret) = &config.tls.secret {
        object_name(Some(&secret.name), "tls.secret.name")?;
        object_name(secret.namespace.as_ref(), "tls.secret.namespace")?;
    }
    require(
        shutdown.min_delay <= shutdown.timeout,
        "shutdown.timeout",
        &format!(
            "is shorter than `minDelay` ({}); raise it or lower `minDelay`",
            shutdown.min_delay
        ),
    )?;
    require(limits.buffer_bytes.0 >= 64 << 10, "limits.bufferBytes", "must be at least 64Ki")
}

fn check_upstream(upstream: &Upstream, listen_port: u16) -> Checked {
    let Upstream { url, ca_file, client_cert_file, client_key_file, .. } = upstream;
    require(url.tls || url.is_loopback(), "url", "http:// is only for loopback; use https://")?;
    require(
        url.is_loopback() || ca_file.is_some(),
        "caFile",
        "is required off loopback; name the file with the CA of the webhook's certificate",
    )?;
    require(
        client_cert_file.is_some() == client_key_file.is_some(),
        "clientCertFile",
        "`clientCertFile` and `clientKeyFile` go together; set both or neither",
    )?;
    require(
        url.tls || upstream.replicas.is_some() || (ca_file.is_none() && client_cert_file.is_none()),
        "url",
        "certificate files have no effect with http://; use https:// or remove them",
    )?;
    if let Some(probe) = &upstream.readiness {
        let remedy = "is for a sidecar; remove it, since Kubernetes reports on other pods";
        require(url.is_loopback(), "readiness", remedy)?;
        let is_one = probe.http_get.is_some() != probe.tcp_socket.is_some();
        require(is_one, "readiness", "set exactly one of `httpGet` and `tcpSocket`")?;
        let remedy = "probes the proxy; give the port that the webhook's own probe has";
        require(probe.port() != listen_port, "readiness", remedy)?;
    }
    let Some(replicas) = &upstream.replicas else { return Ok(()) };
    require(
        ca_file.is_some() || replicas.addresses.is_empty(),
        "caFile",
        "is required with `replicas.addresses`, whose certificates are always verified",
    )?;
    within("replicas", check_replicas(replicas))?;
    require(
        replicas.service_port.is_none() || !url.is_loopback(),
        "replicas.servicePort",
        "would reach the other pods' proxies; give the webhook's own `port` instead",
    )?;
    require(
        replicas.service.is_none() || !url.is_loopback() || replicas.port() != listen_port,
        "replicas.port",
        "is the proxy's port; give the webhook's own, so that no call passes two proxies",
    )
}

fn check_replicas(replicas: &Replicas) -> Checked {
    let by_service = replicas.service.is_some();
    require(
        !by_service || replicas.addresses.is_empty(),
        "service",
        "set only one of `service` and `addresses`",
    )?;
    require(
        by_service || !replicas.addresses.is_empty() || replicas.hedge_after.is_some(),
        "service",
        "set `service`, `addresses` or `hedgeAfter`, or remove `replicas`",
    )?;
    require(
        by_service || (replicas.port.is_none() && replicas.namespace.is_none()),
        "addresses",
        "`port` and `namespace` only go with `service`; remove them",
    )?;
    require(
        replicas.service_port.is_none() || (by_service && replicas.port.is_none()),
        "servicePort",
        "goes with `service`, in place of `port`; remove one of them",
    )?;
    object_name(replicas.service.as_ref(), "service")?;
    object_name(replicas.namespace.as_ref(), "namespace")?;
    replicas.hedge_after.map_or(Ok(()), |after| positive(after, "hedgeAfter").map(drop))
}

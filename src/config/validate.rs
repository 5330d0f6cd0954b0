//! The checks that span several fields of a configuration.

use super::address::is_object_name;
use super::value::Span;
use super::{Config, Replicas, Upstream};
use crate::policy::{Action, Matcher, Rule};

/// The field at fault, and what to do about it.
type Checked = Result<(), (String, String)>;

fn require(holds: bool, field: &str, remedy: &str) -> Checked {
    if holds { Ok(()) } else { Err((field.into(), remedy.into())) }
}

fn within(parent: &str, checked: Checked) -> Checked {
    checked.map_err(|(field, remedy)| (format!("{parent}.{field}"), remedy))
}

fn positive(span: Option<Span>, field: &str) -> Checked {
    require(span.is_none_or(|span| !span.0.is_zero()), field, "must be more than zero")
}

fn object_name(name: Option<&String>, field: &str) -> Checked {
    let remedy = "this is not a Kubernetes name; use lower-case letters, digits, `-` and `.`";
    require(name.is_none_or(|name| is_object_name(name)), field, remedy)
}

pub(super) fn check(config: &Config) -> Checked {
    let Config { listen, admin, upstream, limits, shutdown, .. } = config;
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
    require(limits.buffer_bytes.0 >= 64 << 10, "limits.bufferBytes", "must be at least 64Ki")?;
    for (index, rule) in config.rules.iter().enumerate() {
        let unique = config.rules[..index].iter().all(|earlier| earlier.name != rule.name);
        let duplicate = format!("an earlier rule is also named `{}`; rename one", rule.name);
        within(
            &format!("rules[{index}]"),
            require(unique, "name", &duplicate).and(check_rule(rule)),
        )?;
    }
    Ok(())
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
    let Some(replicas) = &upstream.replicas else { return Ok(()) };
    require(
        ca_file.is_some(),
        "caFile",
        "is required with `replicas`, whose certificates are always verified",
    )?;
    within("replicas", check_replicas(replicas))?;
    require(
        replicas.service.is_none() || !url.is_loopback() || replicas.port() != listen_port,
        "replicas.port",
        "is the proxy's port; give the webhook's own, so that no call passes two proxies",
    )
}

fn check_replicas(replicas: &Replicas) -> Checked {
    let by_service = replicas.service.is_some();
    require(
        by_service == replicas.addresses.is_empty(),
        "service",
        "set exactly one of `service` and `addresses`",
    )?;
    require(
        by_service || (replicas.port.is_none() && replicas.namespace.is_none()),
        "addresses",
        "`port` and `namespace` only go with `service`; remove them",
    )?;
    require(replicas.port.is_none_or(|port| port.0 < 65536), "port", "must be at most 65535")?;
    object_name(replicas.service.as_ref(), "service")?;
    object_name(replicas.namespace.as_ref(), "namespace")?;
    positive(replicas.hedge_after, "hedgeAfter")
}

fn check_rule(rule: &Rule) -> Checked {
    let fallback = &rule.fallback;
    require(
        (1..=63).contains(&rule.name.chars().count()) && !rule.name.contains(char::is_control),
        "name",
        "write 1 to 63 characters on one line",
    )?;
    within("match", check_matcher(&rule.matcher))?;
    for (index, matcher) in rule.except.iter().enumerate() {
        let field = format!("except[{index}]");
        require(
            *matcher != Matcher::default(),
            &field,
            "is empty, so it would except everything; give it a key",
        )?;
        within(&field, check_matcher(matcher))?;
    }
    positive(rule.timeout, "timeout")?;
    require(
        rule.timeout.is_some() || !fallback.can_allow(),
        "timeout",
        "is required when the fallback can allow, or a caller could choose it; add one, such as `timeout: 2s`",
    )?;
    positive(rule.breaker.map(|breaker| breaker.retry_every), "breaker.retryEvery")?;
    positive(fallback.remember, "fallback.remember")?;
    for (index, pointer) in rule.protect.iter().enumerate() {
        require(
            !pointer.has_wildcard(),
            &format!("protect[{index}]"),
            "`*` only works in `changed`; name the field or its parent",
        )?;
    }
    for (key, set) in [("budget", fallback.budget.is_some()), ("recheck", fallback.recheck.0)] {
        require(
            !set || fallback.can_allow(),
            &format!("fallback.{key}"),
            "this fallback never allows; set `action: allow` or remove the key",
        )?;
    }
    if let Some(budget) = &fallback.budget {
        positive(Some(budget.per), "fallback.budget.per")?;
        positive(budget.outage, "fallback.budget.outage")?;
        require(
            budget.then != Action::Allow,
            "fallback.budget.then",
            "a spent budget cannot allow; write defer or deny",
        )?;
    }
    if let Some(mutate) = &fallback.mutate {
        require(
            fallback.action == Action::Allow,
            "fallback.mutate",
            "only an allow carries a patch; set `action: allow`",
        )?;
        require(
            !rule.matcher.paths.is_empty(),
            "fallback.mutate",
            "needs `match.paths` to name the mutating webhook's path, since a patch fails a validating call",
        )?;
        within("fallback.mutate", mutate.check())?;
    }
    Ok(())
}

fn check_matcher(matcher: &Matcher) -> Checked {
    for (index, path) in matcher.paths.iter().enumerate() {
        let usable = path.as_str().starts_with(['/', '*']) && !path.as_str().contains('?');
        require(
            usable,
            &format!("paths[{index}]"),
            "start the path with `/` and leave out any query",
        )?;
    }
    for (index, namespace) in matcher.namespaces.iter().enumerate() {
        require(
            is_object_name(&namespace.as_str().replace('*', "a")),
            &format!("namespaces[{index}]"),
            "no namespace can have this name; use lower-case letters, digits, `-` and `*`, one namespace per list entry",
        )?;
    }
    for (key, selector) in [
        ("objectSelector", &matcher.object_selector),
        ("namespaceSelector", &matcher.namespace_selector),
    ] {
        within(key, selector.as_ref().map_or(Ok(()), |selector| selector.check()))?;
    }
    Ok(())
}

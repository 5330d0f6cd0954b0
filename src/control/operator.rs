//! Answers the operator's commands, which come through the [channel](crate::net::channel).

use std::time::Duration;

use prometheus::core::Collector;
use serde_json::{Value, json};

use super::admin::Admin;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Request, Status, TrafficAnswer};

/// JSON in, JSON out. A failure is `{"error": TEXT}`.
pub(crate) fn answer(admin: &Admin, request: &[u8]) -> Vec<u8> {
    let unknown =
        |_| "the proxy does not know this request; give it an image as new as this command".into();
    let answer = serde_json::from_slice(request)
        .map_err(unknown)
        .and_then(|request| carry_out(admin, request));
    answer.unwrap_or_else(|error| json!({"error": error})).to_string().into()
}

fn carry_out(admin: &Admin, request: Request) -> Result<Value, String> {
    let proxy = &admin.proxy;
    match request {
        Request::Traffic => {
            let config = proxy.snapshot().source.text.clone();
            return Ok(json!(TrafficAnswer { config, traffic: proxy.profile.traffic() }));
        }
        Request::Status => {}
        Request::Override { rule, millis, terms } => {
            proxy.overrides.set(&rule, terms, Duration::from_millis(millis))?;
        }
        Request::Drill { token, millis } => {
            return Ok(json!(proxy.drills.set(token, Duration::from_millis(millis))?));
        }
        Request::Clear { rule, user } => proxy.overrides.clear(rule.as_deref(), &user)?,
    }
    let snapshot = proxy.snapshot();
    let reloads = METRICS.last_reload_successful.collect();
    let failed = reloads
        .iter()
        .flat_map(|it| it.get_metric())
        .filter(|it| it.get_gauge().get_value() == 0.0);
    let reviews = METRICS.reviews.collect();
    let reviews = reviews.iter().flat_map(|it| it.get_metric());
    Ok(json!(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        started: admin.started,
        is_standby: snapshot.config.upstream.is_standby,
        listen: Some(snapshot.config.listen.port),
        reviews: reviews.map(|it| it.get_counter().get_value() as u64).sum(),
        unready: admin.unready(),
        config_sha256: snapshot.source.sha256.clone(),
        failed_reloads: failed
            .flat_map(|it| it.get_label())
            .map(|label| label.value().into())
            .collect(),
        certificate: snapshot.certificate.clone(),
        webhook_state: snapshot.upstream.summary.state().as_str().into(),
        webhook_reason: snapshot.upstream.summary.reason(),
        failing: proxy.failing(),
        lost: snapshot.upstream.lost(),
        rules: proxy.rules(),
    }))
}

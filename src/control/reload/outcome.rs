//! The log records and metrics of reloads.

use aws_lc_rs::digest;
use serde_json::json;

use crate::net::tls::{Pair, Standing};
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;

/// A source's first reading, which is not a reload.
pub(super) fn opened(source: &str, missing: Option<&String>) {
    for result in ["success", "failure"] {
        METRICS.reloads.with_label_values(&[source, result]);
    }
    METRICS.last_reload_successful.with_label_values(&[source]).set(missing.is_none().into());
    if let Some(error) = missing {
        log::warn("waiting", json!({"source": source, "error": error}));
    }
}

pub(super) fn closed(source: &str) {
    let _ = METRICS.last_reload_successful.remove_label_values(&[source]);
}

pub(super) fn reloaded(source: &str, error: Option<&String>) {
    METRICS
        .reloads
        .with_label_values(&[source, if error.is_none() { "success" } else { "failure" }])
        .inc();
    METRICS.last_reload_successful.with_label_values(&[source]).set(error.is_none().into());
    match error {
        None => log::info("reloaded", json!({"source": source})),
        Some(error) => log::warn(
            "reload_failed",
            json!({"source": source, "error": error, "effect": "the last good one stays in force"}),
        ),
    }
}

pub(super) fn config_in_force(text: &[u8], rules: usize) {
    let hash: String = digest::digest(&digest::SHA256, text)
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    METRICS.config_info.reset();
    METRICS.config_info.with_label_values(&[&hash]).set(1);
    log::info("configured", json!({"rules": rules, "sha256": hash}));
}

pub(super) fn serving(pair: &Pair) {
    METRICS.certificate_expiry.set(pair.chain.expires.as_second());
    log::info("certificate", json!({"serial": pair.chain.serial, "expires": pair.chain.expires}));
}

/// `None` once `tls.trustedBy` is no longer set.
pub(super) fn standing(standing: Option<Standing>) {
    let Some(standing) = standing else { return METRICS.certificate_trust.reset() };
    for state in Standing::ALL {
        METRICS
            .certificate_trust
            .with_label_values(&[state.as_str()])
            .set((*state == standing).into());
    }
    let (level, message) = match standing {
        Standing::Trusted => {
            (log::Level::Info, "serving the newest pair that all the caBundles trust")
        }
        Standing::Untrusted => (
            log::Level::Warn,
            "no unexpired pair is trusted by all the caBundles; keeping the current pair",
        ),
        Standing::Unknown => {
            (log::Level::Warn, "the caBundles are not known; keeping the current pair")
        }
    };
    log::emit(level, "certificate_trust", json!({"state": standing.as_str(), "message": message}));
}

//! The log records and metrics of reloads.

use std::fmt::Display;

use serde_json::{Value, json};

use super::files::Unreadable;
use crate::config::Upstream;
use crate::net::tls::{self, Acceptance, Pair};
use crate::telemetry::log::{self, Level};
use crate::telemetry::metrics::METRICS;
use crate::words::words;

words!(
    /// What was reloaded: the `source` of its records and metrics.
    Kind {
        Config = "config", Certificate = "certificate", Secret = "secret", ClientCa = "clientCA",
        UpstreamCa = "upstreamCA", UpstreamCertificate = "upstreamCertificate",
    }
);

impl Kind {
    /// The keys that name it, for errors.
    pub(super) fn field(self) -> &'static str {
        match self {
            Self::Config => "--config",
            Self::Certificate => "tls.certFile, tls.keyFile",
            Self::Secret => "tls.secret",
            Self::ClientCa => "tls.clientCAFile",
            Self::UpstreamCa => "upstream.caFile",
            Self::UpstreamCertificate => "upstream.clientCertFile, upstream.clientKeyFile",
        }
    }
}

/// A source's first reading, which is not a reload.
pub(super) fn opened(kind: Kind, missing: Option<&Unusable>) {
    let source = kind.as_str();
    for result in ["success", "failure"] {
        METRICS.reloads.with_label_values(&[source, result]);
    }
    METRICS.last_reload_successful.with_label_values(&[source]).set(missing.is_none().into());
    if let Some(error) = missing {
        log::warn("waiting", json!({"source": source, "error": error.to_string()}));
    }
}

pub(super) fn closed(kind: Kind) {
    let _ = METRICS.last_reload_successful.remove_label_values(&[kind.as_str()]);
}

pub(super) fn failed(kind: Kind, error: impl Display) {
    count(kind, false);
    log::warn(
        "reload_failed",
        json!({"source": kind.as_str(), "error": error.to_string(), "effect": "the last good one stays in force"}),
    );
}

fn count(kind: Kind, is_ok: bool) {
    let word = if is_ok { "success" } else { "failure" };
    METRICS.reloads.with_label_values(&[kind.as_str(), word]).inc();
    METRICS.last_reload_successful.with_label_values(&[kind.as_str()]).set(is_ok.into());
}

pub(super) fn placed(webhook: &str, upstream: &Upstream) {
    let role = match upstream {
        Upstream { is_standby: true, .. } => "standby",
        _ if upstream.is_local() => "sidecar",
        _ => "deployment",
    };
    METRICS.proxy_info.with_label_values(&[webhook, role]).set(1);
}

/// The records of what the next snapshot brings. They wait for it, so that whoever acts on one finds it true.
#[derive(Default)]
pub(super) struct News(Vec<(Level, &'static str, Value)>);

impl News {
    pub(super) fn tell(&mut self) {
        self.0.drain(..).for_each(|(level, event, fields)| log::emit(level, event, fields));
    }

    pub(super) fn reloaded(&mut self, kind: Kind) {
        count(kind, true);
        self.0.push((Level::Info, "reloaded", json!({"source": kind.as_str()})));
    }

    pub(super) fn configured(&mut self, hash: &str, rules: usize) {
        METRICS.config_info.reset();
        METRICS.config_info.with_label_values(&[hash]).set(1);
        self.0.push((Level::Info, "configured", json!({"rules": rules, "sha256": hash})));
    }

    pub(super) fn serving(&mut self, pair: &Pair) {
        METRICS.certificate_expiry.set(pair.chain.expires.as_second());
        self.0.push((
            Level::Info,
            "certificate",
            json!({"serial": pair.chain.serial, "expires": pair.chain.expires}),
        ));
    }

    /// `None` once `tls.trustedBy` is no longer set.
    pub(super) fn standing(&mut self, standing: Option<Acceptance>) {
        let Some(standing) = standing else { return METRICS.certificate_trust.reset() };
        for state in Acceptance::ALL {
            METRICS
                .certificate_trust
                .with_label_values(&[state.as_str()])
                .set((*state == standing).into());
        }
        let (level, message) = match standing {
            Acceptance::Trusted => {
                (Level::Info, "serving the newest pair that all the caBundles trust")
            }
            Acceptance::Untrusted => (
                Level::Warn,
                "no unexpired pair is trusted by all the caBundles; keeping the current pair",
            ),
            Acceptance::Unknown => {
                (Level::Warn, "the caBundles are not known; keeping the current pair")
            }
        };
        let fields = json!({"state": standing.as_str(), "message": message});
        self.0.push((level, "certificate_trust", fields));
    }
}

pub(super) fn registered(is_registered: bool) {
    METRICS.webhook_registered.with_label_values::<&str>(&[]).set(is_registered.into());
    if !is_registered {
        let message = "no webhook configuration calls this Service any more, so writes get in unchecked and unrecorded";
        log::warn("webhook_unregistered", json!({"message": message}));
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Unusable {
    #[error("{}: {error}", kind.field())]
    File { kind: Kind, error: Unreadable },
    #[error("{}: {paths}: {error}", kind.field())]
    Content { kind: Kind, paths: String, error: tls::Error },
}

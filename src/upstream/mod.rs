//! Calls the webhook, over pooled connections and, if configured, at other replicas. Each answer is
//! judged once, where it is read.

mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod damage;
mod dial;
mod endpoint;
mod failure;
pub(crate) mod headers;
mod health;
mod presence;
mod rank;
mod replicas;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustls::pki_types::ServerName;
use tokio_util::sync::CancellationToken;

use self::endpoint::{Endpoint, Security};
pub(crate) use self::failure::{Failed, Failure, Stage};
use self::presence::{Local, Remote};
pub(crate) use self::presence::{Presence, State};
use self::replicas::Replicas;
use crate::admission::{Answer, Review};
use crate::cluster::pods::Pods;
use crate::config::{self, Limits};
use crate::net::buffer::Buffers;

pub(crate) struct Upstream {
    /// The webhook at `upstream.url`. A standby has none.
    first: Option<Arc<Endpoint>>,
    replicas: Option<Replicas>,
    pub(crate) presence: Arc<Presence>,
    /// Set unless the webhook is in this pod.
    remote: Option<Remote>,
    /// Cancelled once a reload has replaced this.
    pub(crate) retired: CancellationToken,
}

/// A request for the webhook.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) head: &'a http::request::Parts,
    pub(crate) body: &'a Bytes,
    /// `None` for anything but an admission review.
    pub(crate) review: Option<&'a Review>,
    /// The rule treats `allowed: false` with a code of 500 or more as a failure.
    pub(crate) internal_error_is_failure: bool,
    pub(crate) buffers: &'a Arc<Buffers>,
    pub(crate) limits: Limits,
    /// Ends the call at once. Unlike dropping it, this keeps what it has read.
    pub(crate) stop: &'a CancellationToken,
}

/// What became of a call.
pub(crate) type Called = Result<Answered, Failed>;

#[derive(Debug)]
pub(crate) struct Answered {
    pub(crate) reply: Reply,
    /// `None` if the request was no admission review.
    pub(crate) answer: Option<Answer>,
}

/// The webhook's whole HTTP answer.
pub(crate) type Reply = http::Response<Bytes>;

impl Upstream {
    /// `tls` is `None` while a file that it needs is unusable. `proven` says that this webhook has
    /// been reached before.
    pub(crate) fn new(
        config: &config::Upstream,
        tls: Option<Arc<rustls::ClientConfig>>,
        namespace: &str,
        proven: bool,
    ) -> Self {
        let url = &config.url;
        // A sidecar's webhook has a certificate for its Service and not for 127.0.0.1.
        let service_name =
            config.replicas.as_ref().filter(|_| url.is_loopback()).and_then(|replicas| {
                let namespace = replicas.namespace.as_deref().unwrap_or(namespace);
                ServerName::try_from(format!("{}.{namespace}.svc", replicas.service.as_ref()?)).ok()
            });
        let name = config
            .server_name
            .clone()
            .map(|name| name.0)
            .or(service_name)
            .unwrap_or(url.host.0.clone());
        let secured = tls.map_or(Security::NotLoaded, |tls| Security::Tls(tls, name));
        // 1 s with replicas, for fast failover. Otherwise 30 s, the longest that a caller waits.
        let connect_timeout = Duration::from_secs(if config.replicas.is_some() { 1 } else { 30 });
        let security = if url.tls { secured.clone() } else { Security::Plain };
        let is_local = config.is_local();
        let state = if is_local { State::Starting } else { State::Unreached };
        let presence = Arc::new(Presence::new(state, proven));
        let mut first = Endpoint::new(&url.host.0.to_str(), url.port, security, connect_timeout)
            .or_at(config.pod_ip);
        first.local = is_local.then(|| Arc::new(Local::new(config, presence.clone())));
        Self {
            first: (!config.is_standby).then(|| first.into()),
            replicas: config
                .replicas
                .as_ref()
                .map(|replicas| Replicas::new(replicas, secured, connect_timeout)),
            remote: (!is_local).then(|| Remote::new(config.is_standby, presence.clone())),
            presence,
            retired: CancellationToken::new(),
        }
    }

    /// Only a review may reach more than one replica. Anything else goes to a sidecar's own webhook,
    /// or else to the first that takes a connection.
    pub(crate) async fn send(&self, outgoing: Outgoing<'_>) -> Called {
        let first = self.first.as_ref();
        match (&self.replicas, first) {
            (Some(replicas), _) if outgoing.review.is_some() => {
                Box::pin(replicas.race(first, outgoing)).await
            }
            (Some(replicas), _) if self.remote.is_some() => {
                Box::pin(replicas.forward(first, outgoing)).await
            }
            (_, Some(first)) => first.send(outgoing).await,
            (_, None) => Err(Failure::NoReadyPod.unsent()),
        }
    }

    /// Whether `failure` may only mean that this proxy cannot reach the webhook.
    pub(crate) fn may_be_unreached(&self, failure: &Failure) -> bool {
        match &self.remote {
            Some(remote) => remote.doubts(failure),
            None => failure.is_mismatch() || self.presence.state() == State::Unreached,
        }
    }

    pub(crate) fn set_pods(&self, pods: Pods) {
        let moved = self.replicas.as_ref().is_some_and(|replicas| replicas.set(&pods.addresses));
        if let Some(remote) = &self.remote {
            remote.set_pods(pods.any_ready, moved);
        }
    }

    /// Keeps `presence` current for as long as it is polled.
    pub(crate) async fn follow(&self) {
        if let Some(remote) = &self.remote {
            let replicas = || self.replicas.iter().flat_map(Replicas::endpoints);
            remote.follow(|| self.first.iter().cloned().chain(replicas()).collect()).await;
        } else if let Some((first, Some(local))) = self.first.as_ref().map(|it| (it, &it.local)) {
            local.follow(first).await;
        }
    }

    /// Closes pooled connections that are stale or dead.
    pub(crate) fn prune_idle(&self) {
        if let Some(first) = &self.first {
            first.prune_idle();
        }
        if let Some(replicas) = &self.replicas {
            replicas.prune_idle(self.first.as_deref());
        }
    }
}

#[cfg(test)]
impl Answered {
    pub(crate) fn for_test(verdict: crate::admission::Verdict) -> Self {
        Self {
            reply: Reply::new("the webhook's own".into()),
            answer: Some(Answer::Verdict(verdict)),
        }
    }
}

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
pub(crate) use self::replicas::Replicas;
use crate::admission::{Answer, Review};
use crate::config::{self, Limits};
use crate::net::buffer::Buffers;

pub(crate) struct Upstream {
    first: Arc<Endpoint>,
    pub(crate) replicas: Option<Replicas>,
}

/// A request for the webhook.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) head: &'a http::request::Parts,
    pub(crate) body: &'a Bytes,
    /// `None` for anything but an admission review.
    pub(crate) review: Option<&'a Review>,
    /// The rule takes `allowed: false` with a code of 500 or more for a failure.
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
    /// `tls` is `None` while a file that it needs is unusable.
    pub(crate) fn new(
        config: &config::Upstream,
        tls: Option<Arc<rustls::ClientConfig>>,
        namespace: &str,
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
        Self {
            first: Arc::new(Endpoint::new(
                &url.host.0.to_str(),
                url.port,
                security,
                connect_timeout,
            )),
            replicas: config
                .replicas
                .as_ref()
                .map(|replicas| Replicas::new(replicas, secured, connect_timeout)),
        }
    }

    /// Only a review may go to more than one replica: anything else is just forwarded.
    pub(crate) async fn send(&self, outgoing: Outgoing<'_>) -> Called {
        match self.replicas.as_ref().filter(|_| outgoing.review.is_some()) {
            Some(replicas) => Box::pin(replicas.race(&self.first, outgoing)).await,
            None => self.first.send(outgoing).await,
        }
    }

    /// Connects to the first choice, and returns the TLS handshake that would come next.
    pub(crate) async fn probe(&self) -> Result<impl Future<Output = Result<(), Failure>>, Failure> {
        self.first.probe().await
    }

    /// Closes pooled connections that are stale or dead.
    pub(crate) fn tidy(&self) {
        self.first.tidy();
        if let Some(replicas) = &self.replicas {
            replicas.tidy(&self.first);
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

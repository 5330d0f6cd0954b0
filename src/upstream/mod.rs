//! Calls the webhook, over pooled connections and, if configured, at other replicas.

mod connection;
mod endpoint;
mod failure;
pub(crate) mod headers;
mod replicas;
mod stream;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use rustls::pki_types::ServerName;

use self::endpoint::{Endpoint, Security};
pub(crate) use self::failure::Failure;
pub(crate) use self::replicas::Replicas;
use crate::admission::{Answer, Review};
use crate::config::{self, Limits};
use crate::net::buffer::Buffers;

pub(crate) struct Upstream {
    first: Arc<Endpoint>,
    pub(crate) replicas: Option<Replicas>,
}

/// A request for the webhook.
pub(crate) struct Outgoing<'a> {
    pub(crate) head: &'a http::request::Parts,
    pub(crate) body: &'a Bytes,
    pub(crate) buffers: &'static Buffers,
    pub(crate) limits: Limits,
    /// Set if an answer that never reaches the caller said `allowed: false`.
    pub(crate) denial_seen: &'a AtomicBool,
}

/// The webhook's whole answer.
pub(crate) struct Reply {
    pub(crate) head: http::response::Parts,
    pub(crate) body: Bytes,
}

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
        // With somewhere else to go, a lost packet is worth less patience. Alone, no caller waits longer.
        let patience = Duration::from_secs(if config.replicas.is_some() { 1 } else { 30 });
        let security = if url.tls { secured.clone() } else { Security::Plain };
        Self {
            first: Arc::new(Endpoint::new(&url.host.0.to_str(), url.port, security, patience)),
            replicas: config
                .replicas
                .as_ref()
                .map(|replicas| Replicas::new(replicas, secured, patience)),
        }
    }

    /// Only a review may go to more than one replica: anything else is just forwarded.
    pub(crate) async fn send(
        &self,
        outgoing: &Outgoing<'_>,
        review: Option<&Review>,
    ) -> Result<Reply, Failure> {
        match self.replicas.as_ref().zip(review) {
            Some((replicas, review)) => {
                Box::pin(replicas.race(&self.first, outgoing, review)).await
            }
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

impl Reply {
    pub(crate) fn judge(&self, review: &Review) -> Answer {
        Answer::judge(review, self.head.status, &self.head.headers, &self.body)
    }
}

//! One address of the webhook, and the pool of connections to it.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Version};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::dial::Dialer;
use super::health::Health;
use super::presence::Local;
use super::stream::Duplex;
use super::{Called, Failed, Failure, Outgoing, Reply, Stage};
use crate::admission::Doubt;

/// Well below Go servers' 90 s, so that the webhook is rarely the one to close.
const LONGEST_IDLE: Duration = Duration::from_secs(30);

/// No caller waits longer.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);

/// For a handshake that only checks whether the webhook is there.
const HANDSHAKE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Endpoint {
    dialer: Dialer,
    /// `host:port`.
    pub(super) authority: HeaderValue,
    security: Security,
    /// The most recently used last. Bounded by `maxInFlight`, since each was once in flight.
    idle: Mutex<Vec<(Box<Connection>, Instant)>>,
    /// Each open connection holds a clone.
    open: Arc<()>,
    pub(super) health: Health,
    /// Set if this is a sidecar's own webhook.
    pub(super) local: Option<Arc<Local>>,
}

#[derive(Clone)]
pub(super) enum Security {
    Plain,
    Tls(Arc<rustls::ClientConfig>, ServerName<'static>),
    /// TLS is called for, but a file that it needs is not usable yet.
    NotLoaded,
}

impl Endpoint {
    pub(super) fn new(
        host: &str,
        port: u16,
        security: Security,
        connect_timeout: Duration,
    ) -> Self {
        let authority =
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        Self {
            dialer: Dialer::new(host, port, connect_timeout),
            authority: authority.parse().expect("a DNS name or an IP address"),
            security,
            idle: Mutex::default(),
            open: Arc::default(),
            health: Health::new(&authority),
            local: None,
        }
    }

    /// For a webhook in this pod, which may listen only on the pod's address.
    pub(super) fn or_at(mut self, pod_ip: Option<IpAddr>) -> Self {
        self.dialer.also = pod_ip;
        self
    }

    /// A webhook may close a pooled connection just as it is reused. Then, and only then, the
    /// request is sent once more, on a new one.
    pub(super) async fn send(&self, outgoing: Outgoing<'_>) -> Called {
        let mut pooled = self.checkout();
        loop {
            let mut stale_guard = StalePoolGuard(pooled.is_some().then(|| (self, Instant::now())));
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that a handshake's state does not weigh on every request's future.
                None => Box::pin(self.connect(outgoing.stop)).await?,
            };
            let called = connection.exchange(outgoing, &self.authority).await;
            if let Some((local, failed)) = self.local.as_ref().zip(called.as_ref().err())
                && failed.failure.is_mismatch()
            {
                // Trigger a check, which makes the proxy unready if the mismatch persists.
                local.note_disconnected();
            }
            match called.as_ref().map_err(|failed| &failed.failure) {
                Err(Failure::Stopped(_)) if connection.was_silent() => return called,
                Err(Failure::Http(_))
                    if connection.was_silent() && stale_guard.0.take().is_some() =>
                {
                    continue;
                }
                Err(_) if !connection.is_usable() => {}
                Ok(answered) if is_last(&answered.reply) => {}
                _ => self.idle.lock().push((connection, Instant::now())),
            }
            stale_guard.0 = None;
            return called;
        }
    }

    pub(super) async fn dial(&self) -> Result<TcpStream, Failure> {
        self.dialer.connect(self.dialer.resolve().await?).await
    }

    /// Tests the TLS handshake, then closes cleanly so that the webhook has no error to log.
    pub(super) async fn check_handshake(&self, tcp: TcpStream) -> Result<(), Failure> {
        let handshake = timeout(HANDSHAKE_CHECK_TIMEOUT, self.secure(tcp)).await;
        let mut stream = handshake.unwrap_or(Err(Failure::Stopped(Stage::Handshake)))?;
        let _ = timeout(HANDSHAKE_CHECK_TIMEOUT / 4, stream.shutdown()).await;
        let first_byte = timeout(HANDSHAKE_CHECK_TIMEOUT / 4, stream.read_u8()).await;
        // Only an HTTP/2 server speaks first, and its first frame starts with a zero.
        if matches!(first_byte, Ok(Ok(0))) {
            return Err(Failure::Http2Only);
        }
        let failure = first_byte.ok().and_then(Result::err).map(Failure::Handshake);
        failure.filter(Failure::may_be_ours).map_or(Ok(()), Err)
    }

    pub(super) fn prune_idle(&self) {
        let mut idle = self.idle.lock();
        let count = idle.len();
        idle.retain_mut(|(connection, _)| connection.is_usable());
        if idle.len() < count {
            self.note_close();
        }
        // A sidecar keeps its newest connection open, because its closing reveals a webhook
        // restart.
        let newest = self.local.as_ref().and_then(|_| idle.pop());
        idle.retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
        idle.extend(newest);
    }

    /// Called when the webhook has closed an idle connection. That suggests a restart only if no
    /// other connection is still open.
    fn note_close(&self) {
        if let Some(local) = self.local.as_ref().filter(|_| Arc::strong_count(&self.open) == 1) {
            local.note_disconnected();
        }
    }

    fn checkout(&self) -> Option<Box<Connection>> {
        loop {
            let (mut connection, _) = self.idle.lock().pop()?;
            if connection.is_usable() {
                return Some(connection);
            }
            drop(connection);
            self.note_close();
        }
    }

    async fn connect(&self, stop: &CancellationToken) -> Result<Box<Connection>, Failed> {
        if matches!(self.security, Security::NotLoaded) {
            return Err(Failure::NotReady.in_doubt(Doubt::NotReady));
        }
        let mut stage = Stage::Lookup;
        let connect = async {
            let addresses = self.dialer.resolve().await?;
            stage = Stage::Connect;
            if let Some(local) = &self.local {
                local.admit().await?;
            }
            let tcp = self.dialer.connect(addresses).await?;
            stage = Stage::Handshake;
            Connection::new(self.secure(tcp).await?, self.open.clone()).await
        };
        let connected = stop.run_until_cancelled(connect).await;
        connected.unwrap_or(Err(Failure::Stopped(stage))).map_err(|failure| {
            if let Some(local) = self.local.as_ref().filter(|_| failure.is_refusal()) {
                local.note_refusal();
            }
            failure.unsent()
        })
    }

    pub(super) async fn secure(&self, tcp: TcpStream) -> Result<Box<dyn Duplex>, Failure> {
        match &self.security {
            Security::Plain => Ok(Box::new(tcp)),
            Security::Tls(config, name) => {
                let handshake = TlsConnector::from(config.clone()).connect(name.clone(), tcp);
                let stream = timeout(LONGEST_HANDSHAKE, handshake)
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()));
                Ok(Box::new(stream.map_err(Failure::Handshake)?))
            }
            Security::NotLoaded => Err(Failure::NotReady),
        }
    }
}

/// Whether the webhook said that it would close the connection after this.
fn is_last(reply: &Reply) -> bool {
    match reply.headers().get(CONNECTION).map(HeaderValue::as_bytes) {
        Some(option) => option.eq_ignore_ascii_case(b"close"),
        None => reply.version() == Version::HTTP_10,
    }
}

/// Holds the time at which a pooled connection was reused. If that call is abandoned without an
/// answer, dropping this guard closes the connections that were already idle then. A lost NAT entry
/// or a replaced pod kills them all silently, and each would otherwise make one review time out.
struct StalePoolGuard<'a>(Option<(&'a Endpoint, Instant)>);

impl Drop for StalePoolGuard<'_> {
    fn drop(&mut self) {
        if let Some((endpoint, reused)) = self.0 {
            endpoint.idle.lock().retain(|(_, idle_since)| *idle_since > reused);
        }
    }
}

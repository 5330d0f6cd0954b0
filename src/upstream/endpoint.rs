//! One address of the webhook, and the pool of connections to it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Version};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::call::{Called, Outgoing, Transport};
use super::connection::Connection;
use super::dial::{Dialer, Security};
use super::failure::{Failed, Failure, Reply, Stage};
use super::presence::{Presence, Standing};
use crate::admission::Doubt;

/// Well below Go servers' 90 s, so that the webhook is rarely the one to close.
const LONGEST_IDLE: Duration = Duration::from_secs(30);

/// For a handshake that only checks whether the webhook is there.
const HANDSHAKE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection that closes later than this after a request had taken that request in.
const CLOSED_AT_ONCE: Duration = Duration::from_millis(250);

pub(super) struct Endpoint {
    pub(super) dialer: Dialer,
    pub(super) presence: Presence,
    /// `host:port`.
    authority: HeaderValue,
    security: Mutex<Security>,
    /// Counts the changes of `security`, so that no connection verified under old trust is reused.
    generation: AtomicU64,
    /// The most recently used last. Bounded by `maxInFlight` and the probes, since each was in flight.
    idle: Mutex<Vec<Idle>>,
    /// Each open connection holds a clone.
    open: Arc<()>,
}

struct Idle {
    connection: Box<Connection>,
    since: Instant,
    generation: u64,
}

impl Transport for Endpoint {
    /// A webhook may close a pooled connection just as it is reused. Then, and only then, the
    /// request is sent once more, on a new one.
    async fn send(&self, outgoing: Outgoing<'_>, needs_new_connection: bool) -> Called {
        let generation = self.generation.load(Relaxed);
        let mut pooled = if needs_new_connection { None } else { self.checkout(generation) };
        loop {
            if self.presence.may_hold() {
                let admitted =
                    Box::pin(outgoing.stop.run_until_cancelled(self.presence.admit())).await;
                admitted
                    .unwrap_or(Err(Failure::Stopped(Stage::Connect)))
                    .map_err(Failure::unsent)?;
            }
            let reused = pooled.is_some().then(Instant::now);
            let mut stale_guard = StalePoolGuard(reused.map(|at| (self, at)));
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that a handshake's state does not weigh on every request's future.
                None => Box::pin(self.connect(outgoing.stop)).await?,
            };
            let called = connection.exchange(outgoing, &self.authority).await;
            let failure = called.as_ref().err().map(|failed| &failed.failure);
            match failure {
                Some(failure) if failure.is_mismatch() => self.presence.note(Err(failure)),
                None if reused.is_none() => self.presence.note(Ok(())),
                Some(Failure::Stopped(_)) if connection.was_silent() => return called,
                _ => {}
            }
            stale_guard.0 = None;
            if matches!(failure, Some(Failure::Http(_))) && connection.was_silent() {
                drop(connection);
                self.note_close();
                if reused.is_some_and(|at| at.elapsed() < CLOSED_AT_ONCE) {
                    continue;
                }
            } else if called
                .as_ref()
                .map_or_else(|_| connection.is_usable(), |it| !is_last(&it.reply))
            {
                self.idle.lock().push(Idle { connection, since: Instant::now(), generation });
            }
            return called;
        }
    }

    fn standing(&self) -> Standing {
        self.presence.standing()
    }
}

impl Endpoint {
    pub(super) fn new(dialer: Dialer, presence: Presence) -> Self {
        Self {
            authority: dialer.authority().parse().expect("a DNS name or an IP address"),
            dialer,
            presence,
            security: Mutex::new(Security::NotLoaded),
            generation: AtomicU64::new(0),
            idle: Mutex::default(),
            open: Arc::default(),
        }
    }

    pub(super) fn secure_with(&self, security: &Security) {
        let is_same =
            match (&std::mem::replace(&mut *self.security.lock(), security.clone()), security) {
                (Security::Tls(a, name), Security::Tls(b, other)) => {
                    Arc::ptr_eq(a, b) && name == other
                }
                (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
            };
        if !is_same {
            self.generation.fetch_add(1, Relaxed);
            self.presence.check_again();
        }
    }

    pub(super) async fn dial(&self) -> Result<TcpStream, Failure> {
        self.presence.note_dialing();
        let dialed = self.dialer.dial().await;
        dialed
            .inspect(|_| self.presence.note_accepted())
            .inspect_err(|it| self.presence.note(Err(it)))
    }

    /// Tests the TLS handshake, then closes cleanly so that the webhook has no error to log.
    pub(super) async fn check_handshake(&self, tcp: TcpStream) -> Result<(), Failure> {
        let security = self.security.lock().clone();
        let handshake = timeout(HANDSHAKE_CHECK_TIMEOUT, security.secure(tcp)).await;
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
        idle.retain_mut(|it| it.connection.is_usable());
        if idle.len() < count {
            self.note_close();
        }
        // A sidecar keeps its newest connection open, because its closing reveals a webhook
        // restart.
        let newest = if self.presence.is_local() { idle.pop() } else { None };
        idle.retain(|it| it.since.elapsed() < LONGEST_IDLE);
        idle.extend(newest);
    }

    /// Called when the webhook has closed a connection. That suggests a restart only if no other
    /// connection is still open.
    fn note_close(&self) {
        if self.presence.is_local() && Arc::strong_count(&self.open) == 1 {
            self.presence.note_disconnected();
        }
    }

    fn checkout(&self, current: u64) -> Option<Box<Connection>> {
        loop {
            let Idle { mut connection, generation, .. } = self.idle.lock().pop()?;
            if !connection.is_usable() {
                drop(connection);
                self.note_close();
            } else if generation == current {
                return Some(connection);
            }
        }
    }

    async fn connect(&self, stop: &CancellationToken) -> Result<Box<Connection>, Failed> {
        let security = self.security.lock().clone();
        if matches!(security, Security::NotLoaded) {
            return Err(Failure::NotReady.in_doubt(Doubt::NotReady));
        }
        let mut stage = Stage::Connect;
        let connect = async {
            let tcp = self.dial().await?;
            stage = Stage::Handshake;
            let stream =
                security.secure(tcp).await.inspect_err(|it| self.presence.note(Err(it)))?;
            Connection::new(stream, self.open.clone()).await
        };
        let connected = stop.run_until_cancelled(connect).await;
        connected.unwrap_or(Err(Failure::Stopped(stage))).map_err(Failure::unsent)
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
            endpoint.idle.lock().retain(|idle| idle.since > reused);
        }
    }
}

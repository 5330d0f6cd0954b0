//! One address of the webhook, and the pool of connections to it.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::connection::{Broken, Connection};
use super::replicas::Health;
use super::stream::Stream;
use super::{Failure, Outgoing, Reply};
use crate::net::socket::Socket;
use crate::policy::Cause;

/// Well below Go servers' 90 s, so that the webhook is rarely the one to close.
const LONGEST_IDLE: Duration = Duration::from_secs(30);

/// No caller waits longer.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);

pub(super) struct Endpoint {
    host: String,
    port: u16,
    /// `host:port`.
    pub(super) authority: HeaderValue,
    security: Security,
    connect_timeout: Duration,
    /// The most recently used last. Bounded by `maxInFlight`, since each was once in flight.
    idle: Mutex<Vec<(Box<Connection>, Instant)>>,
    pub(super) health: Mutex<Health>,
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
            host: host.into(),
            port,
            authority: authority.parse().expect("a DNS name or an IP address"),
            security,
            connect_timeout,
            idle: Mutex::default(),
            health: Mutex::default(),
        }
    }

    /// A webhook may close a pooled connection just as it is reused. Then, and only then, the
    /// request is sent once more, on a new one.
    pub(super) async fn send(&self, outgoing: &Outgoing<'_>) -> Result<Reply, Failure> {
        let mut pooled = self.checkout();
        loop {
            let reused = pooled.is_some();
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                // Boxed, so that a handshake's state does not weigh on every request's future.
                None => Box::pin(self.connect()).await?,
            };
            match connection.exchange(outgoing, &self.authority).await {
                Ok(reply) => {
                    self.idle.lock().push((connection, Instant::now()));
                    return Ok(reply);
                }
                Err(Broken::Silent(_)) if reused => {}
                Err(
                    Broken::Silent(failure)
                    | Broken::Unparsed(failure)
                    | Broken::Answering(failure),
                ) => return Err(failure),
            }
        }
    }

    pub(super) async fn probe(&self) -> Result<impl Future<Output = Result<(), Failure>>, Failure> {
        let tcp = self.dial().await?;
        Ok(async { self.secure(tcp).await.map(drop) })
    }

    pub(super) fn tidy(&self) {
        self.idle.lock().retain_mut(|(connection, since)| {
            since.elapsed() < LONGEST_IDLE && connection.is_usable()
        });
    }

    fn checkout(&self) -> Option<Box<Connection>> {
        loop {
            let (mut connection, _) = self.idle.lock().pop()?;
            if connection.is_usable() {
                return Some(connection);
            }
        }
    }

    async fn connect(&self) -> Result<Box<Connection>, Failure> {
        Connection::new(self.secure(self.dial().await?).await?).await
    }

    async fn dial(&self) -> Result<Socket, Failure> {
        let dialled =
            timeout(self.connect_timeout, TcpStream::connect((self.host.as_str(), self.port)))
                .await;
        let tcp = dialled.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let tcp = tcp.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp.into()));
        tcp.map_err(|error| {
            Failure::from_io(&format!("connecting to {}:{}", self.host, self.port), &error)
        })
    }

    async fn secure(&self, tcp: Socket) -> Result<Stream, Failure> {
        match &self.security {
            Security::Plain => Ok(Stream(Box::new(tcp))),
            Security::Tls(config, name) => {
                let handshake = TlsConnector::from(config.clone()).connect(name.clone(), tcp);
                let stream = timeout(LONGEST_HANDSHAKE, handshake)
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()));
                Ok(Stream(Box::new(
                    stream.map_err(|error| Failure::from_io("TLS handshake", &error))?,
                )))
            }
            Security::NotLoaded => {
                Err(Failure::new(Cause::Unavailable, "a file under `upstream` is not usable yet")
                    .in_doubt("the proxy is not ready"))
            }
        }
    }
}

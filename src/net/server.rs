//! The TLS listener that the apiserver calls.

use std::sync::Arc;
use std::time::Duration;

use rustls::{AlertDescription, ServerConfig};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use super::connection::{self, CallerStream, Shared};
use super::drain::Drain;
use super::handler::Handler;
use super::listener::{ConnectionGuard, Listener};
use crate::telemetry::log::{self, Level};
use crate::telemetry::metrics::METRICS;
use crate::words::words;

const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

words!(
    /// Why a caller's handshake failed.
    HandshakeFailure {
        Rejected = "rejected", ClientCertificate = "clientCertificate", NoCertificate = "noCertificate",
        Timeout = "timeout", Closed = "closed", Protocol = "protocol",
    }
);

/// Accepts connections until the drain says to stop. `limit` and `tls` are called for each one.
pub(crate) async fn run(
    listener: Listener,
    limit: impl Fn() -> usize,
    tls: impl Fn() -> Option<Arc<ServerConfig>>,
    drain: Arc<Drain>,
    handler: impl Handler,
) {
    for reason in HandshakeFailure::ALL {
        METRICS.handshake_failures.with_label_values(&[reason.as_str()]);
    }
    let shared = Arc::new(Shared::new(handler, drain.clone()));
    let serve = |tcp, guard: ConnectionGuard| {
        let (tls, shared) = (tls(), shared.clone());
        async move {
            // Boxed, so that a connection does not keep a handshake's state.
            if let Some((stream, _http2)) = Box::pin(handshake(tls, tcp, &shared.http2)).await {
                connection::serve(&shared, stream, &guard.activity).await;
            }
            drop(guard);
        }
    };
    drain.stop_accepting.run_until_cancelled(listener.run(limit, serve)).await;
}

/// HTTP/2 is offered while `http2` has a permit. The apiserver speaks HTTP/1.1 just as well.
async fn accept(
    mut config: Arc<ServerConfig>,
    tcp: TcpStream,
    http2: &Semaphore,
) -> std::io::Result<(CallerStream, Option<SemaphorePermit<'_>>)> {
    let start = LazyConfigAcceptor::new(Default::default(), tcp).await?;
    let asks = start.client_hello().alpn().is_some_and(|mut all| all.any(|it| it == b"h2"));
    let permit = asks.then(|| http2.try_acquire().ok()).flatten();
    if permit.is_some() {
        Arc::make_mut(&mut config).alpn_protocols.insert(0, b"h2".into());
    }
    Ok((Box::new(start.into_stream(config).await?), permit))
}

async fn handshake(
    config: Option<Arc<ServerConfig>>,
    tcp: TcpStream,
    http2: &Semaphore,
) -> Option<(CallerStream, Option<SemaphorePermit<'_>>)> {
    let peer = tcp.peer_addr().ok();
    let (reason, error) = match config {
        None => (HandshakeFailure::NoCertificate, None),
        Some(config) => match timeout(LONGEST_HANDSHAKE, accept(config, tcp, http2)).await {
            Ok(Ok(accepted)) => return Some(accepted),
            Ok(Err(error)) => (classify(&error), Some(error.to_string())),
            Err(_) => (HandshakeFailure::Timeout, None),
        },
    };
    let failures = METRICS.handshake_failures.with_label_values(&[reason.as_str()]);
    failures.inc();
    // Anyone who can connect can cause these, so they must not crowd the log.
    let notable =
        matches!(reason, HandshakeFailure::Rejected | HandshakeFailure::ClientCertificate)
            && failures.get().is_power_of_two();
    let fields =
        json!({"reason": reason.as_str(), "peer": peer, "error": error, "count": failures.get()});
    log::emit(if notable { Level::Warn } else { Level::Debug }, "handshake_failed", fields);
    None
}

fn classify(error: &std::io::Error) -> HandshakeFailure {
    use AlertDescription as Alert;
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(
            Alert::BadCertificate
            | Alert::UnknownCA
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::DecryptError,
        )) => HandshakeFailure::Rejected,
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => {
            HandshakeFailure::ClientCertificate
        }
        Some(_) => HandshakeFailure::Protocol,
        None => HandshakeFailure::Closed,
    }
}

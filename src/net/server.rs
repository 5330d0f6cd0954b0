//! The TLS listener that the apiserver calls.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use http::Request;
use http::header::CONNECTION;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{AlertDescription, ServerConfig};
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::activity::Watched;
use super::drain::Drain;
use super::{Activity, ConnectionGuard, Listener, READ_BUFFER};
use crate::net::socket::Socket;
use crate::net::wake::WakeFilter;
use crate::telemetry::log::{self, Level};
use crate::telemetry::metrics::METRICS;
use crate::words::words;

const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

/// A connection this young has its first request on the way, so a drain does not close it yet.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

pub(crate) type Response = http::Response<Full<Bytes>>;

/// What answers the requests.
pub(crate) trait Handler:
    tower::Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> Handler for S where
    S: tower::Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

words!(
    /// Why a caller's handshake failed.
    HandshakeFailure {
        Rejected = "rejected", ClientCertificate = "clientCertificate", NoCertificate = "noCertificate",
        Timeout = "timeout", Closed = "closed", Protocol = "protocol",
    }
);

/// Accepts callers until the drain says to stop. `limit` and `tls` are asked anew for each.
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
    let accepting =
        listener.run(limit, |tcp, guard| serve(tcp, guard, tls(), drain.clone(), handler.clone()));
    drain.stop_accepting.run_until_cancelled(accepting).await;
}

async fn serve(
    tcp: TcpStream,
    guard: ConnectionGuard,
    tls: Option<Arc<ServerConfig>>,
    drain: Arc<Drain>,
    handler: impl Handler,
) {
    let born = Instant::now();
    let Some(tls) = Box::pin(handshake(tls, tcp)).await else { return };
    let is_h2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let activity = guard.activity.clone();
    let io = TokioIo::new(Watched::new(tls, activity.clone(), !is_h2));
    let service = session(handler, activity.clone(), is_h2);
    let closing = async {
        tokio::select! {
            () = activity.leave.notified() => {}
            () = drain.closing.cancelled() => if !activity.is_proven() {
                drain.cut.run_until_cancelled(sleep_until(born + FIRST_REQUEST_GRACE)).await;
            }
        }
    };
    if is_h2 {
        let connection = http2::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .serve_connection(io, service);
        Box::pin(drive(connection, closing, &activity, http2::Connection::graceful_shutdown)).await;
    } else {
        let connection = http1::Builder::new()
            .auto_date_header(false)
            .header_read_timeout(None)
            .max_buf_size(READ_BUFFER)
            .serve_connection(io, service);
        drive(connection, closing, &activity, http1::Connection::graceful_shutdown).await;
    }
}

/// Hands one connection's requests to the handler. In HTTP/2, GOAWAY stands in for the handler's
/// `Connection: close`.
fn session(
    handler: impl Handler,
    activity: Arc<Activity>,
    is_h2: bool,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Send {
    service_fn(move |mut request: Request<Incoming>| {
        if !activity.is_proven() {
            request.extensions_mut().insert(activity.clone());
        }
        let busy = activity.begin();
        handler.clone().call(request).map(move |Ok(mut response)| {
            if is_h2 && response.headers_mut().remove(CONNECTION).is_some() {
                busy.0.leave.notify_one();
            }
            Ok(response)
        })
    })
}

/// Runs a connection until it ends or stalls, and shuts it down gracefully once `closing` is due.
async fn drive<C: Future>(
    connection: C,
    closing: impl Future,
    activity: &Activity,
    shut_down: fn(Pin<&mut C>),
) {
    let (mut connection, mut stalled) = (pin!(connection), pin!(activity.stalled()));
    // These seldom have news, and to ask them takes locks that all connections share.
    let closing = pin!(closing);
    let (mut rare, wakes) = (select(stalled.as_mut(), closing), WakeFilter::new());
    // hyper wakes itself over each request's body.
    let own_wakes = WakeFilter::new();
    tokio::select! {
        biased;
        _ = poll_fn(|task| own_wakes.poll(task, |cx| connection.poll_unpin(cx))) => return,
        event = poll_fn(|task| wakes.poll(task, |cx| rare.poll_unpin(cx))) => match event {
            Either::Left(_) => return,
            Either::Right(_) => shut_down(connection.as_mut()),
        },
    }
    tokio::select! {
        _ = connection => {}
        () = stalled => {}
    }
}

async fn handshake(config: Option<Arc<ServerConfig>>, tcp: TcpStream) -> Option<TlsStream<Socket>> {
    let peer = tcp.peer_addr().ok();
    let (reason, error) = match config {
        None => (HandshakeFailure::NoCertificate, None),
        Some(config) => {
            match timeout(LONGEST_HANDSHAKE, TlsAcceptor::from(config).accept(tcp.into())).await {
                Ok(Ok(tls)) => return Some(tls),
                Ok(Err(error)) => (classify(&error), Some(error.to_string())),
                Err(_) => (HandshakeFailure::Timeout, None),
            }
        }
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

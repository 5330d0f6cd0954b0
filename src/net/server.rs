//! The TLS listener that the apiserver calls.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::AlertDescription;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::activity::Watched;
use super::{Activity, ConnectionGuard, Listener, READ_BUFFER};
use crate::net::socket::Socket;
use crate::net::wake::WakeFilter;
use crate::proxy::{self, Arrival, Next, Response};
use crate::runtime::Runtime;
use crate::telemetry::log::{self, Level};
use crate::telemetry::metrics::METRICS;

const LONGEST_HANDSHAKE: Duration = Duration::from_secs(10);

/// A connection this young has its first request on the way, so a drain does not close it yet.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);

/// Accepts callers until the drain says to stop. `descriptors` is the process's limit.
pub(crate) async fn run(runtime: &'static Runtime, listener: Listener, descriptors: usize) {
    for reason in
        ["rejected", "clientCertificate", "noCertificate", "timeout", "closed", "protocol"]
    {
        METRICS.handshake_failures.with_label_values(&[reason]);
    }
    let limit = || {
        let config = &runtime.snapshot.load().config;
        // Callers must never take the descriptors that the webhook's connections and the probes need.
        let kept =
            (2 * config.upstream.max_in_flight.0 + descriptors / 8 + 32).min(descriptors * 5 / 8);
        config.limits.connections.0.min(descriptors - kept)
    };
    let stack = proxy::stack();
    let accepting =
        listener.run(limit, move |tcp, guard| serve(runtime, stack.clone(), tcp, guard));
    runtime.drain.stop_accepting.run_until_cancelled(accepting).await;
}

async fn serve(
    runtime: &'static Runtime,
    stack: impl Next<Arrival, Response, Infallible>,
    tcp: TcpStream,
    guard: ConnectionGuard,
) {
    let (born, drain) = (Instant::now(), &runtime.drain);
    let Some(tls) = Box::pin(handshake(runtime, tcp)).await else { return };
    let is_h2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
    let (activity, leave) = (guard.activity.clone(), Arc::new(Notify::new()));
    let io = TokioIo::new(Watched::new(tls, activity.clone(), !is_h2));
    let service = session(runtime, stack, activity.clone(), is_h2.then(|| leave.clone()));
    let closing = async {
        tokio::select! {
            () = leave.notified() => {}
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

/// Hands one connection's requests to the stack. `leave` is for HTTP/2, where GOAWAY stands in for
/// `Connection: close` and like it comes with a response.
fn session(
    runtime: &'static Runtime,
    stack: impl Next<Arrival, Response, Infallible>,
    activity: Arc<Activity>,
    leave: Option<Arc<Notify>>,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Send {
    service_fn(move |mut request: Request<Incoming>| {
        if !activity.is_proven() {
            request.extensions_mut().insert(activity.clone());
        }
        let (busy, leave) = (activity.begin(), leave.clone());
        stack.clone().call(Arrival { runtime, request }).inspect(move |_| {
            if let Some(leave) = leave.filter(|_| runtime.drain.started.is_cancelled()) {
                leave.notify_one();
            }
            drop(busy);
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

async fn handshake(runtime: &Runtime, tcp: TcpStream) -> Option<TlsStream<Socket>> {
    let peer = tcp.peer_addr().ok();
    let config = runtime.snapshot.load().server_tls.clone();
    let (reason, error) = match config {
        None => ("noCertificate", None),
        Some(config) => {
            match timeout(LONGEST_HANDSHAKE, TlsAcceptor::from(config).accept(tcp.into())).await {
                Ok(Ok(tls)) => return Some(tls),
                Ok(Err(error)) => (classify(&error), Some(error.to_string())),
                Err(_) => ("timeout", None),
            }
        }
    };
    let failures = METRICS.handshake_failures.with_label_values(&[reason]);
    failures.inc();
    // Anyone who can connect can cause these, so they must not crowd the log.
    let notable =
        matches!(reason, "rejected" | "clientCertificate") && failures.get().is_power_of_two();
    let fields = json!({"reason": reason, "peer": peer, "error": error, "count": failures.get()});
    log::emit(if notable { Level::Warn } else { Level::Debug }, "handshake_failed", fields);
    None
}

fn classify(error: &std::io::Error) -> &'static str {
    use AlertDescription as Alert;
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(
            Alert::BadCertificate
            | Alert::UnknownCA
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::DecryptError,
        )) => "rejected",
        Some(rustls::Error::InvalidCertificate(_) | rustls::Error::NoCertificatesPresented) => {
            "clientCertificate"
        }
        Some(_) => "protocol",
        None => "closed",
    }
}

//! The plain HTTP port for probes, metrics and the drain.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::net::{ConnectionGuard, Connections, Listener};
use crate::proxy::Response;
use crate::runtime::Runtime;
use crate::telemetry::metrics::METRICS;

/// The kubelet also runs preStop before a liveness restart, when no drain is coming.
const WAIT_FOR_A_DRAIN: Duration = Duration::from_secs(5);

/// Connections here make way for newer ones, so waiters cannot starve a probe.
pub(crate) async fn run(
    runtime: &'static Runtime,
    listener: Listener,
    callers: Arc<Connections>,
    descriptors: usize,
) {
    let limit = || (descriptors / 8).clamp(4, 1024);
    listener.run(limit, |tcp, guard| serve(runtime, callers.clone(), tcp, guard)).await;
}

async fn serve(
    runtime: &'static Runtime,
    callers: Arc<Connections>,
    tcp: TcpStream,
    _guard: ConnectionGuard,
) {
    let local = tcp.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
    let service = hyper::service::service_fn(|request| {
        let callers = &callers;
        async move {
            let (status, body) = route(runtime, callers, local, request).await;
            let mut response = Response::new(body.into());
            *response.status_mut() = status;
            response.headers_mut().insert(
                CONTENT_TYPE,
                HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
            );
            Ok::<_, Infallible>(response)
        }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .timer(TokioTimer::new())
        .header_read_timeout(Duration::from_secs(5))
        .serve_connection(TokioIo::new(tcp), service);
    let longest = runtime.snapshot.load().config.shutdown.timeout.0 + 4 * WAIT_FOR_A_DRAIN;
    let _ = timeout(longest, connection).await;
}

async fn route(
    runtime: &Runtime,
    callers: &Connections,
    local: bool,
    request: Request<Incoming>,
) -> (StatusCode, String) {
    let drain = &runtime.drain;
    let reads = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, line) = match request.uri().path() {
        "/healthz" if reads => (StatusCode::OK, "ok".into()),
        "/readyz" if reads => match unready(runtime) {
            Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
            None => (StatusCode::OK, "ready".into()),
        },
        "/metrics" if reads => return (StatusCode::OK, metrics(runtime, callers)),
        "/drained" if reads => match timeout(WAIT_FOR_A_DRAIN, drain.started.cancelled()).await {
            Ok(()) => {
                drain.finished.cancelled().await;
                (StatusCode::OK, "drained".into())
            }
            Err(_) => (StatusCode::OK, "not draining".into()),
        },
        "/drain" if request.method() == Method::POST && local => {
            drain.started.cancel();
            (StatusCode::OK, "draining".into())
        }
        "/drain" if request.method() == Method::POST => {
            (StatusCode::FORBIDDEN, "only loopback callers may start a drain".into())
        }
        "/drain" => (StatusCode::METHOD_NOT_ALLOWED, "use POST".into()),
        "/healthz" | "/readyz" | "/metrics" | "/drained" => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET".into())
        }
        _ => (
            StatusCode::NOT_FOUND,
            "the routes are /healthz, /readyz, /metrics, /drained and /drain".into(),
        ),
    };
    (status, line + "\n")
}

fn unready(runtime: &Runtime) -> Option<String> {
    let waiting = || {
        (!runtime.webhook_seen.load(Relaxed))
            .then(|| "the webhook has not accepted a connection yet".into())
    };
    let draining = runtime.drain.started.is_cancelled().then(|| "draining".into());
    draining.or_else(|| runtime.snapshot.load().unready.clone()).or_else(waiting)
}

/// Gauges are read here, so that requests need not keep them.
fn metrics(runtime: &Runtime, callers: &Connections) -> String {
    let (in_flight, queued) = runtime.gate.load();
    for (gauge, value) in [
        (&METRICS.upstream_in_flight, in_flight),
        (&METRICS.upstream_queued, queued),
        (&METRICS.connections, callers.open()),
        (&METRICS.buffered_bytes, runtime.buffers.used()),
        (&METRICS.rechecks_pending, runtime.rechecks.len()),
    ] {
        gauge.set(value as i64);
    }
    for rule in runtime.snapshot.load().config.rules.iter().filter(|rule| rule.breaker.is_some()) {
        METRICS
            .breaker_open
            .with_label_values(&[&rule.name])
            .set(runtime.breakers.lock().is_open(&rule.name).into());
    }
    METRICS.render()
}

//! The plain HTTP port for probes, metrics and the drain.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::net::drain::Drain;
use crate::net::handler::Response;
use crate::net::{ConnectionGuard, Connections, Listener};
use crate::proxy::Proxy;
use crate::telemetry::metrics::METRICS;

/// How long `/drained` waits for a drain to start. The kubelet also runs preStop before a liveness
/// restart, when no drain is coming.
const WAIT_FOR_A_DRAIN: Duration = Duration::from_secs(5);

pub(crate) struct Admin {
    pub(crate) proxy: Arc<Proxy>,
    pub(crate) drain: Arc<Drain>,
    pub(crate) started: jiff::Timestamp,
    /// The connections on `listen`, and those on this port.
    pub(crate) callers: Arc<Connections>,
    pub(crate) probes: Arc<Connections>,
    /// The first supervised task to have ended.
    pub(crate) failed_task: OnceLock<&'static str>,
}

impl Admin {
    /// At the connection limit the oldest is evicted, so clients waiting on `/drained` cannot lock
    /// out a probe.
    pub(crate) async fn run(self: Arc<Self>, listener: Listener, descriptors: usize) {
        let limit = || (descriptors / 8).clamp(4, 1024);
        listener.run(limit, |tcp, guard| self.clone().serve(tcp, guard)).await;
    }

    async fn serve(self: Arc<Self>, tcp: TcpStream, _guard: ConnectionGuard) {
        let local = tcp.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback());
        let service = hyper::service::service_fn(|request| {
            let admin = &self;
            async move {
                let (status, body) = admin.route(local, request).await;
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
        let longest = self.proxy.snapshot().config.shutdown.timeout.0 + 4 * WAIT_FOR_A_DRAIN;
        let _ = timeout(longest, connection).await;
    }

    async fn route(&self, local: bool, request: Request<Incoming>) -> (StatusCode, String) {
        let drain = &self.drain;
        let reads = matches!(*request.method(), Method::GET | Method::HEAD);
        let (status, line) = match request.uri().path() {
            "/healthz" if reads => match self.failed_task.get() {
                Some(task) => {
                    (StatusCode::SERVICE_UNAVAILABLE, format!("the `{task}` task has failed"))
                }
                None => (StatusCode::OK, "ok".into()),
            },
            "/readyz" if reads => match self.unready() {
                Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
                None => (StatusCode::OK, "ready".into()),
            },
            "/metrics" if reads => return (StatusCode::OK, self.metrics()),
            "/drained" if reads => match timeout(WAIT_FOR_A_DRAIN, drain.started.cancelled()).await
            {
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

    pub(super) fn unready(&self) -> Option<String> {
        let snapshot = self.proxy.snapshot();
        let draining = self.drain.started.is_cancelled().then(|| "draining".into());
        draining
            .or_else(|| snapshot.unready.clone())
            .or_else(|| snapshot.upstream.summary.unready())
    }

    fn metrics(&self) -> String {
        self.proxy.update_gauges();
        METRICS.connections.set(self.callers.open() as i64);
        METRICS.render()
    }
}

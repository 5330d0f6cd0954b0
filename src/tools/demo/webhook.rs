//! A small webhook whose latency and faults can be switched while it runs.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsAcceptor;

use super::{Print, verdicts};
use crate::admission::{Review, Verdict};
use crate::config::address::Listen;
use crate::config::value::Span;
use crate::net::tls::{self, Pair};
use crate::net::{ConnectionGuard, Listener};
use crate::tools::Error;
use crate::words::{unknown, words};

type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address on which to serve /validate, /mutate and /convert
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9443")]
    pub(super) listen: Listen,
    /// The address of the plain HTTP control port: POST /?fault=hang&latency=50ms&percent=30 sets
    /// the behaviour, GET / shows it, and GET /readyz is a readiness probe
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9080")]
    pub(super) control: Listen,
    /// Serve TLS with this certificate, read anew for each connection
    #[arg(long, value_name = "FILE", requires = "key_file")]
    pub(super) cert_file: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    pub(super) key_file: Option<PathBuf>,
    /// Stay unready for this long after starting, and meanwhile allow everything, like a webhook
    /// that has not loaded its policies
    #[arg(long, value_name = "DURATION", default_value = "0")]
    pub(super) warm_up: Span,
    #[command(flatten)]
    pub(super) behaviour: Behaviour,
}

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Behaviour {
    /// The fault to start with: none, hang, drip, refuse, reset, error, html, wrong-uid, throttle
    /// or internal-error
    #[arg(long, default_value = "none")]
    pub(super) fault: Fault,
    /// A delay to add to every answer
    #[arg(long, value_name = "DURATION", default_value = "0")]
    latency: Span,
    /// Make that delay work, which this many workers share among all calls; 0 is no limit
    #[arg(long, default_value_t = 0)]
    workers: u32,
    /// The percentage of calls that get the fault
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u8).range(..=100))]
    percent: u8,
}

words!(Fault {
    None = "none", Hang = "hang", Drip = "drip", Refuse = "refuse", Reset = "reset", Error = "error", Html = "html",
    WrongUid = "wrong-uid", Throttle = "throttle", InternalError = "internal-error",
});

pub(super) struct Webhook {
    pub(super) address: SocketAddr,
    pub(super) control: SocketAddr,
    pub(super) behaviour: watch::Sender<Behaviour>,
    warm_at: Instant,
    /// Each call that is being worked on holds a clone.
    working: Arc<()>,
    files: Option<(PathBuf, PathBuf)>,
    /// The PEM last read, and the configuration made from it.
    tls: Mutex<Option<([Vec<u8>; 2], TlsAcceptor)>>,
}

/// Exits at once on SIGTERM, to imitate a webhook that has no graceful shutdown.
pub(crate) async fn run(args: Args, print: Print) -> Result<bool, Error> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let webhook = Webhook::start(args)?;
    print(
        &json!({"event": "listening", "listen": webhook.address, "control": webhook.control})
            .to_string(),
    )?;
    tokio::select! {
        _ = terminate.recv() => Ok(true),
        _ = interrupt.recv() => Ok(true),
    }
}

impl Behaviour {
    pub(super) const HEALTHY: Self =
        Self { fault: Fault::None, latency: Span::seconds(0), workers: 0, percent: 100 };

    /// A setting that the query omits is reset to its healthy default.
    fn from_query(query: &str) -> Result<Self, String> {
        let mut behaviour = Self::HEALTHY;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=').unwrap_or((pair, "")) {
                ("fault", fault) => behaviour.fault = fault.parse()?,
                ("latency", latency) => behaviour.latency = latency.parse()?,
                ("workers", n) => {
                    behaviour.workers = n.parse().map_err(|_| "workers is a number")?
                }
                ("percent", n) => {
                    behaviour.percent =
                        n.parse().ok().filter(|n| *n <= 100).ok_or("percent is 0 to 100")?
                }
                (key, _) => {
                    return Err(unknown("key", key, &["fault", "latency", "workers", "percent"]));
                }
            }
        }
        Ok(behaviour)
    }
}

impl Webhook {
    /// Its tasks last as long as the runtime.
    pub(super) fn start(args: Args) -> Result<Arc<Self>, Error> {
        let bind = |flag, at| {
            Listener::bind(at).map_err(|error| format!("--{flag}: cannot listen on {at}: {error}"))
        };
        let (reviews, control) = (bind("listen", args.listen)?, bind("control", args.control)?);
        let webhook = Arc::new(Self {
            address: reviews.address,
            control: control.address,
            behaviour: watch::Sender::new(args.behaviour),
            warm_at: Instant::now() + args.warm_up.0,
            working: Arc::default(),
            files: args.cert_file.zip(args.key_file),
            tls: Mutex::new(None),
        });
        webhook.acceptor()?;
        tokio::spawn(webhook.clone().accept(reviews));
        let controlled = webhook.clone();
        tokio::spawn(control.run(
            || 64,
            move |tcp, guard| {
                let webhook = controlled.clone();
                async move {
                    let service = service_fn(|request| {
                        webhook.handle_control(request).map(Ok::<_, Infallible>)
                    });
                    let _ =
                        http1::Builder::new().serve_connection(TokioIo::new(tcp), service).await;
                    drop(guard);
                }
            },
        ));
        Ok(webhook)
    }

    async fn handle_control(&self, request: Request<Incoming>) -> Response<Body> {
        if request.method() == Method::POST {
            match Behaviour::from_query(request.uri().query().unwrap_or_default()) {
                Ok(behaviour) => drop(self.behaviour.send_replace(behaviour)),
                Err(error) => return whole(StatusCode::BAD_REQUEST, "text/plain", error + "\n"),
            }
        }
        let Behaviour { fault, latency, percent, .. } = *self.behaviour.borrow();
        if request.uri().path() == "/readyz" {
            if fault == Fault::Hang {
                return std::future::pending().await;
            } else if fault == Fault::Refuse || Instant::now() < self.warm_at {
                return whole(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not ready\n");
            }
        }
        whole(
            StatusCode::OK,
            "text/plain",
            format!("fault={fault} latency={latency} percent={percent}\n"),
        )
    }

    async fn until_refusing(&self, refusing: bool) {
        let _ = self
            .behaviour
            .subscribe()
            .wait_for(|behaviour| (behaviour.fault == Fault::Refuse) == refusing)
            .await;
    }

    /// Accepts connections. During the `refuse` fault the listener is closed, so callers get a real
    /// "connection refused".
    async fn accept(self: Arc<Self>, first: Listener) {
        let mut listener = Ok(first);
        loop {
            match listener {
                Ok(listener) => tokio::select! {
                    () = listener.run(|| 16_384, |tcp, guard| self.clone().serve(tcp, guard)) => {}
                    () = self.until_refusing(true) => {}
                },
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
            self.until_refusing(false).await;
            listener =
                Listener::bind(Listen { host: Some(self.address.ip()), port: self.address.port() });
        }
    }

    async fn serve(self: Arc<Self>, tcp: TcpStream, _guard: ConnectionGuard) {
        let webhook = self.clone();
        let service = service_fn(move |request| webhook.clone().answer(request));
        let acceptor = self.acceptor();
        let connection = async {
            match acceptor.ok()? {
                None => {
                    http1::Builder::new().serve_connection(TokioIo::new(tcp), service).await.ok()
                }
                Some(tls) => http1::Builder::new()
                    .serve_connection(TokioIo::new(tls.accept(tcp).await.ok()?), service)
                    .await
                    .ok(),
            }
        };
        tokio::select! {
            _ = connection => {}
            () = self.until_refusing(true) => {}
        }
    }

    fn acceptor(&self) -> Result<Option<TlsAcceptor>, String> {
        let Some((certificate, key)) = &self.files else { return Ok(None) };
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))
        };
        let mut held = self.tls.lock();
        let fresh = read(certificate)
            .and_then(|certificate| Ok([certificate, read(key)?]))
            .and_then(|pem| {
                if held.as_ref().is_none_or(|(known, _)| *known != pem) {
                    let pair = Pair::from_pem(&pem[0], &pem[1])
                        .map_err(|why| format!("{}: {why}", certificate.display()))?;
                    let mut config = Arc::unwrap_or_clone(tls::server_config(&pair, None));
                    config.alpn_protocols = vec![b"http/1.1".into()];
                    *held = Some((pem, Arc::new(config).into()));
                }
                Ok(())
            });
        held.as_ref().map_or(fresh.map(|()| None), |(_, acceptor)| Ok(Some(acceptor.clone())))
    }

    /// Workers share their time among all calls, as goroutines share cores.
    async fn work(&self, mut left: Duration, workers: u32) {
        let _working = self.working.clone();
        while !left.is_zero() {
            let start = Instant::now();
            sleep(if workers == 0 { left } else { left.min(Duration::from_millis(10)) }).await;
            let calls = (Arc::strong_count(&self.working) - 1) as f64;
            let share = if workers == 0 { 1.0 } else { (f64::from(workers) / calls).min(1.0) };
            left = left.saturating_sub(start.elapsed().mul_f64(share));
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, crate::tools::client::Error> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, 64 << 20).collect().await?.to_bytes();
        let Behaviour { fault, latency, workers, percent } = *self.behaviour.borrow();
        let fault = if fastrand::u8(..100) < percent { fault } else { Fault::None };
        self.work(latency.0, workers).await;
        let answer = match Review::read(&body) {
            Some(review) if fault == Fault::InternalError => Some(
                Verdict {
                    code: 500,
                    message: "the demo webhook panicked".into(),
                    ..Verdict::default()
                }
                .encode(&review),
            ),
            Some(review) if Instant::now() < self.warm_at => Some(Verdict::allow().encode(&review)),
            Some(mut review) => {
                review.request.uid += if fault == Fault::WrongUid { "-wrong" } else { "" };
                Some(verdicts::admit(head.uri.path(), &review).encode(&review))
            }
            None => verdicts::convert(&body),
        };
        Ok(match (fault, answer) {
            (Fault::Hang, _) => std::future::pending().await,
            (Fault::Error, _) => {
                whole(StatusCode::INTERNAL_SERVER_ERROR, "text/plain", "internal server error\n")
            }
            (Fault::Throttle, _) => {
                whole(StatusCode::TOO_MANY_REQUESTS, "text/plain", "too many requests\n")
            }
            (Fault::Html, _) => {
                whole(StatusCode::OK, "text/html", "<html><body>Please sign in</body></html>\n")
            }
            (_, None) => whole(
                StatusCode::BAD_REQUEST,
                "text/plain",
                "expected an admission or conversion review\n",
            ),
            (Fault::Drip, Some(answer)) => dripped(answer, Duration::from_millis(250), usize::MAX),
            (Fault::Reset, Some(answer)) => dripped(answer, Duration::from_millis(1), 8),
            (_, Some(answer)) => whole(StatusCode::OK, "application/json", answer),
        })
    }
}

fn whole(status: StatusCode, media_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response =
        Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert("content-type", http::HeaderValue::from_static(media_type));
    response
}

/// Sends `answer` one byte every `gap`, and aborts the response at byte `break_at`.
fn dripped(answer: Bytes, gap: Duration, break_at: usize) -> Response<Body> {
    let bytes = futures_util::stream::unfold(0, move |at| {
        let byte = (at < answer.len()).then(|| answer.slice(at..=at));
        async move {
            sleep(gap).await;
            Some((
                if at == break_at {
                    Err(io::ErrorKind::ConnectionReset.into())
                } else {
                    Ok(Frame::data(byte?))
                },
                at + 1,
            ))
        }
    });
    Response::new(StreamBody::new(bytes).boxed_unsync())
}

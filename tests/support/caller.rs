//! Callers that keep a connection alive and, like the apiserver, never retry.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use super::{Instant, review_in, sleep};

pub(crate) type Error = Box<dyn std::error::Error + Send + Sync>;

/// A TLS server and how to verify it.
#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    pub(crate) name: String,
    pub(crate) tls: Arc<rustls::ClientConfig>,
}

pub(crate) struct Caller {
    server: Server,
    /// Its own address, on loopback.
    from: Option<IpAddr>,
    sender: Option<http1::SendRequest<Full<Bytes>>>,
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) json: Value,
    pub(crate) took: Duration,
}

impl Server {
    pub(crate) async fn connect(&self) -> Result<TlsStream<TcpStream>, Error> {
        self.handshake(TcpStream::connect(self.address).await?).await
    }

    pub(crate) async fn handshake(&self, tcp: TcpStream) -> Result<TlsStream<TcpStream>, Error> {
        tcp.set_nodelay(true)?;
        Ok(TlsConnector::from(self.tls.clone()).connect(self.name.clone().try_into()?, tcp).await?)
    }

    /// The leaf that a new connection is shown.
    pub(crate) async fn certificate(&self) -> Option<CertificateDer<'static>> {
        Some(self.connect().await.ok()?.get_ref().1.peer_certificates()?[0].clone())
    }

    pub(crate) fn caller(&self) -> Caller {
        Caller { server: self.clone(), from: None, sender: None }
    }
}

impl Caller {
    pub(crate) fn at(self, from: IpAddr) -> Self {
        Self { from: Some(from), ..self }
    }

    async fn connect(&self) -> Result<TlsStream<TcpStream>, Error> {
        let Some(from) = self.from else { return self.server.connect().await };
        let socket = TcpSocket::new_v4()?;
        socket.bind((from, 0).into())?;
        self.server.handshake(socket.connect(self.server.address).await?).await
    }

    pub(crate) async fn send(&mut self, request: Request<Bytes>) -> Result<Reply, Error> {
        let start = Instant::now();
        let mut sender = match self.sender.take() {
            Some(sender) => sender,
            None => {
                let (sender, connection) =
                    http1::handshake(TokioIo::new(self.connect().await?)).await?;
                tokio::spawn(connection);
                sender
            }
        };
        sender.ready().await?;
        let response = tokio::time::timeout(
            Duration::from_secs(60),
            sender.send_request(request.map(Full::new)),
        )
        .await??;
        let (head, body) = response.into_parts();
        let body = body.collect().await?.to_bytes();
        self.sender = Some(sender)
            .filter(|_| head.headers.get("connection").is_none_or(|value| value != "close"));
        let json = serde_json::from_slice(&body).unwrap_or_default();
        Ok(Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
            json,
            took: start.elapsed(),
        })
    }

    pub(crate) async fn post(
        &mut self,
        target: &str,
        body: impl Into<Bytes>,
    ) -> Result<Reply, Error> {
        let request = Request::post(target)
            .header("host", &self.server.name)
            .header("content-type", "application/json");
        self.send(request.body(body.into())?).await
    }

    pub(crate) async fn ask(&mut self, review: &Value) -> Result<Reply, Error> {
        self.post("/validate?timeout=10s", review.to_string()).await
    }
}

impl Reply {
    /// `allowed`, `denied` or `HTTP 502` and, if the proxy decided, ` by RULE ACTION CAUSE`.
    pub(crate) fn summary(&self) -> String {
        let response = &self.json["response"];
        let verdict = match response["allowed"].as_bool().filter(|_| self.status == 200) {
            Some(true) => "allowed".into(),
            Some(false) => "denied".into(),
            None => format!("HTTP {}", self.status),
        };
        match ["rule", "action", "cause"]
            .map(|key| response["auditAnnotations"][format!("failopen-{key}")].as_str())
        {
            [Some(rule), Some(action), Some(cause)] => {
                format!("{verdict} by {rule} {action} {cause}")
            }
            _ => verdict,
        }
    }
}

/// Concurrent callers, each reporting what became of every call.
pub(crate) struct Load {
    stop: CancellationToken,
    callers: JoinSet<Vec<(Instant, String)>>,
}

/// When each call ended, and `ok` or what was wrong with it.
pub(crate) struct Outcomes(pub(crate) Vec<(Instant, String)>);

impl Load {
    /// `call` takes a caller and returns it with the outcome.
    pub(crate) fn of<F>(
        count: usize,
        gap: Duration,
        server: &Server,
        call: impl Fn(Caller) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = (Caller, String)> + Send,
    {
        let mut load = Self { stop: CancellationToken::new(), callers: JoinSet::new() };
        for _ in 0..count {
            let (mut caller, stop, call) = (server.caller(), load.stop.clone(), call.clone());
            load.callers.spawn(async move {
                let (mut outcomes, start) = (Vec::new(), Instant::now());
                while !stop.is_cancelled() && start.elapsed() < Duration::from_secs(3600) {
                    let outcome;
                    (caller, outcome) = call(caller).await;
                    outcomes.push((Instant::now(), outcome));
                    sleep(gap).await;
                }
                outcomes
            });
        }
        load
    }

    /// Eight callers, each expecting the webhook's own allow.
    pub(crate) fn start(server: &Server) -> Self {
        Self::of(8, super::ms(10), server, |mut caller| async move {
            let outcome = caller
                .ask(&review_in("load", "fine"))
                .await
                .map_or_else(|error| error.to_string(), |reply| reply.summary());
            (caller, if outcome == "allowed" { "ok".into() } else { outcome })
        })
    }

    pub(crate) async fn finish(self) -> Outcomes {
        self.stop.cancel();
        Outcomes(self.callers.join_all().await.concat())
    }
}

impl Outcomes {
    pub(crate) fn bad(&self) -> Vec<&(Instant, String)> {
        self.0.iter().filter(|(_, outcome)| outcome != "ok").collect()
    }

    /// From the first bad call to the last.
    pub(crate) fn bad_span(&self) -> Duration {
        let times = || self.bad().into_iter().map(|(at, _)| *at);
        times().max().zip(times().min()).map_or(Duration::ZERO, |(last, first)| last - first)
    }

    pub(crate) fn report(&self, what: &str) -> &Self {
        println!(
            "figure: {what}: {} of {} calls failed or fell back, over {:.2?}",
            self.bad().len(),
            self.0.len(),
            self.bad_span()
        );
        self
    }

    #[track_caller]
    pub(crate) fn assert_all_ok(&self) {
        let bad = self.bad();
        assert!(
            self.0.len() >= 8 && bad.is_empty(),
            "{} of {} calls: {:?}",
            bad.len(),
            self.0.len(),
            &bad[..bad.len().min(5)]
        );
    }
}

//! Runs a readiness probe as the kubelet does.

use bytes::Bytes;
use http::header::{CONNECTION, HOST};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use crate::config::Upstream;
use crate::config::probe::{self, Scheme};
use crate::net::tls;
use crate::upstream::Failure;
use crate::upstream::dial::Dialer;
use crate::upstream::endpoint::Security;

pub(in crate::upstream) struct Readiness {
    pub(super) config: probe::Probe,
    dialer: Dialer,
    security: Security,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("HTTP {}", .0.as_u16())]
    Status(StatusCode),
    #[error(transparent)]
    Call(#[from] Failure),
    #[error("no answer in time")]
    Silent,
}

impl Readiness {
    pub(in crate::upstream) fn new(config: &probe::Probe, upstream: &Upstream) -> Self {
        let host = &upstream.url.host;
        let security = match config.http_get.as_ref().and_then(|get| get.scheme) {
            Some(Scheme::Https) => Security::Tls(tls::client_config(None, None), host.0.clone()),
            _ => Security::Plain,
        };
        let mut dialer = Dialer::new(&host.0.to_str(), config.port(), 2 * config.timeout());
        dialer.also = upstream.pod_ip;
        Self { config: config.clone(), dialer, security }
    }

    pub(super) async fn run(&self) -> Result<(), Error> {
        timeout(self.config.timeout(), self.ask()).await.unwrap_or(Err(Error::Silent))
    }

    async fn ask(&self) -> Result<(), Error> {
        let stream = self.security.secure(self.dialer.dial().await?).await?;
        let Some(get) = &self.config.http_get else { return Ok(()) };
        let mut request = Request::new(Empty::<Bytes>::new());
        if let Some(path) = &get.path {
            *request.uri_mut() = path.0.clone().into();
        }
        let headers = request.headers_mut();
        headers.extend(get.http_headers.iter().map(|it| (it.name.0.clone(), it.value.0.clone())));
        headers.entry(HOST).or_insert(self.dialer.authority().parse().expect("a loopback address"));
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(Failure::Http)?;
        // The connection ends once the response, and so its body, has been dropped.
        let status =
            async move { sender.send_request(request).await.map(|answer| answer.status()) };
        match tokio::join!(status, connection).0.map_err(Failure::Http)? {
            status if status.is_success() || status.is_redirection() => Ok(()),
            status => Err(Error::Status(status)),
        }
    }
}

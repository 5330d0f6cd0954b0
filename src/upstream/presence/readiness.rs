//! Runs a readiness probe as the kubelet does.

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::response::Parts;
use http::{HeaderValue, Request, StatusCode, Uri};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use crate::config::Upstream;
use crate::config::probe::{self, Scheme};
use crate::net::tls;
use crate::upstream::dial::{Dialer, Security};
use crate::upstream::failure::Failure;

const MAX_REDIRECTS: usize = 10;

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
    #[error("too many redirects")]
    Redirects,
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

    /// The kubelet follows a redirect to the same host, and passes any other.
    async fn ask(&self) -> Result<(), Error> {
        let Some(get) = &self.config.http_get else {
            return Ok(self.dialer.dial().await.map(drop)?);
        };
        let mut target = get.path.clone().map_or_else(Uri::default, |path| path.0.into());
        for _ in 0..MAX_REDIRECTS {
            let head = self.get(get, target).await?;
            let location = head.headers.get(LOCATION).and_then(|it| it.to_str().ok());
            match location.filter(|it| it.starts_with('/') && !it.starts_with("//")).map(str::parse)
            {
                Some(Ok(next)) if head.status.is_redirection() => target = next,
                _ if head.status.is_success() || head.status.is_redirection() => return Ok(()),
                _ => return Err(Error::Status(head.status)),
            }
        }
        Err(Error::Redirects)
    }

    async fn get(&self, get: &probe::HttpGet, target: Uri) -> Result<Parts, Failure> {
        let stream = self.security.secure(self.dialer.dial().await?).await?;
        let mut request = Request::new(Empty::<Bytes>::new());
        *request.uri_mut() = target;
        let headers = request.headers_mut();
        headers.extend(get.http_headers.iter().map(|it| (it.name.0.clone(), it.value.0.clone())));
        headers.entry(HOST).or_insert(self.dialer.authority().parse().expect("a loopback address"));
        // Knative's webhooks know a probe by this (`pkg/probe/http/request.go` in Kubernetes).
        for (name, default) in [(USER_AGENT, "kube-probe/1.34"), (ACCEPT, "*/*")] {
            if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
                headers.remove(name);
            }
        }
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(Failure::Http)?;
        // The connection ends once the response's body has been dropped.
        let head = async move { sender.send_request(request).await.map(|it| it.into_parts().0) };
        tokio::join!(head, connection).0.map_err(Failure::Http)
    }
}

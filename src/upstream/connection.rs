//! One HTTP/1.1 connection to a webhook.
//!
//! It has no task of its own: the request that holds it polls it. That saves a hand-off between
//! tasks in each direction, and cancels the webhook's call when the caller disconnects.

use std::error::Error;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use http::header::HOST;
use http::response::Parts;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout};

use super::call::{Answered, Called, Outgoing};
use super::failure::{Failed, Failure, Reply, Stage};
use super::stream::{Duplex, Tap, TappedStream};
use crate::admission::{Answer, Doubt, Ending, Evidence, Received};
use crate::net::READ_BUFFER;
use crate::net::buffer::Collector;
use crate::net::peer::Peer;

/// How long to wait for more bytes when an answer may be a verdict whose declared length is too
/// short. This is Linux's minimum TCP retransmission timeout. Only bad answers incur the wait.
const LINGER: Duration = Duration::from_millis(200);

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Driver,
    tap: Arc<Mutex<Tap>>,
    _counted: Arc<()>,
}

struct Driver {
    running: Option<http1::Connection<TokioIo<TappedStream>, Full<Bytes>>>,
    /// Once it has ended: the stream, and what hyper had read but not parsed.
    ended: Option<(TappedStream, Bytes)>,
}

/// The part of an answer read so far. Kept outside the reading future, which may be cancelled.
#[derive(Default)]
struct Partial {
    message: Option<(Parts, Collector)>,
    has_trailers: bool,
}

impl Connection {
    pub(super) async fn new(io: Box<dyn Duplex>, counted: Arc<()>) -> Result<Box<Self>, Failure> {
        let tap = Arc::<Mutex<Tap>>::default();
        let (sender, driver) = http1::Builder::new()
            // Go's client tolerates these header defects, so an answer that has them may be a
            // denial.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_buf_size(READ_BUFFER)
            .handshake(TokioIo::new(TappedStream { io, tap: tap.clone() }))
            .await
            .map_err(Failure::Http)?;
        let driver = Driver { running: Some(driver), ended: None };
        Ok(Box::new(Self { sender, driver, tap, _counted: counted }))
    }

    /// Whether it can take another request, as far as is known without waiting.
    pub(super) fn is_usable(&mut self) -> bool {
        self.driver.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.running.is_some() && self.sender.is_ready()
    }

    /// Whether the latest exchange failed without one byte of an answer.
    pub(super) fn was_silent(&self) -> bool {
        self.tap.lock().bytes.is_empty()
    }

    pub(super) async fn exchange(&mut self, outgoing: Outgoing<'_>, host: &HeaderValue) -> Called {
        let Self { sender, driver, tap, .. } = self;
        tap.lock().clear();
        let (mut partial, sent) = (Partial::default(), Instant::now());
        let read = {
            let response = sender.send_request(request(&outgoing, host));
            let mut reading = pin!(partial.read(response, &outgoing));
            let reading = poll_fn(|cx| {
                driver.drive(cx);
                reading.as_mut().poll(cx)
            });
            let read = outgoing.stop.run_until_cancelled(reading).await;
            read.unwrap_or(Err(Failure::Stopped(Stage::Answer)))
        };
        let reply = partial.message.map(|(head, body)| Response::from_parts(head, body.finish()));
        let (failure, reply) = match (read, reply) {
            (Ok(()), Some(reply)) => {
                let judge =
                    |review| Answer::judge(review, reply.status(), reply.headers(), reply.body());
                match outgoing.review.map(judge).transpose() {
                    Ok(answer) => {
                        tap.lock().clear();
                        return Ok(Answered { reply, answer, took: sent.elapsed() });
                    }
                    Err(defect) => {
                        (Failure::BadAnswer { status: reply.status(), defect }, Some(reply))
                    }
                }
            }
            (read, reply) => (read.err().unwrap_or(Failure::ProxyFault), reply),
        };
        let evidence =
            Box::pin(self.examine(&failure, reply.as_ref(), partial.has_trailers, outgoing)).await;
        let reply = match failure {
            Failure::BadAnswer { .. } => reply.map(Box::new),
            _ => None,
        };
        Err(Failed { failure, evidence, reply })
    }

    /// Looks for a denial in the bytes received, and in any that follow on the connection.
    async fn examine(
        &mut self,
        failure: &Failure,
        reply: Option<&Reply>,
        has_trailers: bool,
        outgoing: Outgoing<'_>,
    ) -> Evidence {
        if !matches!(failure, Failure::BadAnswer { .. }) || !self.is_usable() {
            self.driver.end();
        }
        let ending = match failure {
            Failure::BadAnswer { .. } if !has_trailers => Ending::Complete,
            Failure::Stopped(_) => Ending::CutShort,
            Failure::Http(error) if error.is_user() => return Doubt::NotSent.into(),
            Failure::Http(error) if is_closed(error) => Ending::CutShort,
            Failure::BadAnswer { .. } | Failure::Http(_) => Ending::Misframed,
            _ => return Doubt::AnswerUnread.into(),
        };
        let Some(review) = outgoing.review else { return Doubt::AnswerUnread.into() };
        let tap = self.tap.clone();
        let inspect = |ending| {
            let tap = tap.lock();
            let received = Received {
                wire: &tap.bytes,
                wire_is_whole: !tap.overflowed,
                head: reply.map(|reply| (reply.status(), reply.headers())),
                body: reply.map_or(&[], |reply| reply.body()),
                ending,
            };
            (Evidence::of(&received, review), received.may_continue())
        };
        let (evidence, may_continue) = inspect(ending);
        if evidence.doubt().is_some() || ending == Ending::CutShort {
            return evidence;
        }
        if may_continue {
            self.driver.end();
        }
        let Some((stream, unparsed)) = self.driver.ended.take() else { return evidence };
        let (mut rest, mut surplus) = (stream.take(Tap::LONGEST as u64), unparsed.to_vec());
        let wait = if may_continue { LINGER } else { Duration::ZERO };
        outgoing.stop.run_until_cancelled(timeout(wait, rest.read_to_end(&mut surplus))).await;
        if surplus.trim_ascii().is_empty() { evidence } else { inspect(Ending::Misframed).0 }
    }
}

impl Driver {
    fn drive(&mut self, cx: &mut Context<'_>) {
        if self.running.as_mut().is_some_and(|running| Pin::new(running).poll(cx).is_ready()) {
            self.end();
        }
    }

    /// Takes the connection back from hyper, which fails any request that is still waiting.
    fn end(&mut self) {
        if let Some(running) = self.running.take() {
            let parts = running.into_parts();
            self.ended = Some((parts.io.into_inner(), parts.read_buf));
        }
    }
}

impl Partial {
    async fn read(
        &mut self,
        response: impl Future<Output = hyper::Result<Response<Incoming>>>,
        outgoing: &Outgoing<'_>,
    ) -> Result<(), Failure> {
        let (head, mut body) = response.await.map_err(Failure::Http)?.into_parts();
        let collector =
            outgoing.buffers.collector(Peer::PROXY, outgoing.limits, body.size_hint().lower());
        let (_, collector) = self.message.insert((head, collector));
        while !body.is_end_stream()
            && let Some(frame) = body.frame().await
        {
            match frame.map_err(Failure::Http)?.into_data() {
                Ok(chunk) => collector.push(chunk).map_err(|_| Failure::NoRoomForAnswer)?,
                Err(_) => self.has_trailers = true,
            }
        }
        Ok(())
    }
}

/// Whether the connection simply ended, as opposed to carrying something that cannot be parsed.
fn is_closed(error: &hyper::Error) -> bool {
    let kind = error.source().and_then(|source| source.downcast_ref()).map(std::io::Error::kind);
    error.is_incomplete_message()
        || matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
}

fn request(outgoing: &Outgoing, default_host: &HeaderValue) -> Request<Full<Bytes>> {
    let head = outgoing.head;
    let mut request = Request::new(Full::new(outgoing.body.clone()));
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = head.uri.path_and_query().cloned().map_or_else(Uri::default, Uri::from);
    *request.headers_mut() = head.headers.clone();
    request.headers_mut().entry(HOST).or_insert_with(|| {
        // HTTP/2 carries the host in the URI.
        let authority = head.uri.authority().and_then(|authority| authority.as_str().parse().ok());
        authority.unwrap_or_else(|| default_host.clone())
    });
    request
}

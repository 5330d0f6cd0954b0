//! One HTTP/1.1 connection to a webhook.
//!
//! It has no task of its own: the request that holds it drives it. That saves a hand-off each
//! way, and a caller that leaves takes the webhook's call with it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::stream::Stream;
use super::{Failure, Outgoing, Reply};
use crate::admission::mentions_denial;
use crate::net::buffer::Collector;
use crate::net::wake::WakeFilter;
use crate::policy::Cause;

pub(super) struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Driver,
    /// hyper's parts wake one another. Were those wakes the task's, each answer would cost it a poll.
    wakes: WakeFilter,
}

struct Driver {
    /// `None` once the connection has ended.
    running: Option<http1::Connection<TokioIo<Stream>, Full<Bytes>>>,
    /// Whether it ended on something that starts like an HTTP answer.
    unread_answer: bool,
}

pub(super) enum Broken {
    /// Nothing of an answer came. On a reused connection, the webhook may just have closed it.
    Silent(Failure),
    /// What came is not HTTP as hyper reads it.
    Unparsed(Failure),
    Answering(Failure),
}

impl Connection {
    pub(super) async fn new(stream: Stream) -> Result<Box<Self>, Failure> {
        let (sender, driver) = http1::Builder::new()
            // Go reads past these, so a denial may come with them.
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .max_buf_size(crate::net::READ_BUFFER)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| Failure::from_http(&error))?;
        Ok(Box::new(Self {
            sender,
            driver: Driver { running: Some(driver), unread_answer: false },
            wakes: WakeFilter::new(),
        }))
    }

    /// Whether it can take another request, as far as is known without waiting.
    pub(super) fn is_usable(&mut self) -> bool {
        self.wakes.if_woken(|cx| self.driver.drive(cx));
        self.driver.running.is_some() && self.sender.is_ready()
    }

    pub(super) async fn exchange(
        &mut self,
        outgoing: &Outgoing<'_>,
        host: &HeaderValue,
    ) -> Result<Reply, Broken> {
        let Self { sender, driver, wakes } = self;
        let response = sender.send_request(request(outgoing, host));
        let mut reply = pin!(async {
            match response.await {
                Ok(response) => collect(response, outgoing).await.map_err(Broken::Answering),
                Err(error) if error.is_parse() => Err(Broken::Unparsed(Failure::from_http(&error))),
                Err(error) => Err(Broken::Silent(Failure::from_http(&error))),
            }
        });
        wakes.wake();
        let outcome = poll_fn(|task| {
            wakes.poll(task, |cx| {
                driver.drive(cx);
                reply.as_mut().poll(cx)
            })
        });
        outcome.await.map_err(|broken| match broken {
            Broken::Unparsed(failure) => {
                driver.end();
                // Go is more lenient, and might have found a denial in it.
                let doubt = driver.unread_answer.then_some("the answer's head cannot be read past");
                Broken::Unparsed(Failure { doubt, ..failure })
            }
            other => other,
        })
    }
}

impl Driver {
    fn drive(&mut self, cx: &mut Context<'_>) {
        if self.running.as_mut().is_some_and(|running| Pin::new(running).poll(cx).is_ready()) {
            self.end();
        }
    }

    /// This is what fails a request that is still waiting.
    fn end(&mut self) {
        if let Some(ended) = self.running.take() {
            self.unread_answer = ended.into_parts().read_buf.starts_with(b"HTTP/");
        }
    }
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

async fn collect(
    response: http::Response<hyper::body::Incoming>,
    outgoing: &Outgoing<'_>,
) -> Result<Reply, Failure> {
    let (head, mut body) = response.into_parts();
    let collector = outgoing.buffers.collector(outgoing.limits, body.size_hint().lower());
    let mut partial = Partial { collector: Some(collector), headers: &head.headers, outgoing };
    while let Some(collector) = &mut partial.collector
        && !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        if let Ok(chunk) = frame.map_err(|error| Failure::from_http(&error))?.into_data() {
            collector.push(chunk).map_err(|_| {
                Failure::new(
                    Cause::Overloaded,
                    "no room for the webhook's answer within limits.bufferBytes",
                )
                .in_doubt("the webhook's answer was not read")
            })?;
        }
    }
    let body = partial.collector.take().map(Collector::finish).unwrap_or_default();
    drop(partial);
    Ok(Reply { head, body })
}

/// An answer so far. If it is reset or runs out of time, a denial in it must still count.
struct Partial<'a> {
    collector: Option<Collector>,
    headers: &'a http::HeaderMap,
    outgoing: &'a Outgoing<'a>,
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        if self
            .collector
            .as_ref()
            .is_some_and(|so_far| mentions_denial(self.headers, so_far.as_ref()))
        {
            self.outgoing.denial_seen.store(true, Relaxed);
        }
    }
}

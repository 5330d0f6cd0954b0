//! Serves HTTP on one caller's connection, in as little memory as will do.
//!
//! hyper's buffers grow with the largest request and never shrink. So only a limited number of
//! connections get large buffers, and an idle connection is taken back from hyper, which frees
//! them, until its next byte arrives. Without that, 4,000 idle connections keep
//! 158 MiB and not 55, which leaves too little of a 256 MiB limit for the reviews.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use http::Request;
use http::header::CONNECTION;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufRead, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::sleep_until;
use tokio_rustls::server::TlsStream;

use super::READ_BUFFER;
use super::activity::{Activity, Watched};
use super::drain::Drain;
use super::handler::{Handler, Response};

/// How many connections may have a buffer of [`READ_BUFFER`] at once.
const MAX_LARGE_BUFFERS: usize = 256;
/// The buffer size of all other connections. It is the smallest that hyper accepts.
const SMALL_BUFFER: usize = 8 << 10;

/// An HTTP/2 connection buffers what its windows allow, outside `limits.bufferBytes`. The apiserver
/// speaks it only to a URL on loopback, over one connection.
const MAX_HTTP2_CONNECTIONS: usize = 8;
const MAX_STREAMS: u32 = 64;
/// The connection's window holds those of all its streams, so one that waits for room blocks no other.
const STREAM_WINDOW: u32 = 64 << 10;

pub(super) type CallerStream = Box<TlsStream<TcpStream>>;

/// What all of a listener's connections use.
pub(super) struct Shared<H> {
    handler: H,
    drain: Arc<Drain>,
    large_buffers: Semaphore,
    pub(super) http2: Semaphore,
}

impl<H> Shared<H> {
    pub(super) fn new(handler: H, drain: Arc<Drain>) -> Self {
        let [large_buffers, http2] = [MAX_LARGE_BUFFERS, MAX_HTTP2_CONNECTIONS].map(Semaphore::new);
        Self { handler, drain, large_buffers, http2 }
    }
}

/// Runs a connection until it ends or stalls.
pub(super) async fn serve(
    shared: &Shared<impl Handler>,
    stream: CallerStream,
    activity: &Arc<Activity>,
) {
    let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    let io = Watched::new(stream, activity.clone(), !is_h2);
    let serving = async {
        match is_h2 {
            true => Box::pin(serve_h2(shared, io, activity)).await,
            false => serve_h1(shared, io, activity).await,
        }
    };
    tokio::select! {
        biased;
        () = watch(&shared.drain, activity) => {}
        () = serving => {}
    }
}

/// Returns when the connection has stalled. It sets flags in `activity` without waking anything, so
/// the connection must be polled after each poll of this future.
async fn watch(drain: &Drain, activity: &Activity) {
    let first_request_due = activity.start_grace();
    let closing = async {
        tokio::select! {
            () = activity.leave.notified() => {}
            () = drain.closing.cancelled() => {}
        }
        if activity.is_new() {
            drain.cut.run_until_cancelled(sleep_until(first_request_due)).await;
        }
        activity.closing.store(true, Relaxed);
        std::future::pending().await
    };
    tokio::select! {
        () = closing => {}
        () = activity.stalled() => {}
    }
}

async fn serve_h2(
    shared: &Shared<impl Handler>,
    io: Watched<CallerStream>,
    activity: &Arc<Activity>,
) {
    let service = session(shared.handler.clone(), activity.clone(), true);
    let mut connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW)
        .serve_connection(TokioIo::new(io), service);
    let closing = || activity.closing.load(Relaxed);
    if until(|cx| connection.poll_unpin(cx), closing).await.is_none() {
        Pin::new(&mut connection).graceful_shutdown();
        let _ = connection.await;
    }
}

async fn serve_h1(
    shared: &Shared<impl Handler>,
    mut io: Watched<CallerStream>,
    activity: &Arc<Activity>,
) {
    loop {
        if io.unread.is_empty() {
            let next_byte =
                |cx: &mut Context| Pin::new(&mut io.inner).poll_fill_buf(cx).map_ok(drop);
            let Some(Ok(())) = until(next_byte, || activity.closing.load(Relaxed)).await else {
                return drop(io.shutdown().await);
            };
        }
        match Box::pin(serve_until_at_rest(shared, io, activity)).await {
            Some(at_rest) => io = at_rest,
            None => return,
        }
    }
}

/// Serves requests until the connection is idle, and returns its stream; `None` if it has ended. A
/// connection with a large buffer stays with hyper until it has been idle for a while, unless large
/// buffers are running out.
async fn serve_until_at_rest(
    shared: &Shared<impl Handler>,
    io: Watched<CallerStream>,
    activity: &Arc<Activity>,
) -> Option<Watched<CallerStream>> {
    let large_buffer = shared.large_buffers.try_acquire().ok();
    let mut connection = http1::Builder::new()
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_buf_size(if large_buffer.is_some() { READ_BUFFER } else { SMALL_BUFFER })
        .serve_connection(
            TokioIo::new(io),
            session(shared.handler.clone(), activity.clone(), false),
        );
    let closing = || activity.closing.load(Relaxed);
    let is_crowded = || shared.large_buffers.available_permits() < MAX_LARGE_BUFFERS / 2;
    let rests =
        || (large_buffer.is_none() || activity.is_quiet() || is_crowded()) && activity.is_at_rest();
    if until(|cx| connection.poll_unpin(cx), || closing() || rests()).await.is_some() {
        return None;
    } else if closing() {
        Pin::new(&mut connection).graceful_shutdown();
        let _ = connection.await;
        return None;
    }
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let mut io = io.into_inner();
    io.unread = [read_buf, io.unread].concat().into();
    Some(io)
}

/// Polls `work` to its end, or until it has to wait and `stop` holds.
async fn until<T>(
    mut work: impl FnMut(&mut Context) -> Poll<T>,
    stop: impl Fn() -> bool,
) -> Option<T> {
    poll_fn(|cx| match work(cx) {
        Poll::Pending if stop() => Poll::Ready(None),
        polled => polled.map(Some),
    })
    .await
}

/// Hands one connection's requests to the handler. In HTTP/2, GOAWAY stands in for the handler's
/// `Connection: close`.
fn session(
    handler: impl Handler,
    activity: Arc<Activity>,
    is_h2: bool,
) -> impl Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send> + Send + Unpin
{
    service_fn(move |request: Request<Incoming>| {
        let busy = activity.begin();
        handler.clone().call((request, activity.clone())).map(move |Ok(mut response)| {
            if is_h2 && response.headers_mut().remove(CONNECTION).is_some() {
                busy.0.leave.notify_one();
            }
            Ok(response)
        })
    })
}

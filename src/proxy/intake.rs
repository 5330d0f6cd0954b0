//! Reads a request's body within the limits, and finds its rule.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

use super::{Arrival, Call, Next, Response};
use crate::config::Limits;
use crate::net::Activity;
use crate::net::buffer::Buffers;
use crate::policy::{Cause, deadline};
use crate::upstream::{Failure, headers};

/// What is kept of a refused body: enough for the envelope, so that its rule can still deny it.
const ENVELOPE: usize = 32 << 10;

/// A call, and why it cannot be forwarded, if it cannot.
pub(super) type Taken = (Arc<Call>, Option<Failure>);

pub(super) async fn intake(
    arrival: Arrival,
    mut next: impl Next<Taken, Response, Infallible>,
) -> Result<Response, Infallible> {
    let Arrival { runtime, request } = arrival;
    let (arrived, snapshot) = (Instant::now(), runtime.snapshot.load_full());
    let (mut head, mut incoming) = request.into_parts();
    let patience = deadline::of_caller(head.uri.query());
    // The apiserver has left by its timeout. This bounds anyone else.
    let last_byte_by = arrived + patience.clamp(deadline::DEFAULT, Duration::from_secs(30));
    let (body, refusal, unread) =
        match read(&mut incoming, &runtime.buffers, snapshot.config.limits, last_byte_by).await {
            Ok(body) => (body, None, false),
            Err((mut start, refusal)) => {
                let answer_by = arrived + deadline::usable(patience).min(Duration::from_secs(5));
                let unread = !Box::pin(discard(&mut incoming, &mut start, answer_by)).await;
                (start.into(), Some(refusal.in_doubt("the review was not read")), unread)
            }
        };
    if let Some(connection) = head.extensions.remove::<Arc<Activity>>().filter(|_| !unread) {
        connection.prove();
    }
    headers::keep_end_to_end(&mut head.headers);
    let must_close = unread && head.version != Version::HTTP_2;
    let call = Arc::new(Call::new(runtime, snapshot, (arrived, patience), head, body));
    let mut response = next.call((call, refusal)).await?;
    if must_close {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// The whole body, or its start and why there is no more.
async fn read(
    incoming: &mut Incoming,
    buffers: &'static Buffers,
    limits: Limits,
    by: Instant,
) -> Result<Bytes, (Vec<u8>, Failure)> {
    let limit = limits.body_bytes.0;
    let too_large = || Failure {
        status: StatusCode::PAYLOAD_TOO_LARGE,
        ..Failure::new(
            Cause::Overloaded,
            format!("the request is larger than limits.bodyBytes ({limit} bytes)"),
        )
    };
    let broken =
        |status, detail: &str| Failure { status, ..Failure::new(Cause::CallerDeadline, detail) };
    let announced = incoming.size_hint().lower();
    if announced > limit as u64 {
        return Err((Vec::new(), too_large()));
    }
    let mut body = buffers.collector(limits, announced);
    let (refusal, last) = loop {
        if incoming.is_end_stream() {
            return Ok(body.finish());
        }
        let chunk = match timeout_at(by, incoming.frame()).await {
            Ok(None) => return Ok(body.finish()),
            Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
            Ok(Some(Err(_))) => {
                break (
                    broken(StatusCode::BAD_REQUEST, "the request's body broke off"),
                    Bytes::new(),
                );
            }
            Err(_) => {
                break (
                    broken(StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly"),
                    Bytes::new(),
                );
            }
        };
        if body.as_ref().len() + chunk.len() > limit {
            break (too_large(), chunk);
        }
        if body.push(chunk.clone()).is_err() {
            break (
                Failure::new(
                    Cause::Overloaded,
                    "no room for the request within limits.bufferBytes",
                ),
                chunk,
            );
        }
    };
    Err((body.as_ref().iter().chain(&last).take(ENVELOPE).copied().collect(), refusal))
}

/// Reads a refused body to its end, if that comes promptly, and says whether it did. The
/// apiserver often misses an answer that is sent while it is still writing.
async fn discard(incoming: &mut Incoming, start: &mut Vec<u8>, by: Instant) -> bool {
    while Instant::now() < by {
        let next_by = by.min(Instant::now() + Duration::from_millis(500));
        match timeout_at(next_by, incoming.frame()).await {
            Ok(None) => return true,
            Ok(Some(Ok(frame))) => start
                .extend(frame.into_data().unwrap_or_default().iter().take(ENVELOPE - start.len())),
            _ => break,
        }
    }
    false
}

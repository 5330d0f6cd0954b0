//! Reads a request's body within the limits, and finds its rule.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderValue, Version};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::time::{Instant, timeout_at};

use super::call::Call;
use super::layer::Next;
use super::parser_thread::{LARGE_REVIEW_BYTES, ParserThread};
use super::snapshot::Snapshot;
use crate::admission::Review;
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::net::handler::{Arrival, Response};
use crate::net::peer::Peer;
use crate::policy::deadline;
use crate::upstream::{Failure, headers};

/// What is kept of a refused body: enough for the envelope, so that its rule can still deny it.
const ENVELOPE: usize = 32 << 10;

/// A call, and why it cannot be forwarded, if it cannot.
pub(super) type Intake = (Arc<Call>, Option<Failure>);

pub(super) async fn intake(
    (snapshot, buffers, parser): &(Arc<ArcSwap<Snapshot>>, Arc<Buffers>, ParserThread),
    (request, connection): Arrival<impl Body<Data = Bytes> + Unpin>,
    mut next: impl Next<Intake, Response, Infallible>,
) -> Result<Response, Infallible> {
    let (arrived, snapshot) = (Instant::now(), snapshot.load_full());
    let (mut head, mut incoming) = request.into_parts();
    let caller_timeout = caller_timeout(head.uri.query());
    // The apiserver disconnects at its own timeout. This deadline is for any other client.
    let last_byte_by = arrived + caller_timeout.clamp(deadline::DEFAULT, Duration::from_secs(30));
    // A body that finds no room must still be drained, and answered in time.
    let room_by = arrived + deadline::usable(caller_timeout).mul_f32(0.9);
    let (peer, limits) = (connection.peer, snapshot.config.limits);
    let (body, refusal, unread) =
        match read(&mut incoming, buffers, (peer, limits), (room_by, last_byte_by)).await {
            Ok(body) => (body, None, false),
            Err((mut start, refusal)) => {
                let answer_by = (arrived + deadline::usable(caller_timeout))
                    .min(Instant::now() + Duration::from_secs(5));
                let roomless = buffers.roomless(peer);
                let unread = roomless.is_none()
                    || !Box::pin(discard(&mut incoming, &mut start, answer_by)).await;
                (start.into(), Some(refusal), unread)
            }
        };
    if !unread {
        connection.prove();
    }
    headers::keep_end_to_end(&mut head.headers);
    let must_close = unread && head.version != Version::HTTP_2;
    let call = Call::new(snapshot, peer, (arrived, caller_timeout), head, body);
    // The parsed envelope counts against the buffer limit if it is large: names are not validated
    // before admission, so the copy of a name can be as large as the body.
    let copied = call.review.as_ref().map(Review::envelope_size).filter(|size| *size > ENVELOPE);
    let charge = copied.map(|size| buffers.charge(peer, limits, size));
    let refusal = refusal.or(matches!(charge, Some(Err(_))).then_some(Failure::NoRoomForRequest));
    let call = if call.body.len() >= LARGE_REVIEW_BYTES && call.snapshot.matches_on_objects {
        // Wait at most half of the caller's time for the parsing thread. The rest is kept for the
        // webhook, which can give a verdict even if the rule is unknown.
        let by = arrived + deadline::usable(caller_timeout) / 2;
        Box::pin(parser.run(by, |not_parsed| call.with_rule(not_parsed))).await
    } else {
        call.with_rule(None)
    };
    let mut response = next.call((Arc::new(call), refusal)).await?;
    if must_close {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

/// The whole body, or its first bytes and why reading stopped.
async fn read(
    incoming: &mut (impl Body<Data = Bytes> + Unpin),
    buffers: &Arc<Buffers>,
    (peer, limits): (Peer, Limits),
    (room_by, by): (Instant, Instant),
) -> Result<Bytes, (Vec<u8>, Failure)> {
    let limit = limits.body_bytes.0;
    let announced = incoming.size_hint().lower();
    if announced > limit as u64 {
        return Err((Vec::new(), Failure::RequestTooLarge(limit)));
    }
    let mut body = buffers.collector(peer, limits, announced);
    let (refusal, last) = loop {
        if incoming.is_end_stream() {
            return Ok(body.finish());
        }
        let chunk = match timeout_at(by, incoming.frame()).await {
            Ok(None) => return Ok(body.finish()),
            Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
            Ok(Some(Err(_))) => break (Failure::RequestBrokeOff, Bytes::new()),
            Err(_) => break (Failure::RequestTooSlow, Bytes::new()),
        };
        if body.as_ref().len() + chunk.len() > limit {
            break (Failure::RequestTooLarge(limit), chunk);
        }
        if body.push(chunk.clone()).is_err()
            && Box::pin(body.push_by(&chunk, room_by.min(by))).await.is_err()
        {
            break (Failure::NoRoomForRequest, chunk);
        }
    };
    Err((body.as_ref().iter().chain(&last).take(ENVELOPE).copied().collect(), refusal))
}

/// Reads a refused body to its end, if that comes promptly, and says whether it did. The
/// apiserver often misses an answer that is sent while it is still writing.
async fn discard(
    incoming: &mut (impl Body<Data = Bytes> + Unpin),
    start: &mut Vec<u8>,
    by: Instant,
) -> bool {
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

/// The apiserver never waits longer than 30 s. This only keeps arithmetic from overflowing.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// The caller's `?timeout=`.
fn caller_timeout(query: Option<&str>) -> Duration {
    let value = query.unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("timeout="));
    let value = value.filter(|value| !value.is_empty());
    let span = value.and_then(|value| value.parse::<kube::core::Duration>().ok());
    span.filter(|span| !span.is_negative())
        .map_or(deadline::DEFAULT, |span| LONGEST_TIMEOUT.min(span.into()))
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};
    use http_body_util::StreamBody;
    use hyper::body::Frame;
    use tower::service_fn;

    use super::*;
    use crate::config::value::Size;
    use crate::fixtures;

    /// The rule that was found and why the body was refused, for a Pod review that may then stall.
    async fn taken(body_bytes: usize, stalls: bool) -> String {
        let mut snapshot = Snapshot::for_test("[{name: pods, match: {resources: pods}}]");
        snapshot.config.limits.body_bytes = Size(body_bytes);
        let chunk = Ok::<_, Infallible>(Frame::data(fixtures::body("pod-create")));
        let body = stream::iter([chunk]).chain(stream::pending().take(stalls.into()));
        let next = service_fn(async |(call, refused): Intake| {
            Ok(Response::new(format!("{} {refused:?}", call.rule().unwrap().name).into()))
        });
        let state =
            (Arc::new(ArcSwap::from_pointee(snapshot)), Arc::default(), ParserThread::default());
        let request =
            (http::Request::post("/").body(StreamBody::new(body)).unwrap(), Arc::default());
        let said = intake(&state, request, next).await.unwrap().collect().await.unwrap();
        assert_eq!(state.1.used(), 0);
        String::from_utf8(said.to_bytes().into()).unwrap()
    }

    #[test]
    fn the_callers_timeout_is_read_from_the_query_or_is_the_apiservers_default() {
        for (query, millis) in [
            (None, 10_000),
            (Some("timeout=100ms"), 100),
            (Some("a=b&timeout=2s"), 2000),
            (Some("timeout=soon"), 10_000),
            (Some("timeout=-1s"), 10_000),
            (Some("timeout=9999h"), 3_600_000),
        ] {
            assert_eq!(caller_timeout(query).as_millis(), millis, "{query:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_body_still_meets_its_rule() {
        assert_eq!(taken(1 << 20, false).await, "pods None");
        assert_eq!(taken(100, false).await, "pods Some(RequestTooLarge(100))");
        assert_eq!(taken(1 << 20, true).await, "pods Some(RequestTooSlow)");
    }
}

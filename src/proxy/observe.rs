//! Counts each request for the drain, adds `Connection: close` when callers should reconnect
//! elsewhere, and answers even after a panic.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use http::HeaderValue;
use http::header::CONNECTION;

use super::layer::Next;
use super::respond;
use super::snapshot::Snapshot;
use crate::net::drain::Drain;
use crate::net::handler::Response;

pub(super) async fn observe<R>(
    (drain, snapshot): &(Arc<Drain>, Arc<ArcSwap<Snapshot>>),
    request: R,
    mut next: impl Next<R, Response, Infallible>,
) -> Result<Response, Infallible> {
    let _in_flight = drain.enter();
    let answered = AssertUnwindSafe(next.call(request)).catch_unwind().await;
    let mut response = answered.unwrap_or_else(|_| Ok(respond::proxy_fault()))?;
    if drain.started.is_cancelled() || snapshot.load().upstream.summary.sends_callers_away() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

#[cfg(test)]
mod tests {
    use tower::service_fn;

    use super::*;

    #[tokio::test]
    async fn a_panic_is_answered_and_a_drain_asks_the_caller_to_leave() {
        let state = (Arc::default(), Arc::new(ArcSwap::from_pointee(Snapshot::for_test("[]"))));
        let panics = service_fn(async |_| panic!("a fault"));
        let response = observe(&state, (), panics).await.unwrap();
        assert_eq!((response.status().as_u16(), response.headers().get(CONNECTION)), (502, None));

        state.0.started.cancel();
        let answers = service_fn(async |_| Ok(Response::default()));
        let response = observe(&state, (), answers).await.unwrap();
        assert_eq!(response.headers()[CONNECTION], "close");
    }
}

//! Tells the drain of each request and callers of the drain, and answers even after a panic.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, Version};

use super::{Next, respond};
use crate::net::drain::Drain;
use crate::net::server::Response;

pub(super) async fn observe<B>(
    drain: &Drain,
    request: Request<B>,
    mut next: impl Next<Request<B>, Response, Infallible>,
) -> Result<Response, Infallible> {
    let (_in_flight, version) = (drain.enter(), request.version());
    let answered = AssertUnwindSafe(next.call(request)).catch_unwind().await;
    let mut response = answered.unwrap_or_else(|_| Ok(respond::proxy_fault()))?;
    if version != Version::HTTP_2 && drain.started.is_cancelled() {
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
        let drain = Drain::default();
        let panics = service_fn(async |_| panic!("a fault"));
        let response = observe(&drain, Request::new(()), panics).await.unwrap();
        assert_eq!((response.status().as_u16(), response.headers().get(CONNECTION)), (502, None));

        drain.started.cancel();
        let answers = service_fn(async |_| Ok(Response::default()));
        let response = observe(&drain, Request::new(()), answers).await.unwrap();
        assert_eq!(response.headers()[CONNECTION], "close");
    }
}

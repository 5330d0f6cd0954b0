//! Tells the drain of each request, and callers of the drain.

use std::convert::Infallible;

use http::header::CONNECTION;
use http::{HeaderValue, Version};

use super::{Arrival, Next, Response};

pub(super) async fn observe(
    arrival: Arrival,
    mut next: impl Next<Arrival, Response, Infallible>,
) -> Result<Response, Infallible> {
    let (drain, version) = (&arrival.runtime.drain, arrival.request.version());
    let _in_flight = drain.enter();
    let mut response = next.call(arrival).await?;
    if version != Version::HTTP_2 && drain.started.is_cancelled() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

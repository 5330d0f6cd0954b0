//! What answers a listener's requests.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use hyper::body::Incoming;

use super::activity::Activity;

/// A request, and the connection that it came on.
pub(crate) type Arrival<B = Incoming> = (Request<B>, Arc<Activity>);

pub(crate) type Response = http::Response<Full<Bytes>>;

/// What answers the requests.
pub(crate) trait Handler:
    tower::Service<Arrival, Response = Response, Error = Infallible, Future: Send>
    + Clone
    + Send
    + Sync
    + Unpin
    + 'static
{
}

impl<S> Handler for S where
    S: tower::Service<Arrival, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + Unpin
        + 'static
{
}

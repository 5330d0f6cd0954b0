//! The path of a request, as a stack of tower layers.

mod breaker;
mod call;
mod deadline;
mod fallback;
mod gate;
mod intake;
mod observe;
pub(crate) mod recheck;
mod record;
mod shed;
mod verify;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use tower::layer::layer_fn;
use tower::{Service, ServiceBuilder, service_fn};

use self::call::Call;
pub(crate) use self::gate::Gate;
pub(crate) use self::record::Record;
use crate::runtime::Runtime;
use crate::telemetry::metrics::METRICS;
use crate::upstream::{Failure, Reply};

pub(crate) type Response = http::Response<Full<Bytes>>;

/// A request as the server hands it over.
pub(crate) struct Arrival {
    pub(crate) runtime: &'static Runtime,
    pub(crate) request: http::Request<Incoming>,
}

/// A service that is always ready. Load is shed per call, where its rule is known.
pub(crate) trait Next<In, Out, Error>:
    Service<In, Response = Out, Error = Error, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S, In, Out, Error> Next<In, Out, Error> for S where
    S: Service<In, Response = Out, Error = Error, Future: Send> + Clone + Send + Sync + 'static
{
}

/// Makes a layer of an `async fn(request, next)`.
macro_rules! layer {
    ($step:path) => {
        layer_fn(|next| service_fn(move |request| $step(request, Clone::clone(&next))))
    };
}

/// The whole stack, outermost first.
pub(crate) fn stack() -> impl Next<Arrival, Response, Infallible> {
    ServiceBuilder::new()
        // Sees every request and response, so the drain misses none.
        .layer(layer!(observe::observe))
        // Reads the body and finds the rule, which all that follows depends on.
        .layer(layer!(intake::intake))
        // The one place where a failure becomes a response.
        .layer(layer!(fallback::fallback))
        // Outside the deadline, so that it counts timeouts and spares callers the wait.
        .layer(layer!(breaker::breaker))
        // Outside the queue, because time spent there is the caller's time too.
        .layer(layer!(deadline::deadline))
        .layer(layer!(shed::shed))
        // Inside all that acts on failures, so that a bad answer is one of them.
        .layer(layer!(verify::verify))
        .service_fn(upstream)
}

async fn upstream(call: Arc<Call>) -> Result<Reply, Failure> {
    let sent = tokio::time::Instant::now();
    let reply = call.snapshot.upstream.send(&call.outgoing(), call.review.as_ref()).await?;
    METRICS.upstream_duration.observe(sent.elapsed().as_secs_f64());
    Ok(reply)
}

//! Lets a tower layer be written as one `async fn`.

use tower::Service;

/// A service that is always ready. Load is shed per call, where its rule is known.
pub(super) trait Next<In, Out, Error>:
    Service<In, Response = Out, Error = Error, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S, In, Out, Error> Next<In, Out, Error> for S where
    S: Service<In, Response = Out, Error = Error, Future: Send> + Clone + Send + Sync + 'static
{
}

/// Makes a layer of an `async fn(&state, request, next)` and its state.
macro_rules! layer {
    ($step:path, $state:expr) => {
        tower::layer::layer_fn(|next| {
            let own = std::sync::Arc::new(($state, next));
            tower::service_fn(move |request| {
                let own = own.clone();
                async move { $step(&own.0, request, Clone::clone(&own.1)).await }
            })
        })
    };
}

pub(super) use layer;

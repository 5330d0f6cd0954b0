//! Keeps a proxy that is cut off from a healthy webhook from taking that for an outage.

use std::sync::Arc;

use super::{Call, Next};
use crate::admission::Doubt;
use crate::upstream::Failed;

pub(super) async fn reach<T>(
    (): &(),
    call: Arc<Call>,
    mut next: impl Next<Arc<Call>, T, Failed>,
) -> Result<T, Failed> {
    next.call(call.clone()).await.map_err(|failed| {
        let is_ours = call.snapshot.upstream.may_be_unreached(&failed.failure);
        if is_ours { failed.with(Doubt::Unreached.into()) } else { failed }
    })
}

#[cfg(test)]
mod tests {
    use tower::service_fn;

    use super::*;
    use crate::policy::Cause;
    use crate::proxy::Snapshot;
    use crate::upstream::{Failure, Upstream};

    #[tokio::test]
    async fn an_open_breaker_is_in_doubt_too_before_a_webhook_that_was_never_reached() {
        for (url, doubt) in
            [("https://127.0.0.1", None), ("https://a.b.svc", Some(Doubt::Unreached))]
        {
            let mut snapshot = Snapshot::for_test("[]");
            snapshot.config.upstream.url = url.parse().unwrap();
            snapshot.upstream = Upstream::new(&snapshot.config.upstream, None, "", false).into();
            let mut call = Arc::into_inner(Call::for_test("timeout: 1s")).unwrap();
            call.snapshot = snapshot.into();
            let open =
                service_fn(async |_| Err::<(), _>(Failure::BreakerOpen(Cause::Timeout).unsent()));
            assert_eq!(reach(&(), call.into(), open).await.unwrap_err().evidence.doubt(), doubt);
        }
    }
}

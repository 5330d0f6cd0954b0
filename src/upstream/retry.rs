//! Honours the webhook's `Retry-After` on the apiserver's behalf.
//!
//! If the header were passed on, the apiserver would retry until its own time ran out, and no rule
//! would ever apply. Each retry claims the full timeout again, and may reach another proxy, so the
//! real time left is known only during the first call.

use http::header::RETRY_AFTER;
use tokio::time::sleep;

use super::call::{Answered, Asked, Outgoing, Transport};
use super::failure::{Failed, Failure};
use super::race::Race;
use super::rank::Rank;
use super::replicas::Replicas;
use super::terms::Terms;
use crate::admission::Answer;

/// As many as the apiserver makes (`client-go/rest/request.go`).
const MAX_ATTEMPTS: u32 = 11;

impl<T: Transport> Replicas<T> {
    /// Puts a review to the webhook. `outgoing.stop` is the proxy's shutdown.
    pub(super) async fn ask(&self, outgoing: Outgoing<'_>, terms: &Terms<'_>) -> Asked {
        let path = self.paths.of(outgoing.head.uri.path());
        let (mut attempts, mut earlier) = (1, None::<Failed>);
        loop {
            let may_retry = attempts < MAX_ATTEMPTS;
            let Asked { called, is_outage } =
                Race::new(self, &path, &outgoing, terms, may_retry).run(outgoing).await;
            let (wait, rank) =
                (terms.retry_wait(&called), Rank::of(&called, terms.internal_error_is_failure()));
            let mut failed = match (called, earlier) {
                (Err(failed), Some(earlier)) => failed.with(earlier.evidence),
                (Err(failed), None) => failed,
                (Ok(_), Some(earlier))
                    if rank == Rank::InternalError && earlier.evidence.doubt().is_some() =>
                {
                    return Asked { called: Err(earlier), is_outage };
                }
                (called, _) => return Asked { called, is_outage },
            };
            if terms.cutoff().is_none() {
                // With no rule to apply in time, the retry is left to the apiserver.
                let again = failed.reply.take_if(|_| wait.is_some());
                let again = again.map(|reply| Answered {
                    reply: *reply,
                    answer: Some(Answer::Again),
                    took: Default::default(),
                });
                return Asked { called: again.ok_or(failed), is_outage };
            }
            failed.reply.as_mut().and_then(|reply| reply.headers_mut().remove(RETRY_AFTER));
            let (Some(wait), true) = (wait, may_retry && !is_outage) else {
                return Asked { called: Err(failed), is_outage };
            };
            if outgoing.stop.run_until_cancelled(sleep(wait)).await.is_none() {
                return Asked { called: Err(failed.because(Failure::Shutdown)), is_outage };
            }
            (attempts, earlier) = (attempts + 1, Some(failed));
        }
    }
}

//! The paths whose latest review got no verdict, for `status`. Nothing else there would reveal a
//! webhook that hangs.

use std::collections::BTreeMap;

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::LONGEST_PATH;
use crate::audit::wire::Failing;
use crate::policy::Cause;
use crate::upstream::Failure;

const MAX_PATHS: usize = 64;
/// A path that is no longer called gets no verdict to clear it.
const SHOWN_FOR: SignedDuration = SignedDuration::from_secs(60);

#[derive(Default)]
pub(crate) struct Failures(Mutex<BTreeMap<String, Failing>>);

impl Failures {
    pub(crate) fn note_failure(&self, path: &str, failure: &Failure) {
        let (now, mut paths) = (Timestamp::now(), self.0.lock());
        paths.retain(|_, failing| is_recent(failing));
        if !is_worth_showing(failure)
            || path.len() > LONGEST_PATH
            || (paths.len() >= MAX_PATHS && !paths.contains_key(path))
        {
            return;
        }
        let new = || Failing {
            path: path.into(),
            since: now,
            latest: now,
            reviews: 0,
            why: String::new(),
        };
        let failing = paths.entry(path.into()).or_insert_with(new);
        (failing.latest, failing.reviews) = (now, failing.reviews + 1);
        if failing.why.is_empty() || !matches!(failure, Failure::BreakerOpen(_)) {
            failing.why = failure.to_string();
        }
    }

    pub(crate) fn note_verdict(&self, path: &str) {
        self.0.lock().remove(path);
    }

    pub(crate) fn all(&self) -> Vec<Failing> {
        self.0.lock().values().filter(|failing| is_recent(failing)).cloned().collect()
    }
}

fn is_recent(failing: &Failing) -> bool {
    failing.latest.duration_until(Timestamp::now()) < SHOWN_FOR
}

fn is_worth_showing(failure: &Failure) -> bool {
    match failure {
        // The webhook's state shows these, and changes back without waiting for a review.
        Failure::NoReadyPod | Failure::WebhookUnready => false,
        Failure::Deadline { .. }
        | Failure::InternalError
        | Failure::BadAnswer { status: StatusCode::TOO_MANY_REQUESTS, .. } => true,
        // The other causes are the caller's doing, or the proxy's.
        _ => matches!(failure.cause(), Cause::Timeout | Cause::Unavailable | Cause::BadResponse),
    }
}

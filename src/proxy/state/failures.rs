//! The paths whose latest review got no verdict, for `status`. Nothing else there would reveal a
//! webhook that hangs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::LONGEST_PATH;
use crate::audit::wire::Failing;
use crate::policy::Cause;
use crate::upstream::Failure;

const MAX_PATHS: usize = 64;

#[derive(Default)]
pub(crate) struct Failures(Mutex<BTreeMap<String, Failing>>);

impl Failures {
    pub(crate) fn note_failure(&self, path: &str, failure: &Failure) {
        let (now, mut paths) = (Timestamp::now(), self.0.lock());
        // The other causes are the caller's doing, or the proxy's.
        let is_the_webhooks =
            matches!(failure.cause(), Cause::Timeout | Cause::Unavailable | Cause::BadResponse);
        if !is_the_webhooks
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
        self.0.lock().values().cloned().collect()
    }
}

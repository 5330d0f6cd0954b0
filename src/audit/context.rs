//! What is known of a review, whatever its outcome.

use std::time::Duration;

use super::series::Series;
use crate::admission::Review;
use crate::net::peer::Peer;
use crate::policy::Rule;

/// A review, and the rule that it is counted under.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub(crate) review: &'a Review,
    pub(crate) head: &'a http::request::Parts,
    pub(crate) peer: Peer,
    pub(crate) rule: Option<&'a Rule>,
    pub(crate) series: &'a Series,
    pub(crate) elapsed: Duration,
    pub(crate) caller_timeout: Duration,
}

#[cfg(test)]
impl Context<'_> {
    /// Calls `then` with that of a review on `/`, under no rule.
    pub(super) fn for_test<T>(review: &Review, peer: Peer, then: impl FnOnce(&Context) -> T) -> T {
        let (head, series) = (&http::Request::new(()).into_parts().0, &Series::declare(None));
        let (elapsed, caller_timeout) = Default::default();
        then(&Context { review, head, peer, rule: None, series, elapsed, caller_timeout })
    }
}

//! What became of each review, as one typed event. The log, the metrics and the Kubernetes Events
//! are all made from it, so they cannot disagree. None holds any part of an object.

mod counts;
mod notices;
pub(crate) mod profile;
mod records;
pub(crate) mod wire;

use std::time::Duration;

pub(crate) use self::counts::Series;
pub(crate) use self::notices::NOTICES;
pub(crate) use self::profile::Profile;
pub(crate) use self::records::Record;
use crate::admission::Review;
use crate::net::peer::Peer;
use crate::policy::{Decision, Rule};
use crate::words::words;

pub(crate) enum Event<'a> {
    /// A request that was no admission review.
    Forwarded,
    Review(Context<'a>, Ending<'a>),
    /// A late verdict on an admitted review. `note` is the denial, or why it was dropped.
    Recheck {
        rule: &'a str,
        record: &'a Record,
        review: &'a Review,
        result: Rechecked,
        note: Option<&'a str>,
    },
    Overridden {
        rule: &'a str,
        set: &'a wire::Set,
    },
    OverrideEnded {
        rule: &'a str,
        why: &'a str,
    },
}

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

pub(crate) enum Ending<'a> {
    /// The webhook's own answer stood.
    Own(Own),
    /// The proxy answered. `detail` says how the call failed.
    Fallback { decision: &'a Decision, detail: Option<String>, recheck: bool },
    /// What a shadow rule would have done.
    Shadow(&'a Decision),
    /// The caller left first. Under `failurePolicy: Ignore` its object may have got in.
    Abandoned,
}

words!(Own { Allowed = "allowed", Denied = "denied", Passed = "passed" });

words!(Rechecked { Allowed = "allowed", Denied = "denied", Mutated = "mutated", Dropped = "dropped" });

pub(crate) fn record(event: Event) {
    counts::add(&event);
    records::write(&event);
    NOTICES.add(&event);
}

#[cfg(test)]
impl Context<'_> {
    /// Calls `then` with that of a review on `/`, under no rule.
    fn for_test<T>(review: &Review, peer: Peer, then: impl FnOnce(&Context) -> T) -> T {
        let (head, series) = (&http::Request::new(()).into_parts().0, &Series::declare(None));
        let (elapsed, caller_timeout) = Default::default();
        then(&Context { review, head, peer, rule: None, series, elapsed, caller_timeout })
    }
}

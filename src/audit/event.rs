//! The one typed event from which all that is recorded is made.

use super::context::Context;
use super::identity::Record;
use super::outcome::{Conclusion, Rechecked};
use super::overridden;
use crate::admission::Review;

pub(crate) enum Event<'a> {
    /// A request that was no admission review.
    Forwarded,
    Review(Context<'a>, Conclusion<'a>),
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
        set: &'a overridden::ActiveOverride,
    },
    OverrideEnded {
        rule: &'a str,
        why: &'a str,
    },
}

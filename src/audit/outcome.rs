//! How a review, or its recheck, has ended.

use crate::policy::Decision;
use crate::words::words;

pub(crate) enum Conclusion<'a> {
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

//! What became of a call to the webhook, as a rule sees it.

use crate::admission::tree::TooComplex;
use crate::admission::{Answer, Doubt, Evidence, Verdict};
use crate::words::words;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Outcome<'a> {
    Verdict(&'a Verdict),
    /// The apiserver will call again, so there is nothing to decide yet.
    Again,
    /// An answer too large to decode. It is left to the apiserver.
    TooLarge,
    /// A failure that is shown to hold no denial, so a rule may allow.
    NoVerdict(Cause),
    /// Any other failure. A rule may only deny or defer.
    Unreadable(Cause, Doubt),
}

words!(
    /// Why a review has no verdict from the webhook.
    Cause {
        /// The rule's `timeout` passed.
        Timeout = "timeout",
        /// Refused, reset, or a failed TLS handshake.
        Unavailable = "unavailable",
        /// What the apiserver would count as a call failure.
        BadResponse = "badResponse",
        /// The caller's time ran out before the rule's `timeout`.
        CallerDeadline = "callerDeadline",
        /// Our own queue or buffers, or the webhook's 429.
        Overloaded = "overloaded",
        /// `allowed: false` with a code of 500 or more.
        InternalError = "internalError",
        /// The drain's time ran out.
        Shutdown = "shutdown",
        /// The webhook's patch does not apply to the object.
        BadPatch = "badPatch",
    }
);

/// Why a rule's own action was not taken.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Reason {
    #[error("no rule matches")]
    NoRule,
    #[error("the cause is not one of the rule's causes")]
    CauseNotCovered,
    #[error(
        "no outage is confirmed, so the webhook may be busy or fail only in part; for that, see `failopen override --even-if-answering`"
    )]
    NoOutage,
    #[error(transparent)]
    Call(#[from] Doubt),
    #[error("the review cannot be read to its end")]
    ReviewUnreadable,
    #[error("the review is larger than limits.fallbackBytes")]
    ReviewOversized,
    #[error("the labels of its namespace are not known")]
    NamespaceUnknown,
    #[error("other large reviews left no time to parse it")]
    NoTimeToParse,
    #[error("the fields that the rule reads are too many, or nested too deeply, to parse")]
    TooComplex,
    #[error("fallback.mutate does not apply to this object")]
    MutateDoesNotApply,
    #[error("the answer is too large to decode, so `protect` cannot be enforced")]
    AnswerTooLarge,
    #[error(
        "the webhook's patch cannot be tried against the object, so `protect` cannot be enforced"
    )]
    PatchUndetermined,
    #[error("fallback.require[{0}] is false")]
    Unmet(u8),
    #[error("fallback.require[{0}] cannot be evaluated on this review")]
    Unevaluable(u8),
    #[error("fallback.require[{0}] takes too many steps on this review")]
    TooCostly(u8),
    #[error("budget.allows is spent")]
    AllowsSpent,
    #[error("the outage has outlasted budget.outage")]
    OutageTooLong,
}

impl<'a> Outcome<'a> {
    pub(crate) fn answered(answer: &'a Answer) -> Self {
        match answer {
            Answer::Verdict(verdict) => Self::Verdict(verdict),
            Answer::Again => Self::Again,
            Answer::TooLarge => Self::TooLarge,
        }
    }

    pub(crate) fn failed(cause: Cause, evidence: Evidence) -> Self {
        evidence.doubt().map_or(Self::NoVerdict(cause), |doubt| Self::Unreadable(cause, doubt))
    }

    /// `None` if the webhook answered.
    pub(crate) fn cause(self) -> Option<Cause> {
        match self {
            Self::NoVerdict(cause) | Self::Unreadable(cause, _) => Some(cause),
            Self::Verdict(_) | Self::Again | Self::TooLarge => None,
        }
    }
}

impl From<TooComplex> for Reason {
    fn from(_: TooComplex) -> Self {
        Self::TooComplex
    }
}

impl Reason {
    pub(crate) fn is_budget(self) -> bool {
        matches!(self, Self::AllowsSpent | Self::OutageTooLong)
    }
}

//! Classifies a result once: which of several attempts at one review counts, and what each says
//! about its replica.

use super::call::{Answered, Called};
use super::failure::Failure;
use crate::admission::{Answer, Doubt, retry_after};
use crate::policy::Cause;

/// The highest wins.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Rank {
    Unreachable,
    BadAnswer,
    /// `allowed: false` with a code of 500 or more, under a rule that takes it for a failure.
    InternalError,
    /// Cancelled before it answered, so it might still have denied. A caller can provoke this and
    /// `Overloaded`, so both outrank another replica's failure, on which a rule might allow.
    Stopped,
    Overloaded,
    Unreadable,
    /// Left to the apiserver.
    Undecided,
    Allow,
    UnreadableDenial,
    Denial,
}

/// What a result says about the replica that gave it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sign {
    Verdict,
    /// No verdict, but an answer that a healthy webhook gives: a 429, a redirect, a refusal of the
    /// request, or what may be a denial.
    Life,
    /// With `asks_to_wait`, it came with a `Retry-After`.
    Failure {
        cause: Cause,
        asks_to_wait: bool,
    },
    Silence,
    /// The proxy failed before the replica could.
    Nothing,
}

impl Sign {
    pub(super) fn of(called: &Called, internal_error_is_failure: bool) -> Self {
        let failed = match (Rank::of(called, internal_error_is_failure), called) {
            (Rank::Allow | Rank::Denial, _) => return Self::Verdict,
            (Rank::InternalError, _) => {
                return Self::Failure { cause: Cause::InternalError, asks_to_wait: false };
            }
            (Rank::Stopped, _) => return Self::Silence,
            (_, Ok(_)) => return Self::Life,
            (_, Err(failed)) => failed,
        };
        let (reply, cause) = (failed.reply.as_ref(), failed.failure.cause());
        match failed.evidence.doubt() {
            Some(doubt) if doubt.is_about_the_answer() => Self::Life,
            None if cause == Cause::Overloaded && reply.is_some() => Self::Life,
            None if cause != Cause::Overloaded => {
                let asks_to_wait =
                    reply.is_some_and(|it| retry_after(it.status(), it.headers()).is_some());
                Self::Failure { cause, asks_to_wait }
            }
            _ => Self::Nothing,
        }
    }
}

impl Rank {
    pub(super) fn of(called: &Called, internal_error_is_failure: bool) -> Self {
        match called {
            Ok(Answered { answer: Some(Answer::Verdict(verdict)), .. }) => match verdict.allowed {
                true => Self::Allow,
                false if internal_error_is_failure && verdict.is_internal_error() => {
                    Self::InternalError
                }
                false => Self::Denial,
            },
            Ok(_) => Self::Undecided,
            Err(failed) => match (failed.evidence.doubt(), &failed.failure, failed.failure.cause())
            {
                (Some(Doubt::Denial), ..) => Self::UnreadableDenial,
                (Some(_), ..) => Self::Unreadable,
                (None, Failure::Stopped(_), _) => Self::Stopped,
                (None, _, Cause::Overloaded) => Self::Overloaded,
                (None, _, Cause::Unavailable) => Self::Unreachable,
                (None, ..) => Self::BadAnswer,
            },
        }
    }

    /// Whether the replica failed, so that another is worth asking. One that is busy has not.
    pub(super) fn is_no_verdict(self) -> bool {
        self < Self::Overloaded
    }

    /// Whether no other attempt need be waited for.
    pub(super) fn is_final(self) -> bool {
        matches!(self, Self::Undecided | Self::Allow | Self::Denial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Verdict;
    use crate::upstream::Stage;

    #[test]
    fn a_denial_beats_an_unreadable_answer_which_beats_no_verdict() {
        let denial = |code| Answered::for_test(Verdict { code, ..Verdict::default() });
        let stopped = || Failure::Stopped(Stage::Answer);
        let ascending = [
            Err(Failure::NoReadyPod.unsent()),
            Ok(denial(500)),
            Err(stopped().unsent()),
            Err(stopped().in_doubt(Doubt::Framing)),
            Ok(Answered::for_test(Verdict::allow())),
            Err(stopped().in_doubt(Doubt::Denial)),
            Ok(denial(403)),
        ];
        let ranks = ascending.each_ref().map(|called| Rank::of(called, true));
        assert!(ranks.is_sorted_by(|a, b| a < b), "{ranks:?}");
        assert_eq!(ranks.map(Rank::is_no_verdict), [true, true, true, false, false, false, false]);
        assert_eq!(Rank::of(&ascending[1], false), Rank::Denial);
    }
}

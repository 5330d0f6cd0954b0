//! How long the webhook gets before the fallback is due.

use std::time::Duration;

use super::outcome::Cause;
use super::rule::{Action, Rule};

/// The apiserver's default `timeoutSeconds`.
pub(crate) const DEFAULT: Duration = Duration::from_secs(10);

/// What is left of the caller's time after a margin for the answer's way back. The margin is
/// wide because the apiserver rounds its timeout up and starts its clock before it dials.
pub(crate) fn usable(caller: Duration) -> Duration {
    caller.saturating_sub((caller / 5).clamp(Duration::from_millis(200), Duration::from_secs(1)))
}

/// The smallest `timeoutSeconds` under which a rule gets its full `timeout`.
pub(crate) fn seconds_needed(timeout: Duration) -> u64 {
    let least = timeout.as_secs();
    (least..least + 2)
        .find(|seconds| usable(Duration::from_secs(*seconds)) >= timeout)
        .unwrap_or(least + 2)
}

impl Rule {
    /// The time from a request's arrival to its fallback, and the cause to report if it expires.
    pub(crate) fn deadline(&self, caller: Duration) -> Option<(Duration, Cause)> {
        let usable = usable(caller);
        match self.timeout() {
            Some(timeout) if timeout <= usable => Some((timeout, Cause::Timeout)),
            Some(_) => Some((usable, Cause::CallerDeadline)),
            None if self.fallback.action() == Action::Defer => None,
            // `CallerDeadline` means less time than the rule's `timeout`, and this rule has none.
            None => Some((usable, Cause::Timeout)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;

    #[test]
    fn the_deadline_is_the_lesser_of_the_rules_and_the_callers() {
        for (keys, caller, expected) in [
            ("timeout: 2s, fallback: allow", 10_000, Some((2000, Cause::Timeout))),
            ("timeout: 2s, fallback: allow", 1000, Some((800, Cause::CallerDeadline))),
            ("timeout: 2s, fallback: allow", 2000, Some((1600, Cause::CallerDeadline))),
            ("timeout: 2s, fallback: allow", 100, Some((0, Cause::CallerDeadline))),
            ("timeout: 9s, fallback: allow", 10_000, Some((9000, Cause::Timeout))),
            ("fallback: deny", 30_000, Some((29000, Cause::Timeout))),
            ("fallback: defer", 1000, None),
        ] {
            let deadline = fixtures::rule(keys).deadline(Duration::from_millis(caller));
            let deadline = deadline.map(|(after, cause)| (after.as_millis(), cause));
            assert_eq!(deadline, expected, "{keys} {caller}");
        }
    }

    #[test]
    fn the_advised_timeout_seconds_is_the_least_that_works() {
        for (ms, seconds) in [(500, 1), (801, 2), (2000, 3), (4000, 5), (4001, 6), (9500, 11)] {
            assert_eq!(seconds_needed(Duration::from_millis(ms)), seconds);
        }
    }
}

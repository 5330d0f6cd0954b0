//! Tracks failures in a row, for each rule on each path.

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ByPath, has_room};
use crate::audit::{self, Event};
use crate::policy::{Breaker, Cause};

/// The breakers that have seen a failure. A path that does not fit in the map gets no breaker.
#[derive(Default)]
pub(crate) struct Breakers(Mutex<ByPath<State>>);

enum State {
    Counting(usize),
    Open { cause: Cause, half_open_at: Instant },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Position {
    Closed,
    /// The breaker is open, but this review goes to the webhook to see whether it is back.
    HalfOpen,
    /// Fall back at once, under this cause.
    Open(Cause),
}

impl Breakers {
    /// Any review may probe the webhook, but only one that `counts` uses up the half-open slot.
    pub(crate) fn position(
        &self,
        path: &str,
        rule: &str,
        breaker: Breaker,
        counts: impl FnOnce() -> bool,
    ) -> Position {
        let now = Instant::now();
        match self.0.lock().get_mut(path).and_then(|rules| rules.get_mut(rule)) {
            Some(State::Open { cause, half_open_at }) if now < *half_open_at => {
                Position::Open(*cause)
            }
            Some(State::Open { half_open_at, .. }) => {
                if counts() {
                    *half_open_at = now + breaker.retry_every;
                }
                Position::HalfOpen
            }
            _ => Position::Closed,
        }
    }

    pub(crate) fn fail(&self, path: &str, rule: &str, breaker: Breaker, cause: Cause) {
        let mut paths = self.0.lock();
        if !has_room(&paths, path) || !matches!(cause, Cause::Timeout | Cause::Unavailable) {
            return;
        }
        let state =
            paths.entry(path.into()).or_default().entry(rule.into()).or_insert(State::Counting(0));
        let State::Counting(failures) = state else { return };
        *failures += 1;
        if *failures >= breaker.after {
            *state = State::Open { cause, half_open_at: Instant::now() + breaker.retry_every };
            audit::record(Event::BreakerOpened { rule, path, cause });
        }
    }

    /// The webhook gave a verdict on `path`, or what may be one.
    pub(crate) fn close(&self, path: &str) {
        let rules = self.0.lock().remove(path);
        for (rule, state) in rules.iter().flatten() {
            if matches!(state, State::Open { .. }) {
                audit::record(Event::BreakerClosed { rule, path });
            }
        }
    }

    pub(crate) fn is_open(&self, rule: &str) -> bool {
        self.0.lock().values().any(|rules| matches!(rules.get(rule), Some(State::Open { .. })))
    }

    pub(crate) fn retain_rules(&self, keep: impl Fn(&str) -> bool) {
        self.0.lock().retain(|_, rules| {
            rules.retain(|rule, _| keep(rule));
            !rules.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::proxy::state::MAX_PATHS;

    const BREAKER: Breaker = Breaker { after: 2, retry_every: Duration::from_secs(1) };

    #[tokio::test(start_paused = true)]
    async fn it_opens_for_one_rule_on_one_path_and_tries_one_review_at_a_time() {
        let (breakers, start) = (Breakers::default(), Instant::now());
        let opens = |cause| {
            breakers.fail("/a", "r", BREAKER, cause);
            breakers.is_open("r")
        };
        assert_eq!(
            [Cause::Timeout, Cause::BadResponse, Cause::Unavailable].map(opens),
            [false, false, true]
        );
        assert_eq!(breakers.position("/b", "r", BREAKER, || true), Position::Closed);
        assert_eq!(breakers.position("/a", "other", BREAKER, || true), Position::Closed);
        let (open, half) = (Position::Open(Cause::Unavailable), Position::HalfOpen);
        for (ms, expected) in [(999, open), (1000, half), (1001, half), (1002, open), (2001, half)]
        {
            tokio::time::sleep_until(start + Duration::from_millis(ms)).await;
            assert_eq!(breakers.position("/a", "r", BREAKER, || ms != 1000), expected, "{ms}");
        }
        breakers.close("/a");
        assert!(!opens(Cause::Timeout));
    }

    #[test]
    fn paths_from_requests_cannot_grow_it_without_bound() {
        let breakers = Breakers::default();
        for n in 0..2 * MAX_PATHS {
            breakers.fail(&format!("/{n}"), "r", BREAKER, Cause::Timeout);
        }
        assert_eq!(breakers.0.lock().len(), MAX_PATHS);
    }
}

//! Tracks failures in a row, for each rule on each path.

use std::collections::HashMap;
use std::time::Duration;

use super::Cause;
use super::rule::Breaker;

/// Paths come from requests. Beyond these bounds a path simply has no breaker.
const MOST_PATHS: usize = 1024;
const LONGEST_PATH: usize = 1024;

/// The breakers that have seen a failure, by path and then by rule.
#[derive(Default)]
pub(crate) struct Breakers(HashMap<String, HashMap<String, State>>);

enum State {
    Counting(usize),
    Open { cause: Cause, next_trial: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Passage {
    Closed,
    /// The breaker is open, and this review is the one to try.
    Trial,
    /// Fall back at once, under this cause.
    Open(Cause),
}

impl Breakers {
    /// A review that is no `fair_trial` is tried when one is due, but leaves the turn to the next.
    pub(crate) fn pass(
        &mut self,
        path: &str,
        rule: &str,
        breaker: &Breaker,
        now: Duration,
        fair_trial: impl FnOnce() -> bool,
    ) -> Passage {
        match self.0.get_mut(path).and_then(|rules| rules.get_mut(rule)) {
            Some(State::Open { cause, next_trial }) if now < *next_trial => Passage::Open(*cause),
            Some(State::Open { next_trial, .. }) => {
                if fair_trial() {
                    *next_trial = now + breaker.retry_every;
                }
                Passage::Trial
            }
            _ => Passage::Closed,
        }
    }

    /// Counts a failure, and says whether it opened the breaker.
    pub(crate) fn fail(
        &mut self,
        path: &str,
        rule: &str,
        breaker: &Breaker,
        cause: Cause,
        now: Duration,
    ) -> bool {
        let has_room =
            self.0.contains_key(path) || (self.0.len() < MOST_PATHS && path.len() <= LONGEST_PATH);
        if !has_room || !matches!(cause, Cause::Timeout | Cause::Unavailable) {
            return false;
        }
        let state =
            self.0.entry(path.into()).or_default().entry(rule.into()).or_insert(State::Counting(0));
        let State::Counting(failures) = state else { return false };
        *failures += 1;
        let opens = *failures >= breaker.after;
        if opens {
            *state = State::Open { cause, next_trial: now + breaker.retry_every };
        }
        opens
    }

    /// A healthy answer on `path`. Returns the rules whose breakers that closed.
    pub(crate) fn heal(&mut self, path: &str) -> Vec<String> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let rules = self.0.remove(path).into_iter().flatten();
        rules
            .filter(|(_, state)| matches!(state, State::Open { .. }))
            .map(|(rule, _)| rule)
            .collect()
    }

    pub(crate) fn is_open(&self, rule: &str) -> bool {
        self.0.values().any(|rules| matches!(rules.get(rule), Some(State::Open { .. })))
    }

    pub(crate) fn retain_rules(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|_, rules| {
            rules.retain(|rule, _| keep(rule));
            !rules.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BREAKER: Breaker = Breaker { after: 2, retry_every: Duration::from_secs(1) };

    fn at(ms: u64) -> Duration {
        Duration::from_millis(ms)
    }

    #[test]
    fn it_opens_for_one_rule_on_one_path_and_tries_one_review_at_a_time() {
        let mut breakers = Breakers::default();
        assert!(!breakers.fail("/a", "r", &BREAKER, Cause::Timeout, at(0)));
        assert!(!breakers.fail("/a", "r", &BREAKER, Cause::BadResponse, at(0)));
        assert!(breakers.fail("/a", "r", &BREAKER, Cause::Unavailable, at(0)));
        assert_eq!(breakers.pass("/b", "r", &BREAKER, at(1), || true), Passage::Closed);
        assert_eq!(breakers.pass("/a", "other", &BREAKER, at(1), || true), Passage::Closed);
        let open = Passage::Open(Cause::Unavailable);
        let passages = [999, 1000, 1001, 1002, 2001]
            .map(|ms| breakers.pass("/a", "r", &BREAKER, at(ms), || ms != 1000));
        assert_eq!(passages, [open, Passage::Trial, Passage::Trial, open, Passage::Trial]);
        assert_eq!(breakers.heal("/a"), ["r"]);
        assert!(!breakers.fail("/a", "r", &BREAKER, Cause::Timeout, at(2001)));
    }

    #[test]
    fn paths_from_requests_cannot_grow_it_without_bound() {
        let mut breakers = Breakers::default();
        for n in 0..2 * MOST_PATHS {
            breakers.fail(&format!("/{n}"), "r", &BREAKER, Cause::Timeout, at(0));
        }
        assert_eq!(breakers.0.len(), MOST_PATHS);
    }
}

//! What each rule has admitted without the webhook, and for how long it has been failing.
//!
//! Both are kept by the rule's name, so that no edit refills a budget.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::policy::{Budget, OutageClock, Reason, Rule};
use crate::wire::BudgetLeft;

/// A removed rule's allows are kept until this many other rules have been used since.
const MAX_RULES: usize = 16_384;
const MAX_PATHS: usize = 1024;
const LONGEST_PATH: usize = 1024;

/// By path, and then by rule.
type Outages = HashMap<String, HashMap<String, Outage>>;

pub(crate) struct Budgets {
    allows: Mutex<LruCache<String, Allows>>,
    outages: Mutex<Outages>,
}

/// The times of one rule's recent allows, oldest first.
#[derive(Default)]
struct Allows {
    real: VecDeque<Instant>,
    /// Allows that the rule would have made in shadow mode. They do not use the real budget.
    shadow: VecDeque<Instant>,
}

/// One rule's outage on one path. It starts at a failure and ends at the rule's next verdict.
///
/// A rule with little traffic may not see a verdict for hours. So another rule's verdict on the
/// path also ends the outage, once this rule has had no failure for `per`.
struct Outage {
    start: Instant,
    quiet_at: Instant,
    /// Some review on the path has had a verdict since the rule's latest failure.
    path_answers: bool,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { allows: Mutex::new(LruCache::unbounded()), outages: Mutex::default() }
    }
}

impl Budgets {
    /// Why the rule may not allow on `path` now, if it may not.
    pub(crate) fn spent(&self, rule: &Rule, path: &str) -> Option<Reason> {
        let budget = rule.fallback.budget()?;
        if budget.outage.is_some_and(|limit| self.outage_length(rule, path) >= limit) {
            return Some(Reason::OutageTooLong);
        }
        self.with_room(rule, budget, |_| {}).err()
    }

    /// What is left of the rule's budget. The time left is that of the path with the longest
    /// outage.
    pub(crate) fn left(&self, rule: &Rule) -> Option<BudgetLeft> {
        let budget = rule.fallback.budget()?;
        let mut used = budget.allows.unwrap_or(0);
        let _ = self.with_room(rule, budget, |allows| used = allows.len());
        let paths: Vec<String> = self.outages.lock().keys().cloned().collect();
        let lasted =
            paths.iter().map(|path| self.outage_length(rule, path)).max().unwrap_or_default();
        let time_left = budget.outage.map(|limit| limit.saturating_sub(lasted));
        let of_allows = budget.allows.map_or(1.0, |allows| 1.0 - used as f64 / allows as f64);
        let of_time =
            time_left.zip(budget.outage).map_or(1.0, |(left, limit)| left.div_duration_f64(limit));
        Some(BudgetLeft {
            allows: budget.allows,
            allows_left: budget.allows.map(|allows| allows - used),
            outage_seconds_left: time_left.map(|left| left.as_secs()),
            ratio: of_allows.min(of_time),
        })
    }

    /// Takes one allow.
    pub(crate) fn spend(&self, rule: &Rule) -> Result<(), Reason> {
        let Some(budget) = rule.fallback.budget() else { return Ok(()) };
        self.with_room(rule, budget, |allows| allows.push_back(Instant::now()))
    }

    pub(crate) fn note(&self, rule: &Rule, path: &str, clock: OutageClock) {
        let Some(budget) = rule.fallback.budget().filter(|budget| budget.outage.is_some()) else {
            return;
        };
        let (now, mut outages) = (Instant::now(), self.outages.lock());
        let path = key(&outages, path);
        let current = outages.get_mut(path).and_then(|rules| rules.remove(&rule.name));
        if clock == OutageClock::Runs {
            let start =
                current.filter(|outage| !outage.is_over()).map_or(now, |outage| outage.start);
            let outage = Outage { start, quiet_at: now + budget.per, path_answers: false };
            outages.entry(path.into()).or_default().insert(rule.name.clone(), outage);
        }
    }

    /// Whether some rule's clock is running.
    pub(crate) fn is_timing(&self) -> bool {
        !self.outages.lock().is_empty()
    }

    /// The webhook gave a verdict on a real write on `path`, under any rule or none.
    pub(crate) fn note_verdict(&self, path: &str) {
        let mut outages = self.outages.lock();
        let path = key(&outages, path);
        let Some(rules) = outages.get_mut(path) else { return };
        rules.retain(|_, outage| {
            outage.path_answers = true;
            !outage.is_over()
        });
        if rules.is_empty() {
            outages.remove(path);
        }
    }

    fn outage_length(&self, rule: &Rule, path: &str) -> Duration {
        let outages = self.outages.lock();
        let outage = outages.get(key(&outages, path)).and_then(|rules| rules.get(&rule.name));
        outage
            .filter(|outage| !outage.is_over())
            .map_or(Duration::ZERO, |outage| outage.start.elapsed())
    }

    /// Runs `then` on the rule's allows within `per`, if there is room for one more.
    fn with_room(
        &self,
        rule: &Rule,
        budget: &Budget,
        then: impl FnOnce(&mut VecDeque<Instant>),
    ) -> Result<(), Reason> {
        let Some(most) = budget.allows else { return Ok(()) };
        let mut rules = self.allows.lock();
        if rules.len() > MAX_RULES {
            rules.pop_lru();
        }
        let allows = rules.get_or_insert_mut_ref(rule.name.as_str(), Allows::default);
        let allows = if rule.shadow { &mut allows.shadow } else { &mut allows.real };
        while allows.front().is_some_and(|at| at.elapsed() >= budget.per) {
            allows.pop_front();
        }
        (allows.len() < most).then(|| then(allows)).ok_or(Reason::AllowsSpent)
    }
}

impl Outage {
    fn is_over(&self) -> bool {
        self.path_answers && Instant::now() >= self.quiet_at
    }
}

/// Paths that do not fit in the map share one entry, so that `budget.outage` still applies to them.
fn key<'a>(outages: &Outages, path: &'a str) -> &'a str {
    let has_room = outages.len() < MAX_PATHS && path.len() <= LONGEST_PATH;
    if has_room || outages.contains_key(path) { path } else { "" }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures;

    fn rule(budget: &str) -> Rule {
        fixtures::rule(&format!("timeout: 1s, fallback: {{action: allow, budget: {budget}}}"))
    }

    #[derive(Clone, Copy)]
    enum Seen {
        Failure,
        Verdict,
        OtherRulesVerdict,
        OtherPathsVerdict,
    }

    /// The seconds of the failures that were admitted.
    #[tokio::main(flavor = "current_thread", start_paused = true)]
    async fn admitted(budget: &str, history: Vec<(u64, Seen)>) -> Vec<u64> {
        let (rule, budgets, start) = (rule(budget), Budgets::default(), Instant::now());
        let mut admitted = Vec::new();
        for (at, seen) in history {
            tokio::time::sleep_until(start + Duration::from_secs(at)).await;
            let path = if matches!(seen, Seen::OtherPathsVerdict) { "/other" } else { "/" };
            match seen {
                Seen::Failure => {
                    let has_room = budgets.spent(&rule, path).is_none();
                    admitted.extend((has_room && budgets.spend(&rule).is_ok()).then_some(at));
                    budgets.note(&rule, path, OutageClock::Runs);
                    continue;
                }
                Seen::Verdict | Seen::OtherPathsVerdict => {
                    budgets.note(&rule, path, OutageClock::Resets)
                }
                Seen::OtherRulesVerdict => {}
            }
            budgets.note_verdict(path);
        }
        admitted
    }

    #[test]
    fn an_outage_starts_at_a_failure_and_ends_when_verdicts_are_back() {
        // Five failures, each followed a second later by something else.
        for (every, between, expected) in [
            (9, Some(Seen::Verdict), 5),
            (60, Some(Seen::OtherRulesVerdict), 5),
            (9, Some(Seen::OtherRulesVerdict), 3),
            (9, Some(Seen::OtherPathsVerdict), 3),
            (9, None, 3),
            (60, None, 1),
        ] {
            let history = (0..5).flat_map(|n| {
                [(n * every, Seen::Failure)]
                    .into_iter()
                    .chain(between.map(|seen| (n * every + 1, seen)))
            });
            assert_eq!(
                admitted("{per: 10s, outage: 20s}", history.collect()).len(),
                expected,
                "{every}"
            );
        }
    }

    #[test]
    fn a_shadow_neither_spends_nor_refills_the_real_budget() {
        let (real, budgets) = (rule("{allows: 1}"), Budgets::default());
        let shadow = Rule { shadow: true, ..real.clone() };
        let spends = [&shadow, &real, &shadow, &real].map(|rule| budgets.spend(rule).is_ok());
        assert_eq!(spends, [true, true, false, false]);
    }

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn no_window_overspends_and_none_refuses_early(mut times in prop::collection::vec(0u64..60, 0..80)) {
            times.sort_unstable();
            let mut expected: Vec<u64> = Vec::new();
            for at in &times {
                if expected.iter().filter(|earlier| at - *earlier < 10).count() < 3 {
                    expected.push(*at);
                }
            }
            let history = times.into_iter().map(|at| (at, Seen::Failure)).collect();
            prop_assert_eq!(admitted("{allows: 3, per: 10s}", history), expected);
        }
    }
}

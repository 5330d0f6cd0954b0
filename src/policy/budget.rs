//! Bounds how much a rule admits without the webhook.

use std::collections::VecDeque;
use std::time::Duration;

use super::rule::Budget;

/// What one rule has spent. Times count from any fixed moment.
#[derive(Default)]
pub(super) struct Ledger {
    allows: VecDeque<Duration>,
    /// The first and the latest failure of the current outage.
    outage: Option<(Duration, Duration)>,
}

impl Ledger {
    pub(super) fn note_failure(&mut self, budget: &Budget, now: Duration) {
        self.outage = Some((self.outage_start(budget, now), now));
    }

    /// Takes one allow, or says which bound forbids it. A dry run only asks.
    pub(super) fn spend(
        &mut self,
        budget: &Budget,
        now: Duration,
        dry_run: bool,
    ) -> Result<(), &'static str> {
        if budget
            .outage
            .is_some_and(|limit| now.saturating_sub(self.outage_start(budget, now)) >= limit)
        {
            return Err("the outage has outlasted budget.outage");
        }
        let Some(allows) = budget.allows else { return Ok(()) };
        while self.allows.front().is_some_and(|at| now.saturating_sub(*at) >= budget.per) {
            self.allows.pop_front();
        }
        if self.allows.len() >= allows {
            return Err("budget.allows is spent");
        }
        if !dry_run {
            self.allows.push_back(now);
        }
        Ok(())
    }

    fn outage_start(&self, budget: &Budget, now: Duration) -> Duration {
        let current = self.outage.filter(|(_, latest)| now.saturating_sub(*latest) < budget.per);
        current.map_or(now, |(start, _)| start)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn admitted(budget: &str, seconds: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let rule = crate::fixtures::rule(&format!(
            "timeout: 1s, fallback: {{action: allow, budget: {budget}}}"
        ));
        let budget = *rule.fallback.budget().unwrap();
        let mut ledger = Ledger::default();
        let admit = |at: &u64| {
            ledger.note_failure(&budget, Duration::from_secs(*at));
            ledger.spend(&budget, Duration::from_secs(*at), false).is_ok()
        };
        seconds.into_iter().filter(admit).collect()
    }

    #[test]
    fn an_outage_ends_only_after_a_whole_window_without_failure() {
        let times = [0, 9, 18, 27, 36, 46, 47];
        assert_eq!(admitted(r#"{"per": "10s", "outage": "20s"}"#, times), [0, 9, 18, 46, 47]);
    }

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

        #[test]
        fn no_window_overspends_and_none_refuses_early(mut times in prop::collection::vec(0u64..60, 0..80)) {
            times.sort_unstable();
            let mut expected: Vec<u64> = Vec::new();
            for at in &times {
                if expected.iter().filter(|earlier| at - *earlier < 10).count() < 3 {
                    expected.push(*at);
                }
            }
            prop_assert_eq!(admitted(r#"{"allows": 3, "per": "10s"}"#, times), expected);
        }
    }
}

//! Tells a webhook that gives no verdict on a path from one that is only busy.
//!
//! A lack of verdicts is not enough: in a flood, calls can reach a healthy webhook too late to be
//! answered. The proof is a failed "witness": a call that was given its rule's full `timeout`,
//! without a long wait in the queue.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{LONGEST_PATH, MAX_PATHS};

/// No caller waits longer, so an older failure tells nothing.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct HangDetector(Mutex<LruCache<String, Silence>>);

struct Silence {
    /// Nothing is known of the time before this.
    first_seen: Instant,
    verdict_at: Option<Instant>,
    rules: Vec<Witnesses>,
}

/// The witnesses of one rule on one path.
struct Witnesses {
    share: u64,
    /// Each witness in flight holds a clone, so the reference count counts them.
    in_flight: Arc<()>,
    failed_at: Option<Instant>,
    /// When a witness last failed by timing out.
    timed_out_at: Option<Instant>,
}

/// Counts a call as a witness, until it is dropped.
pub(crate) struct Witness(Arc<()>);

impl Default for HangDetector {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(NonZero::new(MAX_PATHS).expect("a constant"))))
    }
}

impl HangDetector {
    pub(crate) fn witness(&self, path: &str, share: u64) -> Option<Witness> {
        self.with_rule(path, share, |rule| Witness(rule.in_flight.clone()))
    }

    pub(crate) fn note_failure(&self, path: &str, share: u64, is_timeout: bool) {
        self.with_rule(path, share, |rule| {
            rule.failed_at = Some(Instant::now());
            rule.timed_out_at = if is_timeout { rule.failed_at } else { rule.timed_out_at };
        });
    }

    pub(crate) fn note_verdict(&self, path: &str) {
        if let Some(silence) = self.0.lock().peek_mut(path) {
            silence.verdict_at = Some(Instant::now());
        }
    }

    pub(crate) fn has_verdict_within(&self, path: &str, span: Duration) -> bool {
        let verdict_at = self.0.lock().peek(path).and_then(|silence| silence.verdict_at);
        verdict_at.is_some_and(|at| at.elapsed() < span)
    }

    /// `None` if the path may have had a verdict since `from`. Otherwise, whether one of the rule's
    /// witnesses has failed since then, or with `by_timeout` has timed out.
    pub(crate) fn is_witnessed(
        &self,
        path: &str,
        share: u64,
        from: Instant,
        by_timeout: bool,
    ) -> Option<bool> {
        let paths = self.0.lock();
        let silence = paths.peek(path).filter(|silence| silence.verdict_at < Some(from))?;
        let at = |rule: &Witnesses| if by_timeout { rule.timed_out_at } else { rule.failed_at };
        // A path's first call is seen a little after it arrives.
        (silence.first_seen <= from + from.elapsed() / 10)
            .then(|| silence.rules.iter().any(|it| it.share == share && at(it) >= Some(from)))
    }

    fn with_rule<T>(
        &self,
        path: &str,
        share: u64,
        then: impl FnOnce(&mut Witnesses) -> T,
    ) -> Option<T> {
        if path.len() > LONGEST_PATH {
            return None;
        }
        let mut paths = self.0.lock();
        let new = || Silence { first_seen: Instant::now(), verdict_at: None, rules: Vec::new() };
        let rules = &mut paths.get_or_insert_mut_ref(path, new).rules;
        let index = rules.iter().position(|rule| rule.share == share).unwrap_or_else(|| {
            rules.retain(|rule| {
                Arc::strong_count(&rule.in_flight) > 1
                    || rule.failed_at.is_some_and(|at| at.elapsed() < LONGEST_WAIT)
            });
            rules.push(Witnesses {
                share,
                in_flight: Arc::default(),
                failed_at: None,
                timed_out_at: None,
            });
            rules.len() - 1
        });
        Some(then(&mut rules[index]))
    }
}

impl Witness {
    /// Whether this is its rule's only witness in flight on this path.
    pub(crate) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.0) <= 2
    }
}

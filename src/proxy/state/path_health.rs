//! What `fallback.confirm` knows of each path: its latest verdict, and its replays.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::LONGEST_PATH;
use crate::admission::Review;

/// Kept low because each path may hold a sample review of 16 KiB.
const MAX_PATHS: NonZero<usize> = NonZero::new(256).expect("not zero");
const MAX_KINDS: usize = 64;

pub(crate) struct HealthByPath(Mutex<LruCache<String, PathHealth>>);

/// One path's recent verdicts and replays. A replay is a dry run sent to test the webhook.
#[derive(Clone, Default)]
pub(crate) struct PathHealth(watch::Sender<State>);

/// A hash of a review's resource and operation, from which a blank replay is built. Replays are
/// tracked per kind: otherwise a kind whose blank replay always fails would let a tenant fake an
/// outage for other kinds.
pub(crate) type Kind = u64;

#[derive(Default)]
struct State {
    answered_at: Option<Instant>,
    /// The latency of the latest verdict, and of the latest answered replay.
    latencies: [Duration; 2],
    /// A control-plane review that the webhook has answered, kept for use as a replay.
    sample: Option<Arc<Review>>,
    replays: HashMap<Kind, Replays>,
}

struct Replays {
    /// When the latest replay starts. This may be in the future.
    at: Instant,
    /// When the latest failed replay started.
    failed_at: Option<Instant>,
}

impl Default for HealthByPath {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_PATHS)))
    }
}

impl HealthByPath {
    pub(crate) fn of(&self, path: &str) -> PathHealth {
        let path = &path[..path.floor_char_boundary(LONGEST_PATH)];
        self.0.lock().get_or_insert_ref(path, PathHealth::default).clone()
    }
}

impl PathHealth {
    /// `sample` is called only if there is none yet.
    pub(crate) fn note_verdict(&self, took: Duration, sample: impl FnOnce() -> Option<Review>) {
        self.0.send_modify(|state| {
            (state.answered_at, state.latencies[0]) = (Some(Instant::now()), took);
            state.sample = state.sample.take().or_else(|| sample().map(Arc::new));
        });
    }

    pub(crate) fn note_replay(&self, kind: Kind, start: Instant, is_answered: bool) {
        self.0.send_modify(|state| {
            if is_answered {
                (state.answered_at, state.latencies[1]) = (Some(Instant::now()), start.elapsed());
            } else if let Some(replays) = state.replays.get_mut(&kind) {
                // Drop the sample, in case the sample itself is what makes the webhook fail.
                (replays.failed_at, state.sample) = (replays.failed_at.max(Some(start)), None);
            }
        });
    }

    /// How long an answer has lately taken.
    pub(crate) fn latency(&self) -> Duration {
        let [verdict, replay] = self.0.borrow().latencies;
        verdict.max(replay)
    }

    /// Schedules a replay, and returns its start time and the sample to send. `None` if one is
    /// already scheduled for `since` or later, or the path has answered since then.
    pub(crate) fn schedule_replay(
        &self,
        kind: Kind,
        since: Instant,
        gap: Duration,
    ) -> Option<(Instant, Option<Arc<Review>>)> {
        let mut booked = None;
        self.0.send_if_modified(|State { answered_at, sample, replays, .. }| {
            let last = replays.get(&kind).map(|it| it.at);
            if last.max(*answered_at) < Some(since) {
                if last.is_none() && replays.len() >= MAX_KINDS {
                    let oldest = replays.values().map(|it| it.at).min();
                    replays.retain(|_, it| Some(it.at) > oldest);
                }
                let start = last.map_or(since, |last| since.max(last + gap));
                replays.entry(kind).or_insert(Replays { at: start, failed_at: None }).at = start;
                booked = Some((start, sample.clone()));
            }
            false
        });
        booked
    }

    /// Waits for a verdict after `since` (false), or for the failure of a replay that started after
    /// `since` (true).
    pub(crate) async fn is_down(&self, kind: Kind, since: Instant) -> bool {
        let failed_at = |state: &State| state.replays.get(&kind)?.failed_at;
        let is_known = |state: &State| state.answered_at.max(failed_at(state)) >= Some(since);
        self.0
            .subscribe()
            .wait_for(is_known)
            .await
            .is_ok_and(|state| state.answered_at < Some(since))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn failing_reviews_share_replays_and_none_goes_by_an_earlier_one() {
        let (health, gap, mut starts) =
            (PathHealth::default(), Duration::from_millis(100), Vec::new());
        let first = Instant::now();
        for _ in 0..1000 {
            starts.extend(
                health
                    .schedule_replay(1, Instant::now(), gap)
                    .map(|(start, _)| (start - first).as_millis()),
            );
            advance(Duration::from_millis(1)).await;
        }
        assert_eq!(starts, Vec::from_iter((0..=1000).step_by(100)));

        let found = |since| health.is_down(1, since).now_or_never();
        health.schedule_replay(2, first, gap);
        health.note_replay(2, first, false);
        assert_eq!(found(first), None, "another kind's failure");
        health.note_replay(1, first, false);
        assert_eq!([found(first), found(first + gap)], [Some(true), None]);
        health.note_replay(2, first, true);
        assert_eq!([found(first), found(first + gap)], [Some(false); 2]);
    }
}

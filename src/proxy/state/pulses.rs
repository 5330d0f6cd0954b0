//! What `fallback.confirm` knows of each path: its latest verdict, and its replays.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::LONGEST_PATH;
use crate::admission::Review;

/// Each may keep a review of 16 KiB.
const MOST_PATHS: NonZero<usize> = NonZero::new(256).expect("not zero");

pub(crate) struct Pulses(Mutex<LruCache<String, Pulse>>);

/// One path's.
#[derive(Clone, Default)]
pub(crate) struct Pulse(watch::Sender<State>);

#[derive(Default)]
struct State {
    answered_at: Option<Instant>,
    /// The start of the latest replay, which may be still to come.
    replay_at: Option<Instant>,
    /// The start of the latest replay that has failed.
    failed_replay_at: Option<Instant>,
    /// A review that the webhook has answered.
    sample: Option<Arc<Review>>,
}

impl Default for Pulses {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MOST_PATHS)))
    }
}

impl Pulses {
    pub(crate) fn of(&self, path: &str) -> Pulse {
        let path = &path[..path.floor_char_boundary(LONGEST_PATH)];
        self.0.lock().get_or_insert_ref(path, Pulse::default).clone()
    }
}

impl Pulse {
    /// `sample` is called only if there is none yet.
    pub(crate) fn note_answer(&self, sample: impl FnOnce() -> Option<Arc<Review>>) {
        self.0.send_modify(|state| {
            state.answered_at = Some(Instant::now());
            state.sample = state.sample.take().or_else(sample);
        });
    }

    /// The sample goes, since it may be what the webhook has stopped liking.
    pub(crate) fn note_failed_replay(&self, start: Instant) {
        self.0.send_modify(|state| {
            state.failed_replay_at = state.failed_replay_at.max(Some(start));
            state.sample = None;
        });
    }

    /// When to start a replay, and the sample for it. `None` if one starts after `since` already, or
    /// the path has answered since.
    pub(crate) fn book(
        &self,
        since: Instant,
        gap: Duration,
    ) -> Option<(Instant, Option<Arc<Review>>)> {
        let mut booked = None;
        self.0.send_if_modified(|state| {
            if state.replay_at.max(state.answered_at) < Some(since) {
                let start = state.replay_at.map_or(since, |last| since.max(last + gap));
                (state.replay_at, booked) = (Some(start), Some((start, state.sample.clone())));
            }
            false
        });
        booked
    }

    /// Waits for a verdict after `since`, or for the failure of a replay that started after it.
    pub(crate) async fn is_down(&self, since: Instant) -> bool {
        let is_known = |state: &State| state.answered_at.max(state.failed_replay_at) >= Some(since);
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
        let (pulse, gap, mut starts) = (Pulse::default(), Duration::from_millis(100), Vec::new());
        let first = Instant::now();
        for _ in 0..1000 {
            starts.extend(
                pulse.book(Instant::now(), gap).map(|(start, _)| (start - first).as_millis()),
            );
            advance(Duration::from_millis(1)).await;
        }
        assert_eq!(starts, Vec::from_iter((0..=1000).step_by(100)));

        let found = |since| pulse.is_down(since).now_or_never();
        pulse.note_failed_replay(first);
        assert_eq!([found(first), found(first + gap)], [Some(true), None]);
        pulse.note_answer(|| None);
        assert_eq!([found(first), found(first + gap)], [Some(false); 2]);
    }
}

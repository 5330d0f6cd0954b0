//! The time for which the proxy has been running. Silence is measured on it, since time in which the
//! proxy was stopped or throttled is not the webhook's.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A reading of the [`Clock`].
pub(super) type Time = Duration;

/// How often the clock must be ticked.
pub(super) const TICK: Duration = Duration::from_millis(25);
/// Any more between two ticks is a stall.
const LONGEST_STEP: Duration = Duration::from_millis(100);

/// The latest tick, and the reading at it.
pub(super) struct Clock(Mutex<(Instant, Time)>);

impl Clock {
    pub(super) fn new() -> Self {
        Self(Mutex::new((Instant::now(), Time::ZERO)))
    }

    pub(super) fn now(&self) -> Time {
        let (ticked, time) = *self.0.lock();
        time + ticked.elapsed().min(LONGEST_STEP)
    }

    pub(super) fn tick(&self) -> Time {
        let time = self.now();
        *self.0.lock() = (Instant::now(), time);
        time
    }
}

/// Whether the proxy stalled during a call that really `took` this long. Its latency is then unknown.
pub(super) fn spans_stall(took: Duration, sent: Time, now: Time) -> bool {
    took > now.saturating_sub(sent) + TICK
}

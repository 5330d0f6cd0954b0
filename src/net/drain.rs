//! The shutdown, as a state machine.
//!
//! The apiserver never retries a call that hits a closing connection, and it keeps calling for a
//! while after the pod is deleted. So responses first ask callers to disconnect, and the proxy
//! closes connections itself only afterwards.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::activity::FIRST_REQUEST_GRACE;
use crate::config::Shutdown;
use crate::telemetry::log;

/// The drain polls the counters at this interval, so that requests never have to notify it.
const SAMPLE: Duration = Duration::from_millis(10);
/// Long enough for an answer that is ready to be written.
const LAST_WRITE: Duration = Duration::from_millis(500);

/// Each token is a phase, entered once and in this order.
#[derive(Default)]
pub(crate) struct Drain {
    /// The proxy is unready, and every response has `Connection: close`.
    pub(crate) started: CancellationToken,
    /// No longer accepting; finishing what is in flight.
    pub(crate) stop_accepting: CancellationToken,
    /// Closing idle connections.
    pub(crate) closing: CancellationToken,
    pub(crate) finished: CancellationToken,
    /// Can fire in any phase: time is up, and calls in flight get their fallback.
    pub(crate) cut: CancellationToken,
    arrived: AtomicU64,
    ended: AtomicU64,
}

/// Holds up the drain until it is dropped.
pub(crate) struct InFlight<'a>(&'a Drain);

impl Drain {
    pub(crate) fn enter(&self) -> InFlight<'_> {
        self.arrived.fetch_add(1, Relaxed);
        InFlight(self)
    }

    /// Runs a started drain until its connections are closed. `open` returns how many are open.
    pub(crate) async fn run(&self, settings: Shutdown, open: impl Fn() -> usize) {
        let start = Instant::now();
        log::info("draining", json!({}));
        let orderly = async {
            let (mut seen, mut quiet_since) = (self.arrived.load(Relaxed), start);
            until(|| {
                let arrived = self.arrived.load(Relaxed);
                if arrived != seen {
                    (seen, quiet_since) = (arrived, Instant::now());
                }
                start.elapsed() >= settings.min_delay.0
                    && quiet_since.elapsed() >= settings.quiet_period.0
            })
            .await;
            self.stop_accepting.cancel();
            let is_idle = || self.ended.load(Relaxed) == self.arrived.load(Relaxed);
            until(is_idle).await;
            self.closing.cancel();
            // A new connection may yet bring its first request, which is then waited for too. It has
            // one grace for its handshake, and one from then on.
            let _ = timeout(2 * FIRST_REQUEST_GRACE, until(|| open() == 0)).await;
            until(is_idle).await;
            // Only a connection that is stuck before a request outlasts this.
            let _ = timeout(LAST_WRITE, until(|| open() == 0)).await;
        };
        let complete = matches!(
            timeout(settings.timeout.0, self.cut.run_until_cancelled(orderly)).await,
            Ok(Some(()))
        );
        if !complete {
            for phase in [&self.cut, &self.stop_accepting, &self.closing] {
                phase.cancel();
            }
            let _ = timeout(LAST_WRITE, until(|| open() == 0)).await;
        }
        log::info(
            "drained",
            json!({"complete": complete, "elapsedMs": start.elapsed().as_millis() as u64}),
        );
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

pub(crate) async fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        sleep(SAMPLE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When accepting stops and when the drain ends, with a request over each given span.
    async fn seconds_with(open: usize, requests: &[(f64, f64)]) -> (f64, f64, bool) {
        let (drain, start) = (Drain::default(), Instant::now());
        let now = || (start.elapsed().as_secs_f64() * 10.0).round() / 10.0;
        let traffic = futures_util::future::join_all(requests.iter().map(async |(at, lasts)| {
            sleep(Duration::from_secs_f64(*at)).await;
            let _request = drain.enter();
            sleep(Duration::from_secs_f64(*lasts)).await;
        }));
        let (stop_accepting, ended, _) = tokio::join!(
            async { (drain.stop_accepting.cancelled().await, now()).1 },
            async { (drain.run(Shutdown::default(), || open).await, now()).1 },
            traffic,
        );
        (stop_accepting, ended, drain.cut.is_cancelled())
    }

    #[tokio::test(start_paused = true)]
    async fn it_waits_for_the_delay_then_for_quiet_then_for_work() {
        assert_eq!(seconds_with(0, &[]).await, (5.0, 5.0, false));
        assert_eq!(seconds_with(0, &[(4.5, 0.0), (5.3, 0.0)]).await, (6.3, 6.3, false));
        assert_eq!(seconds_with(0, &[(1.0, 8.0)]).await, (5.0, 9.0, false));
        assert_eq!(seconds_with(0, &[(1.0, 60.0)]).await, (5.0, 20.0, true));
    }

    #[tokio::test(start_paused = true)]
    async fn a_first_request_late_in_its_grace_is_answered_and_a_silent_connection_is_left() {
        assert_eq!(seconds_with(1, &[(9.8, 2.0)]).await, (5.0, 12.3, false));
        assert_eq!(seconds_with(1, &[(9.8, 60.0)]).await, (5.0, 20.5, true));
        assert_eq!(seconds_with(1, &[]).await, (5.0, 10.5, false));
    }
}

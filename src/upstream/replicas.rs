//! Asks other replicas when the first choice is unreachable or slow: a verdict beats a fallback.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::endpoint::{Endpoint, Security};
use super::{Failure, Outgoing, Reply};
use crate::admission::{Answer, Review};
use crate::config;
use crate::policy::Cause;
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;

/// The first choice may be a Service that leads to the same bad replica as the second.
const MOST_ATTEMPTS: usize = 3;
const FAILURES_TO_EJECT: u32 = 3;
/// An ejected endpoint gets one live review this often, and this long before another is asked.
const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_millis(200);

pub(crate) struct Replicas {
    endpoints: ArcSwap<Vec<(SocketAddr, Arc<Endpoint>)>>,
    security: Security,
    connect_timeout: Duration,
    hedge_after: Option<Duration>,
    turn: AtomicUsize,
    allowance: Mutex<Allowance>,
}

#[derive(Default)]
pub(super) struct Health {
    failures: u32,
    /// Set while ejected.
    next_probe: Option<Instant>,
}

/// Caps extra attempts at a tenth of the calls plus ten a second, with up to 100 saved, so that
/// an overloaded webhook is not asked everything twice.
struct Allowance {
    attempts: f64,
    refilled: Instant,
}

impl Replicas {
    pub(super) fn new(
        config: &config::Replicas,
        security: Security,
        connect_timeout: Duration,
    ) -> Self {
        let replicas = Self {
            endpoints: ArcSwap::default(),
            security,
            connect_timeout,
            hedge_after: config.hedge_after.map(|span| span.0),
            turn: AtomicUsize::new(0),
            allowance: Mutex::new(Allowance {
                attempts: Allowance::MOST,
                refilled: Instant::now(),
            }),
        };
        replicas.set(&config.addresses);
        replicas
    }

    /// Addresses that stay keep their connections and their health.
    pub(crate) fn set(&self, addresses: &[SocketAddr]) {
        let known = self.endpoints.load();
        let endpoint = |address: &SocketAddr| {
            known.iter().find(|(known, _)| known == address).cloned().unwrap_or_else(|| {
                let host = address.ip().to_string();
                (
                    *address,
                    Arc::new(Endpoint::new(
                        &host,
                        address.port(),
                        self.security.clone(),
                        self.connect_timeout,
                    )),
                )
            })
        };
        self.endpoints.store(Arc::new(addresses.iter().map(endpoint).collect()));
    }

    pub(super) fn tidy(&self, first: &Endpoint) {
        let endpoints = self.endpoints.load();
        endpoints.iter().for_each(|(_, endpoint)| endpoint.tidy());
        let all = || endpoints.iter().map(|(_, endpoint)| &**endpoint).chain([first]);
        for (state, ejected) in [("healthy", false), ("ejected", true)] {
            let count = all().filter(|endpoint| endpoint.is_ejected() == ejected).count();
            METRICS.replicas.with_label_values(&[state]).set(count as i64);
        }
    }

    /// The first usable answer wins. An unusable one is final unless another attempt is under way.
    pub(super) async fn race(
        &self,
        first: &Arc<Endpoint>,
        outgoing: &Outgoing<'_>,
        review: &Review,
    ) -> Result<Reply, Failure> {
        self.allowance.lock().earn();
        let order = self.order(first);
        let attempt = async |index: usize| (index, order[index].send(outgoing).await);
        let mut running: FuturesUnordered<_> = [attempt(0)].into_iter().collect();
        let mut waiting_on = vec![0];
        let mut started = 1;
        let mut bad_reply = None;
        loop {
            // Leaving an ejected endpoint adds no load to those that work.
            let free = waiting_on.iter().all(|index| order[*index].is_ejected());
            let patience = if free {
                Some(self.hedge_after.map_or(PROBE_TIMEOUT, |after| after.min(PROBE_TIMEOUT)))
            } else {
                self.hedge_after
            };
            let patience =
                patience.filter(|_| order.get(started).is_some_and(|next| !next.is_ejected()));
            let reason = tokio::select! {
                Some((index, result)) = running.next() => {
                    waiting_on.retain(|waiting| *waiting != index);
                    match result {
                        Ok(reply) => {
                            order[index].note_answer();
                            // Whoever started earlier and has still not answered is the slow one.
                            let Answer::Failure { may_deny, .. } = reply.judge(review) else {
                                waiting_on.iter().filter(|slow| **slow < index).for_each(|slow| order[*slow].note_failure());
                                return Ok(reply);
                            };
                            outgoing.denial_seen.fetch_or(may_deny, Relaxed);
                            if running.is_empty() {
                                return Ok(reply);
                            }
                            bad_reply = Some(reply);
                            continue;
                        }
                        Err(failure) => {
                            let unreachable = failure.cause == Cause::Unavailable && failure.doubt.is_none();
                            if unreachable {
                                order[index].note_failure();
                            }
                            let may_retry = unreachable && started < order.len();
                            if !may_retry || !(order[index].is_ejected() || self.allowance.lock().take()) {
                                if running.is_empty() {
                                    return bad_reply.ok_or(failure);
                                }
                                continue;
                            }
                            "unreachable"
                        }
                    }
                }
                () = sleep(patience.unwrap_or_default()), if patience.is_some() => {
                    if !free && !self.allowance.lock().take() {
                        continue;
                    }
                    "slow"
                }
            };
            METRICS.extra_attempts.with_label_values(&[reason]).inc();
            running.push(attempt(started));
            waiting_on.push(started);
            started += 1;
        }
    }

    /// An ejected endpoint that is due a probe, the first choice, the replicas in turn, and as a
    /// last resort the other ejected ones.
    fn order(&self, first: &Arc<Endpoint>) -> Vec<Arc<Endpoint>> {
        let mut order: Vec<_> =
            self.endpoints.load().iter().map(|(_, endpoint)| endpoint.clone()).collect();
        let turn = self.turn.fetch_add(1, Relaxed) % order.len().max(1);
        order.rotate_left(turn);
        order.insert(0, first.clone());
        order.sort_by_cached_key(|endpoint| endpoint.is_ejected());
        if let Some(due) = order.iter().position(|endpoint| endpoint.take_probe()) {
            order[..=due].rotate_right(1);
        }
        order.truncate(MOST_ATTEMPTS);
        order
    }
}

impl Endpoint {
    fn is_ejected(&self) -> bool {
        self.health.lock().next_probe.is_some()
    }

    fn take_probe(&self) -> bool {
        let now = Instant::now();
        self.health
            .lock()
            .next_probe
            .as_mut()
            .filter(|due| **due <= now)
            .map(|due| *due = now + PROBE_EVERY)
            .is_some()
    }

    fn note_answer(&self) {
        if std::mem::take(&mut *self.health.lock()).next_probe.is_some() {
            log::info("replica_restored", json!({"address": self.authority.to_str().ok()}));
        }
    }

    fn note_failure(&self) {
        let mut health = self.health.lock();
        health.failures = health.failures.saturating_add(1);
        if health.failures == FAILURES_TO_EJECT {
            health.next_probe = Some(Instant::now() + PROBE_EVERY);
            log::warn("replica_ejected", json!({"address": self.authority.to_str().ok()}));
        }
    }
}

impl Allowance {
    const MOST: f64 = 100.0;

    fn earn(&mut self) {
        self.attempts = (self.attempts + 0.1).min(Self::MOST);
    }

    fn take(&mut self) -> bool {
        let since = std::mem::replace(&mut self.refilled, Instant::now());
        self.attempts = (self.attempts + 10.0 * since.elapsed().as_secs_f64()).min(Self::MOST);
        let granted = self.attempts >= 1.0;
        self.attempts -= f64::from(u8::from(granted));
        granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn extra_attempts_stay_a_fraction_of_the_calls() {
        let mut allowance = Allowance { attempts: Allowance::MOST, refilled: Instant::now() };
        let mut granted = 0;
        for _ in 0..10_000 {
            allowance.earn();
            granted += u32::from(allowance.take());
            tokio::time::advance(Duration::from_millis(1)).await;
        }
        assert!((1190..=1200).contains(&granted), "{granted}");
    }
}

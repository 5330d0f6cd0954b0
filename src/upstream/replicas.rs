//! Asks other replicas when the first choice fails or is slow: a verdict beats a fallback.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;
use tower::retry::budget::{Budget, TpsBudget};

use super::endpoint::{Endpoint, Security};
use super::rank::Rank;
use super::{Answered, Called, Failed, Failure, Outgoing};
use crate::admission::Answer;
use crate::config;
use crate::telemetry::metrics::METRICS;
use crate::words::words;

/// Three, because `upstream.url` may be a Service that routes to the same bad replica as the second
/// attempt.
const MAX_ATTEMPTS: usize = 3;
/// How long an ejected replica gets before another is asked.
const PROBE_TIMEOUT: Duration = Duration::from_millis(200);

pub(crate) struct Replicas {
    endpoints: ArcSwap<Vec<(SocketAddr, Arc<Endpoint>)>>,
    security: Security,
    connect_timeout: Duration,
    hedge_after: Option<Duration>,
    turn: AtomicUsize,
    /// Caps hedges, and attempts at replicas that are failing too, at a tenth of the calls plus ten
    /// a second, so that an overloaded webhook is not asked everything three times.
    extra_attempts: TpsBudget,
}

words!(
    /// Why another replica was asked.
    Why { Unreachable = "unreachable", Failed = "failed", Slow = "slow" }
);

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
            extra_attempts: TpsBudget::new(Duration::from_secs(10), 10, 0.1),
        };
        for why in Why::ALL {
            METRICS.extra_attempts.with_label_values(&[why.as_str()]);
        }
        replicas.set(&config.addresses);
        replicas
    }

    /// Addresses that stay keep their connections and their health. Says whether any changed.
    pub(super) fn set(&self, addresses: &[SocketAddr]) -> bool {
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
        !known.iter().map(|(address, _)| address).eq(addresses)
    }

    pub(super) fn endpoints(&self) -> Vec<Arc<Endpoint>> {
        self.endpoints.load().iter().map(|(_, endpoint)| endpoint.clone()).collect()
    }

    pub(super) fn prune_idle(&self, first: Option<&Endpoint>) {
        let endpoints = self.endpoints.load();
        endpoints.iter().for_each(|(_, endpoint)| endpoint.prune_idle());
        let all = || endpoints.iter().map(|(_, endpoint)| &**endpoint).chain(first);
        for (state, ejected) in [("healthy", false), ("ejected", true)] {
            let count = all().filter(|endpoint| endpoint.health.is_ejected() == ejected).count();
            METRICS.replicas.with_label_values(&[state]).set(count as i64);
        }
    }

    /// For a request that must not be sent twice.
    pub(super) async fn forward(
        &self,
        first: Option<&Arc<Endpoint>>,
        outgoing: Outgoing<'_>,
    ) -> Called {
        let mut called = Err(Failure::NoReadyPod.unsent());
        for endpoint in self.order(first) {
            called = endpoint.send(outgoing).await;
            let Err(Failed {
                failure: Failure::Lookup { .. } | Failure::Connect { .. } | Failure::Handshake(_),
                ..
            }) = called
            else {
                break;
            };
        }
        called
    }

    /// The first verdict ends the race. Whatever the other attempts have read by then is ranked too.
    pub(super) async fn race(
        &self,
        first: Option<&Arc<Endpoint>>,
        outgoing: Outgoing<'_>,
    ) -> Called {
        self.extra_attempts.deposit();
        let (order, stop) = (self.order(first), outgoing.stop.child_token());
        if order.is_empty() {
            return Err(Failure::NoReadyPod.unsent());
        }
        let outgoing = Outgoing { stop: &stop, ..outgoing };
        let attempt = async |index: usize| (index, order[index].send(outgoing).await);
        let mut running: FuturesUnordered<_> = [attempt(0)].into_iter().collect();
        // One for each attempt that has started; `None` until it ends.
        let mut ranks: Vec<Option<Rank>> = vec![None];
        let mut best: Option<(Rank, Called)> = None;
        loop {
            let next = order.get(ranks.len()).map(|endpoint| &endpoint.health);
            let next = next.filter(|_| !stop.is_cancelled());
            // If only ejected endpoints are still being waited for, a hedge adds no extra load to
            // the healthy ones, so it needs no budget.
            let is_probing =
                ranks.iter().zip(&order).all(|(rank, at)| rank.is_some() || at.health.is_ejected());
            let hedge_after =
                self.hedge_after.into_iter().chain(is_probing.then_some(PROBE_TIMEOUT));
            let hedge_after =
                hedge_after.min().filter(|_| next.is_some_and(|next| !next.is_ejected()));
            let why = tokio::select! {
                Some((index, called)) = running.next() => {
                    let rank = Rank::of(&called, outgoing.internal_error_is_failure);
                    // Losing the race is no failure.
                    if rank != Rank::Stopped || !ranks.iter().flatten().any(|rank| rank.is_final()) {
                        note_health(&order[..=index], &ranks, rank, &called);
                    }
                    ranks[index] = Some(rank);
                    if rank.is_final() {
                        stop.cancel();
                    }
                    let ended = (rank, called);
                    let better = best.take().filter(|best| weight(best) > weight(&ended)).unwrap_or(ended);
                    let fails_over = better.0.is_no_verdict()
                        && !stop.is_cancelled()
                        && next.is_some_and(|next| !next.last_failed() || self.extra_attempts.withdraw());
                    if !fails_over && running.is_empty() {
                        return better.1;
                    }
                    best = Some(better);
                    match rank {
                        _ if !fails_over => continue,
                        Rank::Unreachable => Why::Unreachable,
                        _ => Why::Failed,
                    }
                }
                () = sleep(hedge_after.unwrap_or_default()), if hedge_after.is_some() => {
                    if stop.is_cancelled() || !(is_probing || self.extra_attempts.withdraw()) {
                        continue;
                    }
                    Why::Slow
                }
            };
            METRICS.extra_attempts.with_label_values(&[why.as_str()]).inc();
            running.push(attempt(ranks.len()));
            ranks.push(None);
        }
    }

    /// The endpoints to try, in order: an ejected one that is due a probe; `first`; the replicas in
    /// round-robin order, with those whose last attempt failed at the end; the other ejected ones.
    fn order(&self, first: Option<&Arc<Endpoint>>) -> Vec<Arc<Endpoint>> {
        let mut order = self.endpoints();
        let turn = self.turn.fetch_add(1, Relaxed) % order.len().max(1);
        order.rotate_left(turn);
        order.splice(..0, first.cloned());
        order.sort_by_cached_key(|endpoint| endpoint.health.is_ejected());
        if let Some(due) = order.iter().position(|endpoint| endpoint.health.take_probe()) {
            order[..=due].rotate_right(1);
        }
        if let Some((_, rest)) = order.split_first_mut() {
            rest.sort_by_cached_key(|at| (at.health.is_ejected(), at.health.last_failed()));
        }
        order.truncate(MAX_ATTEMPTS);
        order
    }
}

/// Within a rank, a failure that is surely the webhook's says more than one that may be ours.
fn weight((rank, called): &(Rank, Called)) -> (Rank, bool) {
    (*rank, !called.as_ref().is_err_and(|failed| failed.failure.may_be_ours()))
}

/// Updates replica health after the attempt at the last endpoint in `asked` ended with `called`.
/// `ranks` holds the results of the attempts that ended before it.
fn note_health(asked: &[Arc<Endpoint>], ranks: &[Option<Rank>], rank: Rank, called: &Called) {
    let Some((ended, earlier)) = asked.split_last() else { return };
    match called {
        Ok(Answered { answer: Some(Answer::Verdict(verdict)), .. })
            if verdict.is_internal_error() =>
        {
            ended.health.note_failure();
        }
        Ok(_) => {
            ended.health.note_verdict();
            // The review can be answered, so whoever was asked first and gave no verdict is at fault.
            for (endpoint, rank) in earlier.iter().zip(ranks) {
                if rank.is_none_or(|rank| rank != Rank::Unreachable && !rank.is_final()) {
                    endpoint.health.strike();
                }
            }
        }
        Err(_) => {
            ended.health.note_failure();
            if rank == Rank::Unreachable {
                ended.health.strike();
            }
        }
    }
}

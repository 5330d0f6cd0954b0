//! Runs generated traffic through the real queue, health, probes and decision, on paused time, beside
//! the same traffic with no proxy. `SIMULATIONS` sets the number of cases, and `SEED` the first.

mod setup;
mod webhook;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{Instant, advance, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use self::setup::{Fault, Outage, Setup};
use self::webhook::{SimulatedWebhook, Work};
use super::call::Outgoing;
use super::queue::Claim;
use super::replicas::{List, Replica, Replicas};
use super::terms::Terms;
use crate::admission::Review;
use crate::fixtures;
use crate::policy::{Outcome, Rule, Selected, StateView, Subject, decide};

#[derive(Clone, Copy, Debug)]
struct Write {
    at: f64,
    path: usize,
    /// Chooses the proxy, or with no proxy the replica.
    route: usize,
    /// The first allows, and the second denies.
    rule: usize,
    review: Work,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Got {
    Verdict,
    Admitted,
    Refused,
    Nothing,
}

const LENGTH: f64 = 24.0;

fn pick<T: Copy>(rng: &mut Rng, among: &[T]) -> T {
    among[rng.usize(..among.len())]
}

impl Setup {
    fn generate(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (replicas, timeout) = (pick(rng, &[1, 1, 2, 3]), pick(rng, &[1.0, 2.0, 2.0, 3.0]));
        let workers = pick(rng, &[1, 2, 4, 4, 16, 10_000]);
        let standbys = pick(rng, &[0, 0, 2]);
        let (paths, has) = (pick(rng, &[1, 1, 3]), rng.u8(..));
        // The manual's condition: a replica can work off the first calls of every proxy, and their
        // probes, in well under `timeout`.
        let proxies = standbys + if has & 1 == 0 { replicas } else { 1 };
        let slowest = f64::min(0.75, 0.5 * workers as f64 / (proxies * (8 + 2 * paths)) as f64);
        let cost = timeout * slowest * pick(rng, &[0.01, 0.1, 0.3, 1.0]);
        let capacity = (replicas * workers) as f64 / cost;
        let rate =
            (capacity * pick(rng, &[0.01, 0.1, 0.3, 0.7, 1.3])).min(pick(rng, &[2.0, 20.0, 100.0]));
        let bursts = (0..rng.usize(..3))
            .map(|_| (pick(rng, &[0.0, 2.0, 9.0, 15.0]), rng.usize(10..300)))
            .collect();
        let fault = |rng: &mut Rng| pick(rng, &[Fault::Hang, Fault::Hang, Fault::Reset]);
        let start = pick(rng, &[3.0, 6.0]) + rng.f64();
        let during = start..start + pick(rng, &[0.3, 4.0, 14.0]);
        let outage = Outage { fault: fault(rng), replicas: pick(rng, &[1, replicas]), during };
        let stall = 1.0 + 10.0 * rng.f64();
        let outage = (has & 1 == 0).then_some(outage);
        let mut case = Self {
            seed,
            replicas,
            standbys,
            workers,
            is_time_sliced: rng.bool(),
            drops_abandoned: rng.bool(),
            cost,
            spread: pick(rng, &[0.0, 0.3]),
            probe_cost: pick(rng, &[cost, cost, cost / 5.0, 0.001]),
            // A probe that always fails hides an outage of its own kind, as the manual says.
            probe_fault: (outage.is_none() && has & 14 == 0 && rate >= 20.0)
                .then_some(Fault::Reset),
            timeout,
            caller_timeout: pick(rng, &[timeout + 2.0, 10.0, 10.0]),
            paths,
            rate,
            bursts,
            bad_objects: (has & 16 == 0)
                .then(|| (fault(rng), pick(rng, &[0.3, 20.0_f64]).min(0.5 / cost))),
            stall: (outage.is_none() && has & 96 == 0).then_some(stall..stall + timeout + 0.3),
            outage,
            reload: LENGTH * rng.f64(),
        };
        // Some stalls end after the proxy's own deadline, while the caller still waits.
        if has & 128 == 0 {
            case.stall.iter_mut().for_each(|it| it.end = it.start + case.caller_timeout - 0.1);
        }
        case
    }

    fn writes(&self) -> Vec<Write> {
        let rng = &mut Rng::with_seed(!self.seed);
        let mut steady = |rate: f64, from: f64| {
            Vec::from_iter(
                (0..(rate * LENGTH) as usize).map(|_| from + (LENGTH - from) * rng.f64()),
            )
        };
        let bursts = self.bursts.iter().flat_map(|(at, count)| vec![*at; *count]);
        let mut times =
            Vec::from_iter(steady(self.rate, 0.0).into_iter().chain(bursts).map(|at| (at, None)));
        // A probe's failure counts until it has had its trial, which takes a good review.
        let from = if self.probe_fault.is_some() { 12.0 } else { 0.0 };
        if let Some((fault, rate)) = self.bad_objects {
            times.extend(steady(rate, from).into_iter().map(|at| (at, Some(fault))));
        }
        let write = |(write, (at, fault))| {
            let cost = self.cost * (1.0 + self.spread * (2.0 * rng.f64() - 1.0));
            let (path, route) = (rng.usize(..self.paths), rng.usize(..60));
            Write {
                at,
                path,
                route,
                rule: pick(rng, &[0, 0, 1]),
                review: Work { write: Some(write), fault, cost },
            }
        };
        times.into_iter().enumerate().map(write).collect()
    }

    /// What each write got, and how soon; and the time in which its callers could not hear the webhook.
    fn run(self: &Arc<Self>, writes: &[Write], has_proxy: bool) -> (Vec<(Got, f64)>, Range<f64>) {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
            .block_on(self.play(writes, has_proxy))
    }

    async fn play(
        self: &Arc<Self>,
        writes: &[Write],
        has_proxy: bool,
    ) -> (Vec<(Got, f64)>, Range<f64>) {
        let (start, seconds) = (Instant::now(), Duration::from_secs_f64);
        let webhooks =
            Vec::from_iter((0..self.replicas).map(|index| SimulatedWebhook::start(self, index)));
        let proxies = (0..if has_proxy { self.replicas + self.standbys } else { 0 }).map(|index| {
            let proxy = Arc::new(Replicas::new());
            let replicas =
                Vec::from_iter(webhooks.iter().map(|it| Replica::new(String::new(), it.clone())));
            let local = replicas.get(index).map(|replica| replica.id);
            proxy.list.store(List { local, ..List::of(replicas.clone()) }.into());
            let (running, reload) = (proxy.clone(), start + seconds(self.reload));
            tokio::spawn(async move {
                let _ = tokio::time::timeout_at(reload, std::future::pending::<()>()).await;
                running
                    .list
                    .store(List { local, ..List::of(replicas.into_iter().rev().collect()) }.into());
            });
            let running = proxy.clone();
            tokio::spawn(async move { running.run_probes().await });
            proxy
        });
        let proxies = Vec::from_iter(proxies);
        if let Some(stall) = self.stall.clone() {
            tokio::spawn(async move {
                sleep_until(start + seconds(stall.start)).await;
                advance(seconds(stall.end - stall.start)).await;
            });
        }
        let timeout_key = format!("timeout: {}s", self.timeout);
        let rules = ["allow", "deny"]
            .map(|action| fixtures::rule(&format!("{timeout_key}, fallback: {action}")));
        let shared = Arc::new((rules, fixtures::review("secret-create")));
        let tasks = writes.iter().copied().map(|write| {
            let proxy = proxies.get(write.route % proxies.len().max(1)).cloned();
            let (webhook, shared, case) =
                (webhooks[write.route % self.replicas].clone(), shared.clone(), self.clone());
            tokio::spawn(async move {
                sleep_until(start + seconds(write.at)).await;
                let (arrived, time) = (Instant::now(), seconds(case.caller_timeout));
                let got = async {
                    match proxy {
                        // A reload may rename the rules, which gives them new shares.
                        Some(proxy) => {
                            ask(&proxy, write, &shared, time, 2 * u64::from(write.at > case.reload))
                                .await
                        }
                        None => {
                            webhook.call(write.review).await.map_or(Got::Nothing, |()| Got::Verdict)
                        }
                    }
                };
                (timeout(time, got).await.unwrap_or(Got::Nothing), arrived.elapsed().as_secs_f64())
            })
        });
        let results = Vec::from_iter(join_all(tasks).await.into_iter().map(Result::unwrap));
        for (write, at) in webhooks.iter().flat_map(|it| it.answered.lock().clone()) {
            let (write, (got, took)) = (writes[write], results[write]);
            let is_unread =
                matches!(got, Got::Admitted | Got::Refused) && at + 0.01 < write.at + took;
            assert!(!is_unread, "a verdict was left unread: {write:?} got {got:?} in {self:?}");
        }
        let latest = |of: fn(&Range<f64>) -> f64| {
            webhooks.iter().map(|it| of(&it.silent.lock())).fold(0.0, f64::max)
        };
        (results, latest(|it| it.start)..latest(|it| it.end))
    }

    /// How long a hang may take to be found. A slow webhook's probe is excused for up to six seconds.
    fn detection(&self) -> f64 {
        let is_quick = self.cost <= 0.01 && self.bursts.is_empty();
        self.timeout / 2.0 + if is_quick { self.timeout / 2.0 } else { 6.0 } + 0.2
    }

    /// Panics if a promise is broken. Returns whether every good write had to get its verdict, and
    /// whether some had to get their fallback in time.
    fn check(self: Arc<Self>) -> [bool; 2] {
        let writes = self.writes();
        let (proxied, silent) = self.run(&writes, true);
        let each = || writes.iter().zip(proxied.iter().copied());
        let total =
            self.outage.as_ref().filter(|it| it.replicas == self.replicas).map(|it| &it.during);

        // Busy is not down.
        let may_admit =
            total.map_or(0.0..0.0, |it| it.start..it.end.max(silent.end) + 2.0 + self.probe_cost);
        let wrong = each().find(|(write, (got, took))| {
            *got == Got::Admitted && !may_admit.contains(&(write.at + took))
        });
        assert!(wrong.is_none(), "allowed past a healthy webhook: {wrong:?} in {self:?}");

        // A healthy webhook is left alone, and a healthy replica stands in for one that is down. Near
        // their capacity, other writes may be the ones to fail.
        let Some(during) = total else {
            let is_down = |it: &Write| {
                self.outage.as_ref().is_some_and(|outage| {
                    it.at + 0.5 > outage.during.start && it.route.is_multiple_of(self.replicas)
                })
            };
            let rerouted =
                writes.iter().map(|it| Write { route: it.route + usize::from(is_down(it)), ..*it });
            let (direct, _) = self.run(&Vec::from_iter(rerouted), false);
            let spare =
                self.caller_timeout - self.outage.as_ref().map_or(0.0, |_| self.detection());
            let mut good =
                writes.iter().zip(&direct).filter(|(write, _)| write.review.fault.is_none());
            let has_room = good.all(|(_, (got, took))| *got == Got::Verdict && *took < spare / 3.0)
                && self.stall.is_none();
            let verdicts =
                |results: &[(Got, f64)]| results.iter().filter(|it| it.0 == Got::Verdict).count();
            let with = verdicts(&proxied);
            let least = if has_room {
                verdicts(&direct)
            } else {
                verdicts(&direct).min(verdicts(&self.run(&writes, false).0)) * 4 / 5
            };
            // The limit takes some round trips to grow, as the manual says.
            // And a proxy that is stalled cannot keep the webhook at work on a burst, and a long stall ends in one.
            let has_time = self.caller_timeout > 8.0 * self.cost
                && self.stall.as_ref().is_none_or(|it| {
                    self.bursts.is_empty() && it.end - it.start < self.timeout + 1.0
                });
            let is_swamped = least < writes.len() / 2;
            assert!(
                with >= least || !has_time || is_swamped,
                "{with} verdicts, and not {least}, in {self:?}"
            );
            return [has_room && has_time, false];
        };

        // In time, once the last verdict from before the outage has come.
        let start = during.start.max(silent.start) + 0.01;
        let mut is_tested = false;
        for (write, (got, took)) in each().filter(|(write, _)| write.at >= start) {
            let due = self.detection();
            if due < self.caller_timeout - 1.0 && write.at + due < during.end {
                let expected = [Got::Admitted, Got::Refused][write.rule];
                assert!(
                    got == expected && took <= due,
                    "not in time: {write:?} got {got:?} after {took} in {self:?}"
                );
                is_tested = true;
            }
        }
        [false, is_tested]
    }
}

async fn ask(
    proxy: &Replicas<Arc<SimulatedWebhook>>,
    write: Write,
    (rules, review): &([Rule; 2], Review),
    caller_timeout: Duration,
    shares: u64,
) -> Got {
    let path = ["/a", "/b", "/c"][write.path];
    let head = http::Request::post(path).extension(write.review).body(()).unwrap().into_parts().0;
    let (buffers, stop, rule) = (Arc::default(), CancellationToken::new(), &rules[write.rule]);
    let outgoing = Outgoing {
        head: &head,
        body: review.body(),
        review: Some(review),
        buffers: &buffers,
        limits: Default::default(),
        stop: &stop,
    };
    let claim = Claim {
        share: shares + write.rule as u64,
        peer: Default::default(),
        ceiling: 256,
        has_rules: true,
        is_limited: true,
        connections: 4096,
    };
    let terms = Terms {
        rule: Some(rule),
        rules,
        shadow_timeout: None,
        arrived: Instant::now(),
        caller_timeout,
        claim,
        is_recheck: false,
    };
    let asked = proxy.ask(outgoing, &terms).await;
    let Err(failed) = asked.called else { return Got::Verdict };
    let subject = Subject { review, path, namespace_labels: None, not_parsed: None };
    let (outcome, state) = (
        Outcome::failed(failed.failure.cause(), failed.evidence),
        StateView { is_outage: asked.is_outage, ..StateView::FRESH },
    );
    let verdict = decide(Some(Selected { rule, doubt: None }), &subject, outcome, state)
        .decision
        .and_then(|it| it.verdict);
    verdict
        .map_or(Got::Nothing, |verdict| if verdict.allowed { Got::Admitted } else { Got::Refused })
}

#[test]
fn busy_is_not_down_a_healthy_webhook_is_left_alone_and_an_outage_is_answered_in_time() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (first, count) = (setting("SEED", 0), setting("SIMULATIONS", 150));
    let results = (first..first + count)
        .map(|seed| std::panic::catch_unwind(|| Arc::new(Setup::generate(seed)).check()));
    let passed = Vec::from_iter(results.flatten());
    let tested = [0, 1].map(|promise| passed.iter().filter(|it| it[promise]).count());
    println!(
        "figure: {} of {count} cases pass; every write had to get its verdict, or its fallback in time, in {tested:?}",
        passed.len()
    );
    assert!(passed.len() as u64 == count && (count < 100 || !tested.contains(&0)));
}

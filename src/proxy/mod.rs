//! The path of a request, as a stack of tower layers, and the state that those layers own.

mod blame;
mod breaker;
mod call;
mod confirm;
mod deadline;
mod fallback;
mod intake;
mod layer;
mod observe;
mod overrides;
mod parser_thread;
mod reach;
mod recheck;
mod respond;
mod retry;
mod shed;
mod snapshot;
mod state;
mod status;

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tower::{ServiceBuilder, service_fn};

use self::call::Call;
use self::confirm::Confirmer;
use self::deadline::Stoppable;
use self::fallback::Ledger;
use self::layer::{Next, layer};
use self::overrides::Overrides;
use self::parser_thread::ParserThread;
use self::recheck::{Rechecks, Worker};
use self::shed::Queue;
pub(crate) use self::snapshot::{ConfigFile, Snapshot};
use self::state::{Breakers, Budgets, Failures, Gate, HangDetector, HealthByPath};
use crate::audit::{NOTICES, Profile};
use crate::net::buffer::Buffers;
use crate::net::drain::Drain;
use crate::net::server::Handler;
use crate::telemetry::metrics::METRICS;
use crate::upstream::{Called, Outgoing};

/// Owns what outlives a reload, and hands each layer its own part. No layer sees this type.
pub(crate) struct Proxy {
    snapshot: Arc<ArcSwap<Snapshot>>,
    buffers: Arc<Buffers>,
    gate: Arc<Gate>,
    breakers: Arc<Breakers>,
    budgets: Arc<Budgets>,
    rechecks: Arc<Rechecks>,
    failures: Arc<Failures>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) overrides: Overrides,
}

impl Proxy {
    pub(crate) fn new(snapshot: Snapshot) -> Self {
        NOTICES.switch(snapshot.config.record.events.0);
        let (buffers, overrides) = (Arc::<Buffers>::default(), Overrides::new(snapshot));
        Self {
            snapshot: overrides.in_force.clone(),
            overrides,
            failures: Arc::default(),
            rechecks: Arc::new(Rechecks::new(buffers.clone())),
            buffers,
            gate: Arc::default(),
            breakers: Arc::default(),
            budgets: Arc::default(),
            profile: Arc::default(),
        }
    }

    /// The whole stack, outermost first. `descriptors` is the process's file descriptor limit.
    pub(crate) fn stack(&self, drain: &Arc<Drain>, descriptors: usize) -> impl Handler + use<> {
        let (buffers, parser, hangs) =
            (self.buffers.clone(), ParserThread::default(), Arc::<HangDetector>::default());
        let ledger = Arc::new(Ledger {
            budgets: self.budgets.clone(),
            rechecks: self.rechecks.clone(),
            profile: self.profile.clone(),
            failures: self.failures.clone(),
        });
        let confirmer = Arc::new(Confirmer {
            paths: HealthByPath::default(),
            breakers: self.breakers.clone(),
            buffers: buffers.clone(),
            shutdown: drain.cut.clone(),
        });
        let queue = Arc::new(Queue {
            gate: self.gate.clone(),
            hangs: hangs.clone(),
            buffers: buffers.clone(),
            descriptors,
        });
        ServiceBuilder::new()
            // Sees every request and response, so the drain misses none and a panic drops none.
            .layer(layer!(observe::observe, (drain.clone(), self.snapshot.clone())))
            // Reads the body and finds the rule, which all that follows depends on.
            .layer(layer!(
                intake::intake,
                (self.snapshot.clone(), self.buffers.clone(), parser.clone())
            ))
            // The one place where a failure becomes a response.
            .layer(layer!(fallback::fallback, (ledger.clone(), parser.clone())))
            // Outside the breaker, so that it also sees the calls that an open breaker fails at
            // once.
            .layer(layer!(reach::reach, ()))
            // Outside the deadline, so that it counts timeouts and spares callers the wait.
            .layer(layer!(breaker::breaker, self.breakers.clone()))
            // Inside the breaker, which must not count a failure that is no outage.
            .layer(layer!(confirm::confirm, confirmer.clone()))
            // Outside the deadline and the queue, so that a wait holds no slot.
            .layer(layer!(retry::retry, drain.cut.clone()))
            // Outside the deadline, since it needs to know whether the rule's or the caller's time
            // ran out.
            .layer(layer!(blame::blame, hangs.clone()))
            // Outside the queue, because time spent there is the caller's time too.
            .layer(layer!(deadline::deadline, drain.cut.clone()))
            .layer(layer!(shed::shed, queue.clone()))
            .service(service_fn(move |attempt| upstream(buffers.clone(), attempt)))
    }

    pub(crate) fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// The snapshot as it was loaded, without any override.
    pub(crate) fn loaded(&self) -> Arc<Snapshot> {
        self.overrides.loaded()
    }

    /// Puts `next` in force. Only unchanged rules keep their breakers.
    pub(crate) fn replace(&self, next: Snapshot) {
        let next = Arc::new(next);
        let previous = self.loaded();
        self.overrides.load(next.clone());
        NOTICES.switch(next.config.record.events.0);
        if !Arc::ptr_eq(&previous.upstream, &next.upstream) {
            previous.upstream.retired.cancel();
        }
        if previous.config.rules != next.config.rules {
            self.profile.forget_rules();
        }
        let unchanged = |name: &str| previous.rule(name) == next.rule(name);
        self.breakers.retain_rules(unchanged);
        for rule in previous.config.rules.iter().filter(|rule| !unchanged(&rule.name)) {
            let _ = METRICS.breaker_open.remove_label_values(&[&rule.name]);
        }
    }

    /// Works through the rechecks for as long as it is polled.
    pub(crate) async fn run_rechecks(&self) {
        let Self { snapshot, gate, breakers, budgets, rechecks, failures, .. } = self;
        Worker { snapshot, gate, breakers, budgets, rechecks, failures }.run().await;
    }

    /// Uses the rest of the drain, until `by`, to finish pending rechecks and then Events. Ends
    /// early if they cannot be done, and logs each review that will never be rechecked.
    pub(crate) async fn finish_records(&self, by: Instant, cut: &CancellationToken) {
        let finish = async {
            self.rechecks.hurry(by).await;
            NOTICES.hurry().await;
        };
        let _ = timeout_at(by, cut.run_until_cancelled(finish)).await;
        self.rechecks.abandon();
        NOTICES.switch(false);
    }
}

async fn upstream(buffers: Arc<Buffers>, Stoppable { call, stop }: Stoppable) -> Called {
    let sent = Instant::now();
    let outgoing = Outgoing {
        head: &call.head,
        body: &call.body,
        review: call.review.as_ref(),
        internal_error_is_failure: call.internal_error_is_failure(),
        buffers: &buffers,
        limits: call.snapshot.config.limits,
        stop: &stop,
    };
    let called = call.snapshot.upstream.send(outgoing).await;
    if called.as_ref().err().is_none_or(|failed| failed.reply.is_some()) {
        METRICS.upstream_duration.observe(sent.elapsed().as_secs_f64());
    }
    called
}

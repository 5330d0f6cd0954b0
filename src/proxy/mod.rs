//! The path of a request, as a stack of tower layers, and the state that those layers own.

mod call;
mod drills;
mod fallback;
mod intake;
mod layer;
mod observe;
mod overrides;
mod parser_thread;
mod recheck;
mod respond;
mod snapshot;
mod state;
mod status;

use std::convert::Infallible;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tower::{ServiceBuilder, service_fn};

use self::call::Call;
use self::drills::Drills;
use self::fallback::Ledger;
use self::layer::layer;
use self::overrides::Overrides;
use self::parser_thread::ParserThread;
use self::recheck::{Rechecks, Worker};
pub(crate) use self::snapshot::{ConfigFile, Snapshot};
use self::state::Budgets;
use crate::audit::{KUBE_EVENTS, Profile};
use crate::net::buffer::Buffers;
use crate::net::drain::Drain;
use crate::net::handler::Handler;

/// Owns what outlives a reload, and hands each layer its own part. No layer sees this type.
pub(crate) struct Proxy {
    snapshot: Arc<ArcSwap<Snapshot>>,
    buffers: Arc<Buffers>,
    budgets: Arc<Budgets>,
    rechecks: Arc<Rechecks>,
    pub(crate) profile: Arc<Profile>,
    pub(crate) overrides: Overrides,
    pub(crate) drills: Arc<Drills>,
}

impl Proxy {
    pub(crate) fn new(snapshot: Snapshot) -> Self {
        KUBE_EVENTS.switch(snapshot.config.record.events.0);
        let (buffers, overrides) = (Arc::<Buffers>::default(), Overrides::new(snapshot));
        Self {
            snapshot: overrides.in_force.clone(),
            overrides,
            rechecks: Arc::new(Rechecks::new(buffers.clone())),
            buffers,
            budgets: Arc::default(),
            profile: Arc::default(),
            drills: Arc::default(),
        }
    }

    /// The whole stack, outermost first. `descriptors` is the process's file descriptor limit.
    pub(crate) fn stack(&self, drain: &Arc<Drain>, descriptors: usize) -> impl Handler + use<> {
        let parser = ParserThread::default();
        let ledger = Arc::new(Ledger {
            budgets: self.budgets.clone(),
            rechecks: self.rechecks.clone(),
            profile: self.profile.clone(),
            drills: self.drills.clone(),
        });
        let shared = Arc::new((self.buffers.clone(), drain.cut.clone()));
        let upstream = service_fn(move |call: Arc<Call>| {
            let shared = shared.clone();
            async move { Ok::<_, Infallible>(call.send(&shared.0, &shared.1, descriptors).await) }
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
            .service(upstream)
    }

    pub(crate) fn snapshot(&self) -> Guard<Arc<Snapshot>> {
        self.snapshot.load()
    }

    /// The snapshot as it was loaded, without any override.
    pub(crate) fn loaded(&self) -> Arc<Snapshot> {
        self.overrides.loaded()
    }

    /// Puts `next` in force.
    pub(crate) fn replace(&self, next: Snapshot) {
        let next = Arc::new(next);
        let previous = self.loaded();
        self.overrides.load(next.clone());
        KUBE_EVENTS.switch(next.config.record.events.0);
        if previous.config.rules != next.config.rules {
            self.profile.forget_rules();
        }
    }

    /// Works through the rechecks for as long as it is polled.
    pub(crate) async fn run_rechecks(&self) {
        Worker { snapshot: &self.snapshot, rechecks: &self.rechecks }.run().await;
    }

    /// Uses the rest of the drain, until `by`, to finish pending rechecks and then Events. Ends
    /// early if they cannot be done, and logs each review that will never be rechecked.
    pub(crate) async fn finish_records(&self, by: Instant, cut: &CancellationToken) {
        let finish = async {
            self.rechecks.hurry(by).await;
            KUBE_EVENTS.hurry().await;
        };
        let _ = timeout_at(by, cut.run_until_cancelled(finish)).await;
        self.rechecks.abandon();
        KUBE_EVENTS.switch(false);
    }
}

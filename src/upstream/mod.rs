//! Calls the webhook's replicas, and knows whether they are in an outage. Each answer is judged
//! once, where it is read.

mod attempt;
mod call;
mod callers;
mod clock;
mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod damage;
mod dial;
mod endpoint;
mod failure;
pub(crate) mod headers;
mod health;
mod limit;
mod path;
mod presence;
mod probe;
mod probe_choice;
mod prober;
mod queue;
mod race;
mod rank;
mod replicas;
mod retry;
mod roster;
#[cfg(test)]
mod simulation;
mod stream;
mod terms;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{AbortHandle, abortable};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use self::call::Transport;
pub(crate) use self::call::{Answered, Asked, Called, Outgoing};
use self::endpoint::Endpoint;
#[cfg(test)]
pub(crate) use self::failure::Stage;
pub(crate) use self::failure::{Failed, Failure, Reply};
pub(crate) use self::path::Trouble;
use self::presence::summary::Summary;
pub(crate) use self::presence::summary::WebhookState;
pub(crate) use self::queue::{Claim, Load};
use self::replicas::Replicas;
use self::roster::Roster;
pub(crate) use self::roster::Tls;
pub(crate) use self::terms::Terms;
use crate::cluster::pods::{PodOnNode, Pods};
use crate::config;
use crate::telemetry::metrics::METRICS;

/// There is one for the life of the process. A reload only changes its list of replicas.
pub(crate) struct Upstream {
    replicas: Replicas<Endpoint>,
    roster: Mutex<Roster>,
    pub(crate) summary: Summary,
    /// Told when the list changes, or the presence of a replica in it.
    changed: Arc<Notify>,
}

impl Upstream {
    pub(crate) fn new(config: &config::Upstream) -> Self {
        for why in race::Why::ALL {
            METRICS.extra_attempts.with_label_values(&[why.as_str()]);
        }
        let roster = Mutex::new(Roster::new(config.clone()));
        Self {
            replicas: Replicas::new(),
            roster,
            summary: Summary::default(),
            changed: Arc::default(),
        }
    }

    /// `namespace` is the pod's own.
    pub(crate) fn configure(&self, config: &config::Upstream, tls: Tls, namespace: &str) {
        self.change(|roster| roster.configure(config, tls, namespace));
    }

    pub(crate) fn set_pods(&self, pods: Pods) {
        if self.roster.lock().pods.as_ref() != Some(&pods) {
            self.change(|roster| roster.pods = Some(pods));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Roster)) {
        let mut roster = self.roster.lock();
        roster.note_reached(&self.replicas.list.load());
        change(&mut roster);
        self.replicas.list.store(roster.list(&self.replicas.list.load(), &self.changed).into());
        drop(roster);
        self.summarise();
        self.changed.notify_one();
    }

    /// `outgoing.stop` is the proxy's shutdown.
    pub(crate) async fn send(&self, outgoing: Outgoing<'_>, terms: &Terms<'_>) -> Asked {
        let asked = match outgoing.review {
            Some(_) => self.replicas.ask(outgoing, terms).await,
            None => {
                Asked { called: Box::pin(self.forward(outgoing, terms)).await, is_outage: false }
            }
        };
        // So that the answer to this very call can send its caller away.
        if asked.called.as_ref().is_err_and(|failed| failed.failure.is_undelivered()) {
            self.summarise();
        }
        asked
    }

    /// Anything but a review must not be sent twice. It goes to the first replica that takes it.
    async fn forward(&self, outgoing: Outgoing<'_>, terms: &Terms<'_>) -> Called {
        let list = self.replicas.list.load_full();
        let mut order = list.replicas.clone();
        order.rotate_left(fastrand::usize(..list.replicas.len().max(1)));
        order.sort_by_cached_key(|it| {
            (
                !it.transport.standing().is_present(),
                list.spares.contains(&it.id),
                list.local != Some(it.id),
            )
        });
        let mut called = Err(Failure::NoReadyPod.unsent());
        for replica in order.iter().take(3) {
            called = match self.replicas.slot(replica, 0, outgoing, terms).await {
                Ok(mut place) => attempt::send(replica, &mut place, outgoing).await,
                Err(failure) => Err(failure.unsent()),
            };
            if !called.as_ref().is_err_and(|failed| failed.failure.is_undelivered()) {
                break;
            }
        }
        called.map_err(|it| {
            if matches!(it.failure, Failure::Stopped(_)) {
                it.because(Failure::Shutdown)
            } else {
                it
            }
        })
    }

    /// Keeps health and presence current for as long as it is polled.
    pub(crate) async fn follow(&self) {
        let relist = || self.change(|_| ());
        let presence = async {
            let (mut followed, mut following) = (HashMap::new(), FuturesUnordered::new());
            loop {
                // A task for each one's presence, and another for each watched pod's node.
                let list = self.replicas.list.load_full();
                let nodes = list.watched.iter().map(|(it, pod)| ((it.id, Some(pod.clone())), it));
                let wanted = HashMap::<_, _>::from_iter(
                    list.all().map(|it| ((it.id, None), it)).chain(nodes),
                );
                let gone = followed.extract_if(|key, _| !wanted.contains_key(key));
                gone.for_each(|(_, handle): (_, AbortHandle)| handle.abort());
                for ((id, pod), replica) in wanted {
                    followed.entry((id, pod.clone())).or_insert_with(|| {
                        let (replica, relist) = (replica.clone(), &relist);
                        let (follow, handle) = abortable(async move {
                            let endpoint = &replica.transport;
                            match pod {
                                None => endpoint.presence.follow(endpoint).await,
                                Some(pod) => endpoint.presence.watch_node(pod, relist).await,
                            }
                        });
                        following.push(follow);
                        handle
                    });
                }
                self.summarise();
                tokio::select! {
                    Some(_) = following.next() => {}
                    () = self.changed.notified() => {}
                }
            }
        };
        tokio::join!(self.replicas.run_probes(), presence);
    }

    fn summarise(&self) {
        let roster = self.roster.lock();
        self.summary.refresh(&self.replicas.list.load(), roster.unlisted());
    }

    /// Closes pooled connections that are stale or dead.
    pub(crate) fn prune_idle(&self) {
        self.replicas
            .list
            .load()
            .replicas
            .iter()
            .for_each(|replica| replica.transport.prune_idle());
    }

    /// Over all replicas.
    pub(crate) fn load(&self) -> Load {
        let list = self.replicas.list.load();
        list.replicas.iter().map(|it| it.queue.load()).fold(Load::default(), |a, b| Load {
            in_flight: a.in_flight + b.in_flight,
            waiting: a.waiting + b.waiting,
        })
    }

    /// How many replicas are there and failing on no path, and how many are not.
    pub(crate) fn count_replicas(&self) -> (usize, usize) {
        let (list, paths) = (self.replicas.list.load(), self.replicas.paths.all());
        let is_failing = |id| {
            paths.iter().any(|path| {
                matches!(path.state.lock().health.state(id), health::State::Failing { .. })
            })
        };
        let healthy = list.present().filter(|replica| !is_failing(replica.id)).count();
        (healthy, list.replicas.len() - healthy)
    }

    /// The pods whose nodes this proxy takes for lost.
    pub(crate) fn lost(&self) -> Vec<PodOnNode> {
        let list = self.replicas.list.load();
        list.watched
            .iter()
            .filter(|(it, _)| it.transport.presence.is_lost())
            .map(|(_, pod)| pod.clone())
            .collect()
    }

    /// Whether `path` has been in an outage at any time since `start`.
    pub(crate) fn had_outage(&self, path: &str, start: Instant) -> bool {
        let (path, now) = (self.replicas.paths.of(path), self.replicas.clock.now());
        let state = path.state.lock();
        let assessment = self.replicas.list.load().assessment(&state.health, Duration::ZERO, now);
        matches!(assessment, replicas::Assessment::Outage(_))
            || state.outage_at.is_some_and(|at| at + start.elapsed() >= now)
    }

    /// The rules that are answering at once on some path.
    pub(crate) fn open_breakers(&self) -> Vec<String> {
        let open = |path: Arc<path::Path>| Some(path.state.lock().outage.as_ref()?.open.clone());
        self.replicas.paths.all().into_iter().filter_map(open).flatten().collect()
    }

    /// By path.
    pub(crate) fn troubles(&self) -> Vec<(String, Trouble)> {
        let trouble = |path: Arc<path::Path>| {
            Some((path.name.clone(), path.state.lock().trouble.clone().filter(Trouble::is_recent)?))
        };
        let mut troubles: Vec<_> =
            self.replicas.paths.all().into_iter().filter_map(trouble).collect();
        troubles.sort_by(|a, b| a.0.cmp(&b.0));
        troubles
    }
}

//! Puts admitted reviews to the webhook again, as dry runs, once it is back.

mod path_queue;
mod pending;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use self::path_queue::PathQueue;
use self::pending::Pending;
use super::snapshot::Snapshot;
use crate::admission::{Answer, Review, Verdict};
use crate::audit::{self, Context, Event, Rechecked, Record};
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::net::drain::until;
use crate::net::peer::{Holdings, Peer};
use crate::upstream::{Load, Outgoing, Terms};

const MAX_REVIEWS: usize = 4096;
const PATHS_AT_ONCE: usize = 8;
/// Between looks at a webhook that live calls keep busy.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(250);

pub(super) struct Rechecks {
    queue: Mutex<Backlog>,
    changed: Notify,
    judging: tokio::sync::Mutex<()>,
    buffers: Arc<Buffers>,
}

#[derive(Default)]
struct Backlog {
    /// By path.
    paths: BTreeMap<String, PathQueue>,
    reviews: usize,
    bytes: usize,
    hurry: bool,
}

impl Backlog {
    /// Whether `new` fits, if need be in place of the newest of an origin that has far more.
    fn make_room(&mut self, new: &Pending, most_bytes: usize) -> bool {
        while self.reviews >= MAX_REVIEWS || self.bytes + new.admitted.size() > most_bytes {
            let weight = |it: &Pending| it.admitted.size().max(most_bytes / MAX_REVIEWS);
            let all = self.paths.values().flat_map(|queue| &queue.entries).chain([new]);
            let held = Holdings::from_iter(all.map(|it| (it.admitted.origin, weight(it))));
            let Some(dropped) = (held.displaced_by(new.admitted.origin))
                .and_then(|origin| self.paths.values_mut().find_map(|it| it.take_newest(origin)))
            else {
                return false;
            };
            (self.reviews, self.bytes) = (self.reviews - 1, self.bytes - dropped.admitted.size());
            self.paths.retain(|_, queue| !queue.entries.is_empty());
            dropped.give_up("the queue is full");
        }
        true
    }
}

impl Rechecks {
    pub(super) fn new(buffers: Arc<Buffers>) -> Self {
        Self {
            queue: Mutex::default(),
            changed: Notify::new(),
            judging: Default::default(),
            buffers,
        }
    }

    /// `given` is the verdict that admitted it. The queue may take a quarter of `limits.bufferBytes`.
    pub(super) fn add(&self, context: Context, given: &Verdict, limits: Limits) {
        let Context { review, head, rule: Some(rule), .. } = context else { return };
        let give_up = |why| {
            let (record, result) = (&Record::of(&context), Rechecked::Dropped);
            audit::record(Event::Recheck {
                rule: &rule.name,
                record,
                review,
                result,
                note: Some(why),
            });
        };
        let Some(dry_run) = review.to_dry_run() else {
            return give_up("the review cannot be made a dry run");
        };
        let mut body = self.buffers.collector(Peer::PROXY, limits, dry_run.len() as u64);
        let dry_run = body.push(dry_run.into()).ok().and_then(|()| Review::read(&body.finish()));
        let pending = dry_run.map(|dry_run| Pending::new(context, rule, given, dry_run));
        let mut queue = self.queue.lock();
        let most_bytes = limits.buffer_bytes.0 / 4;
        let Some(pending) = pending.filter(|it| queue.make_room(it, most_bytes)) else {
            return give_up("the queue is full");
        };
        queue.bytes += pending.admitted.size();
        queue.reviews += 1;
        queue
            .paths
            .entry(head.uri.path().into())
            .or_insert_with(PathQueue::new)
            .entries
            .push_back(pending);
        self.changed.notify_one();
    }

    /// How many wait, by their rule.
    pub(super) fn pending(&self) -> HashMap<String, usize> {
        let mut counts = HashMap::new();
        for pending in self.queue.lock().paths.values().flat_map(|queue| &queue.entries) {
            *counts.entry(pending.admitted.rule.clone()).or_default() += 1;
        }
        counts
    }

    /// Works without pauses, and returns once no more can be done `by` then. A path that fails is
    /// not waited for, since a drain is often the cure for a hung webhook.
    pub(super) async fn hurry(&self, by: Instant) {
        let start = Instant::now();
        self.queue.lock().hurry = true;
        self.changed.notify_one();
        until(|| {
            !self.queue.lock().paths.values().any(|queue| queue.is_worth_waiting_for(start, by))
        })
        .await;
    }

    pub(super) fn abandon(&self) {
        let queue = std::mem::take(&mut *self.queue.lock());
        queue
            .paths
            .values()
            .flat_map(|queue| &queue.entries)
            .for_each(|it| it.give_up("the proxy shut down"));
    }

    /// The review that has been due the longest, or else when one will be.
    fn begin(&self) -> Result<Pending, Option<Instant>> {
        let Backlog { paths, hurry, .. } = &mut *self.queue.lock();
        let dues = paths.values_mut().filter_map(|queue| Some((queue.due(*hurry)?, queue)));
        let (due, queue) = dues.min_by_key(|(due, _)| *due).ok_or(None)?;
        (due <= Instant::now()).then(|| queue.begin()).flatten().ok_or(Some(due))
    }

    fn end(
        &self,
        path: &str,
        asked: Instant,
        answer: Option<(Verdict, Rechecked)>,
        warm_up: Duration,
    ) {
        let Backlog { paths, reviews, bytes, .. } = &mut *self.queue.lock();
        if let Some(done) = paths.get_mut(path).and_then(|queue| queue.end(asked, answer, warm_up))
        {
            (*reviews, *bytes) = (*reviews - 1, *bytes - done.admitted.size());
            paths.retain(|_, queue| !queue.entries.is_empty());
        }
    }
}

/// Asks about one review at a time on each path, when the webhook has room.
pub(super) struct Worker<'a> {
    pub(super) rechecks: &'a Rechecks,
    pub(super) snapshot: &'a ArcSwap<Snapshot>,
}

impl Worker<'_> {
    pub(super) async fn run(&self) {
        let mut asking = FuturesUnordered::new();
        loop {
            let Load { in_flight, waiting } = self.snapshot.load().upstream.load();
            let is_busy =
                waiting > 0 || in_flight > self.snapshot.load().config.upstream.max_in_flight.0 / 2;
            let next = match is_busy || asking.len() >= PATHS_AT_ONCE {
                true => Err(Some(Instant::now() + WAIT_FOR_ROOM)),
                false => self.rechecks.begin(),
            };
            match next {
                Ok(pending) => asking.push(self.recheck(pending)),
                Err(due) => tokio::select! {
                    Some(()) = asking.next() => {}
                    () = self.rechecks.changed.notified(), if !is_busy => {}
                    () = sleep_until(due.unwrap_or(Instant::now())), if due.is_some() => {}
                },
            }
        }
    }

    async fn recheck(&self, pending: Pending) {
        let (snapshot, admitted) = (self.snapshot.load_full(), pending.admitted.clone());
        let (asked, path) = (Instant::now(), pending.admitted.head.uri.path());
        let mut answer = None;
        if let Some(verdict) = self.ask(&snapshot, &pending).await {
            // One at a time, since each may build trees of 16 MiB.
            let _turn = self.rechecks.judging.lock().await;
            answer = spawn_blocking(move || (verdict.clone(), admitted.judge(&verdict))).await.ok();
        }
        self.rechecks.end(path, asked, answer, snapshot.config.upstream.warm_up.0);
    }

    async fn ask(
        &self,
        snapshot: &Snapshot,
        Pending { admitted, timeout: allowed, .. }: &Pending,
    ) -> Option<Verdict> {
        let outgoing = Outgoing {
            head: &admitted.head,
            body: admitted.review.body(),
            review: Some(&admitted.review),
            buffers: &self.rechecks.buffers,
            limits: snapshot.config.limits,
            // No failure of a recheck admits anything, so what it had read may be dropped.
            stop: &CancellationToken::new(),
        };
        let terms = Terms {
            rule: snapshot.rule(&admitted.rule),
            rules: &snapshot.config.rules,
            shadow_timeout: None,
            arrived: Instant::now(),
            caller_timeout: *allowed,
            claim: snapshot.claim(usize::MAX >> 8),
            is_recheck: true,
        };
        match timeout(*allowed, snapshot.upstream.send(outgoing, &terms))
            .await
            .ok()?
            .called
            .ok()?
            .answer?
        {
            Answer::Verdict(verdict) => Some(verdict),
            Answer::Again | Answer::TooLarge => None,
        }
    }
}

//! Puts admitted reviews to the webhook again, as dry runs, once it is back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Snapshot;
use super::state::{Breakers, Budgets, Gate};
use crate::admission::{Answer, Review, Verdict};
use crate::audit::{self, Context, Event, Rechecked, Record};
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::policy::{Cause, Health, Rule};
use crate::upstream::{Outgoing, headers};

const MOST_REVIEWS: usize = 4096;
/// One at a time, with at least this gap, and at least as long a gap as the last one took.
const GAP: Duration = Duration::from_millis(20);
const GAP_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A review is given up on after failing this often while rechecks on its path were succeeding,
/// or after waiting this long.
const MOST_STRIKES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Rechecks {
    queue: Mutex<Queue>,
    added: Notify,
    buffers: Arc<Buffers>,
}

#[derive(Default)]
struct Queue {
    /// The one being asked about stays at the front, so that a shutdown still finds it.
    entries: VecDeque<(Pending, Review)>,
    bytes: usize,
}

/// All about an admitted review but its body.
#[derive(Clone)]
struct Pending {
    record: Record,
    rule: String,
    head: http::request::Parts,
    /// Starts at the rule's timeout and doubles, up to the original caller's.
    timeout: Duration,
    caller_timeout: Duration,
    /// The patch that the object got.
    patch: Vec<u8>,
    internal_error_is_failure: bool,
    admitted: Instant,
    /// It has failed since the last success on its path.
    failed: bool,
    strikes: u32,
}

impl Pending {
    fn new(context: Context, rule: &Rule, given: &Verdict) -> Self {
        let Context { review, head, caller_timeout, .. } = context;
        let timeout = rule.timeout().unwrap_or(caller_timeout);
        Self {
            record: Record::of(review, head),
            rule: rule.name.clone(),
            head: headers::for_replay(head),
            timeout,
            caller_timeout: caller_timeout.max(timeout),
            patch: given.patch.clone(),
            internal_error_is_failure: rule.fallback.covers(Cause::InternalError),
            admitted: Instant::now(),
            failed: false,
            strikes: 0,
        }
    }

    fn size(&self, review: &Review) -> usize {
        let headers =
            self.head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        1024 + review.body().len()
            + self.patch.len()
            + self.head.uri.to_string().len()
            + headers.sum::<usize>()
    }

    fn report(&self, review: &Review, verdict: &Verdict) {
        let (result, note) = match verdict {
            // Webhooks quote the values that they refuse.
            Verdict { allowed: false, .. } if review.request.is_for_core("secrets") => {
                (Rechecked::Denied, Some("(withheld: it may quote the Secret)"))
            }
            Verdict { allowed: false, message, .. } => (Rechecked::Denied, Some(message.as_str())),
            Verdict { patch, .. } if patch.is_empty() || *patch == self.patch => {
                (Rechecked::Allowed, None)
            }
            _ => (Rechecked::Mutated, None),
        };
        audit::record(Event::Recheck { rule: &self.rule, record: &self.record, result, note });
    }

    fn give_up(&self, reason: &str) {
        let (result, note) = (Rechecked::Dropped, Some(reason));
        audit::record(Event::Recheck { rule: &self.rule, record: &self.record, result, note });
    }
}

impl Rechecks {
    pub(super) fn new(buffers: Arc<Buffers>) -> Self {
        Self { queue: Mutex::default(), added: Notify::new(), buffers }
    }

    /// `given` is the verdict that admitted it. The queue may take a quarter of `limits.bufferBytes`.
    pub(super) fn add(&self, context: Context, given: &Verdict, limits: Limits) {
        let Context { review, rule: Some(rule), .. } = context else { return };
        let pending = Pending::new(context, rule, given);
        let Some(dry_run) = review.to_dry_run() else {
            return pending.give_up("the review cannot be made a dry run");
        };
        let mut body = self.buffers.collector(limits, dry_run.len() as u64);
        let review = body.push(dry_run.into()).ok().and_then(|()| Review::read(&body.finish()));
        let mut queue = self.queue.lock();
        let fits = |review: &Review| {
            queue.entries.len() < MOST_REVIEWS
                && queue.bytes + pending.size(review) <= limits.buffer_bytes.0 / 4
        };
        let Some(review) = review.filter(fits) else { return pending.give_up("the queue is full") };
        queue.bytes += pending.size(&review);
        queue.entries.push_back((pending, review));
        self.added.notify_one();
    }

    pub(super) fn len(&self) -> usize {
        self.queue.lock().entries.len()
    }

    pub(super) fn abandon(&self) {
        let queue = std::mem::take(&mut *self.queue.lock());
        queue.entries.iter().for_each(|(pending, _)| pending.give_up("the proxy shut down"));
    }

    /// Takes the front entry off, and puts it at the back if it is worth another try.
    fn settle(&self, verdict: Option<&Verdict>) {
        let mut queue = self.queue.lock();
        let Some((mut pending, review)) = queue.entries.pop_front() else { return };
        match verdict {
            Some(verdict) => {
                pending.report(&review, verdict);
                for (other, _) in queue
                    .entries
                    .iter_mut()
                    .filter(|(other, _)| other.head.uri.path() == pending.head.uri.path())
                {
                    other.strikes += u32::from(std::mem::take(&mut other.failed));
                }
            }
            None if pending.admitted.elapsed() >= LONGEST_WAIT => {
                pending.give_up("the webhook gave no verdict on it for a day")
            }
            None if pending.strikes >= MOST_STRIKES => {
                pending.give_up("the webhook answers others, but not this review")
            }
            None => {
                pending.failed = true;
                pending.timeout = (pending.timeout * 2).min(pending.caller_timeout);
                return queue.entries.push_back((pending, review));
            }
        }
        queue.bytes -= pending.size(&review);
    }
}

/// Asks about one review at a time, when the webhook has room.
pub(super) struct Worker<'a> {
    pub(super) rechecks: &'a Rechecks,
    pub(super) snapshot: &'a ArcSwap<Snapshot>,
    pub(super) gate: &'a Gate,
    /// A recheck's verdict shows that the webhook is back, as any verdict does.
    pub(super) breakers: &'a Breakers,
    pub(super) budgets: &'a Budgets,
}

impl Worker<'_> {
    pub(super) async fn run(&self) {
        loop {
            let front = (self.rechecks.queue.lock().entries.front())
                .map(|(pending, review)| (pending.clone(), review.body().clone()));
            let Some((pending, body)) = front else {
                self.rechecks.added.notified().await;
                // The webhook has only just failed.
                sleep(GAP_AFTER_FAILURE).await;
                continue;
            };
            let snapshot = self.snapshot.load_full();
            let (in_flight, waiting) = self.gate.load();
            if waiting > 0 || in_flight > snapshot.config.upstream.max_in_flight.0 / 2 {
                sleep(GAP_AFTER_FAILURE / 4).await;
                continue;
            }
            let (started, path) = (Instant::now(), pending.head.uri.path());
            let verdict = self.ask(&snapshot, &pending, &body).await;
            if let Some(verdict) = &verdict {
                self.breakers.close(path);
                // A recheck gets more time than a live review. An answer that only it could wait
                // for does not end the outage.
                let in_time =
                    |rule: &&Rule| rule.timeout().is_none_or(|it| started.elapsed() <= it);
                if let Some(rule) = snapshot
                    .rule(&pending.rule)
                    .filter(|rule| in_time(rule) && !verdict.is_internal_error())
                {
                    self.budgets.note(rule, path, Health::Answering);
                    self.budgets.note_verdict(path);
                }
            }
            self.rechecks.settle(verdict.as_ref());
            sleep(if verdict.is_some() { GAP.max(started.elapsed()) } else { GAP_AFTER_FAILURE })
                .await;
        }
    }

    async fn ask(&self, snapshot: &Snapshot, pending: &Pending, body: &Bytes) -> Option<Verdict> {
        let outgoing = Outgoing {
            head: &pending.head,
            body,
            review: Some(&Review::read(body)?),
            internal_error_is_failure: pending.internal_error_is_failure,
            buffers: &self.rechecks.buffers,
            limits: snapshot.config.limits,
            // No failure of a recheck admits anything, so what it had read may be dropped.
            stop: &CancellationToken::new(),
        };
        match timeout(pending.timeout, snapshot.upstream.send(outgoing)).await.ok()?.ok()?.answer? {
            Answer::Verdict(verdict) => Some(verdict)
                .filter(|v| !(v.is_internal_error() && pending.internal_error_is_failure)),
            Answer::Again | Answer::TooLarge => None,
        }
    }
}

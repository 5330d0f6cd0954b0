//! Puts admitted reviews to the webhook again, as dry runs, once it is back.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::header::CONTENT_LENGTH;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::admission::{Answer, Review, Verdict};
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::policy::{Cause, Rule};
use crate::proxy::Record;
use crate::runtime::Runtime;
use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;
use crate::upstream::Outgoing;

const MOST_REVIEWS: usize = 4096;
/// One at a time, with at least this gap, and at least as long a gap as the last one took.
const GAP: Duration = Duration::from_millis(20);
const GAP_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A review is given up on after failing this often while rechecks on its path were succeeding,
/// or after waiting this long.
const MOST_STRIKES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(crate) struct Rechecks {
    queue: Mutex<Queue>,
    added: Notify,
}

#[derive(Default)]
struct Queue {
    /// The one being asked about stays at the front, so that a shutdown still finds it.
    entries: VecDeque<(Pending, Review)>,
    bytes: usize,
}

/// All about an admitted review but its body.
#[derive(Clone)]
pub(crate) struct Pending {
    record: Record,
    rule: String,
    head: http::request::Parts,
    /// Starts at the rule's timeout and doubles, up to the original caller's.
    timeout: Duration,
    patience: Duration,
    /// The patch that the object got.
    patch: Vec<u8>,
    internal_error_is_failure: bool,
    admitted: Instant,
    /// It has failed since the last success on its path.
    failed: bool,
    strikes: u32,
}

impl Pending {
    pub(crate) fn new(
        record: Record,
        rule: &Rule,
        head: &http::request::Parts,
        patience: Duration,
        given: &Verdict,
    ) -> Self {
        // Parsed headers point into the connection's read buffer, which a clone would keep alive.
        let mut copy = http::Request::new(()).into_parts().0;
        copy.method = head.method.clone();
        copy.uri = head.uri.to_string().parse().unwrap_or_default();
        let headers = head.headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH);
        copy.headers = headers
            .filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)))
            .collect();
        let timeout = rule.timeout().unwrap_or(patience);
        Self {
            record,
            rule: rule.name.clone(),
            head: copy,
            timeout,
            patience: patience.max(timeout),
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
        let word = match verdict {
            Verdict { allowed: false, .. } => "denied",
            Verdict { patch, .. } if patch.is_empty() || *patch == self.patch => "allowed",
            _ => "mutated",
        };
        let message = match word {
            // Webhooks quote the values that they refuse.
            "denied" if review.request.is_for_core("secrets") => {
                Some("(withheld: it may quote the Secret)")
            }
            "denied" => Some(verdict.message.as_str()),
            _ => None,
        };
        METRICS.rechecks.with_label_values(&[&self.rule, word]).inc();
        log::warn(
            "recheck",
            self.record
                .between(json!({"rule": self.rule, "verdict": word}), json!({"message": message})),
        );
    }

    fn give_up(&self, reason: &str) {
        METRICS.rechecks.with_label_values(&[&self.rule, "dropped"]).inc();
        log::warn(
            "recheck_dropped",
            self.record.between(json!({"rule": self.rule}), json!({"reason": reason})),
        );
    }
}

impl Rechecks {
    /// The queue may take a quarter of `limits.bufferBytes`.
    pub(crate) fn add(
        &self,
        pending: Pending,
        review: &Review,
        buffers: &'static Buffers,
        limits: Limits,
    ) {
        let Some(dry_run) = review.to_dry_run() else {
            return pending.give_up("the review cannot be made a dry run");
        };
        let mut body = buffers.collector(limits, dry_run.len() as u64);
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

    pub(crate) fn len(&self) -> usize {
        self.queue.lock().entries.len()
    }

    /// At shutdown, names each review that will never be rechecked.
    pub(crate) fn abandon(&self) {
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
                pending.timeout = (pending.timeout * 2).min(pending.patience);
                return queue.entries.push_back((pending, review));
            }
        }
        queue.bytes -= pending.size(&review);
    }
}

/// Works through the queue for as long as it is polled.
pub(crate) async fn run(runtime: &'static Runtime) {
    let rechecks = &runtime.rechecks;
    loop {
        let front = rechecks
            .queue
            .lock()
            .entries
            .front()
            .map(|(pending, review)| (pending.clone(), review.body().clone()));
        let Some((pending, body)) = front else {
            rechecks.added.notified().await;
            // The webhook has only just failed.
            sleep(GAP_AFTER_FAILURE).await;
            continue;
        };
        let snapshot = runtime.snapshot.load_full();
        let (in_flight, waiting) = runtime.gate.load();
        if waiting > 0 || in_flight > snapshot.config.upstream.max_in_flight.0 / 2 {
            sleep(GAP_AFTER_FAILURE / 4).await;
            continue;
        }
        let (started, review) = (Instant::now(), Review::read(&body));
        let outgoing = Outgoing {
            head: &pending.head,
            body: &body,
            buffers: &runtime.buffers,
            limits: snapshot.config.limits,
            denial_seen: &AtomicBool::new(false),
        };
        let reply =
            timeout(pending.timeout, snapshot.upstream.send(&outgoing, review.as_ref())).await;
        let verdict = match reply
            .ok()
            .and_then(Result::ok)
            .zip(review)
            .map(|(reply, review)| reply.judge(&review))
        {
            Some(Answer::Verdict(v))
                if !(v.is_internal_error() && pending.internal_error_is_failure) =>
            {
                Some(v)
            }
            _ => None,
        };
        if verdict.is_some() {
            runtime.note_verdict(pending.head.uri.path());
        }
        rechecks.settle(verdict.as_ref());
        sleep(if verdict.is_some() { GAP.max(started.elapsed()) } else { GAP_AFTER_FAILURE }).await;
    }
}

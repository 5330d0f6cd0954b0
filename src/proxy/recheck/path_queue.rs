//! The rechecks of one path, which go one at a time. Paths do not wait for one another.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::pending::Pending;
use crate::admission::Verdict;
use crate::audit::Rechecked;
use crate::net::peer::Origin;

/// At least this gap between two, and at least as long a gap as the last one took.
const GAP: Duration = Duration::from_millis(20);
const GAP_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A review is given up on after failing this often while its path was answering, or after waiting
/// this long.
const MAX_STRIKES: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

pub(super) struct PathQueue {
    /// The one being asked about stays at the front, so that a shutdown still finds it.
    pub(super) entries: VecDeque<Pending>,
    /// `None` while one is being asked about.
    next_at: Option<Instant>,
    /// The first answer since the last failure.
    answering_since: Option<Instant>,
    /// The start of the latest attempt, if that failed.
    failed_at: Option<Instant>,
}

impl PathQueue {
    /// The webhook has only just failed.
    pub(super) fn new() -> Self {
        let next_at = Some(Instant::now() + GAP_AFTER_FAILURE);
        Self { entries: VecDeque::new(), next_at, answering_since: None, failed_at: None }
    }

    /// When it next has one to ask about. In a `hurry` it keeps no gap after an answer.
    pub(super) fn due(&self, hurry: bool) -> Option<Instant> {
        let gap_ends = self
            .next_at
            .map(|at| if hurry && self.answering_since.is_some() { Instant::now() } else { at });
        Some(gap_ends?.max(self.entries.iter().map(|it| it.not_before).min()?))
    }

    /// Whether a drain that began at `start` can do any more here `by` its end.
    pub(super) fn is_worth_waiting_for(&self, start: Instant, by: Instant) -> bool {
        self.failed_at < Some(start) && self.entries.iter().any(|it| it.not_before < by)
    }

    /// Never the one that is being asked about.
    pub(super) fn take_newest(&mut self, origin: Origin) -> Option<Pending> {
        let index = self.entries.iter().rposition(|it| it.admitted.origin == origin)?;
        if index == 0 && self.next_at.is_none() { None } else { self.entries.remove(index) }
    }

    pub(super) fn begin(&mut self) -> Option<Pending> {
        let index = self.entries.iter().position(|it| it.not_before <= Instant::now())?;
        self.entries.rotate_left(index);
        self.next_at = None;
        self.entries.front().cloned()
    }

    /// Settles the front entry, which was asked about at `asked`. Returns it if it is done with.
    pub(super) fn end(
        &mut self,
        asked: Instant,
        answer: Option<(Verdict, Rechecked)>,
        warm_up: Duration,
    ) -> Option<Pending> {
        let (now, mut pending) = (Instant::now(), self.entries.pop_front()?);
        let admitted = pending.admitted.clone();
        let answer = answer.filter(|(verdict, _)| {
            !(verdict.is_internal_error() && admitted.internal_error_is_outage)
        });
        self.next_at = Some(now + GAP_AFTER_FAILURE);
        if let Some((verdict, result)) = answer {
            // A webhook that has restarted may answer before it has loaded its policies.
            let warm = admitted.at.max(*self.answering_since.get_or_insert(asked)) + warm_up;
            let message = verdict.message_about(&admitted.review);
            self.failed_at = None;
            self.next_at = Some(now + GAP.max(now - asked));
            self.entries
                .iter_mut()
                .for_each(|it| it.strikes += u32::from(std::mem::take(&mut it.failed)));
            let said = match result {
                Rechecked::Allowed => Some("it was allowed".into()),
                _ => verdict
                    .is_internal_error()
                    .then(|| format!("it was denied with code {}", verdict.code)),
            };
            let (Some(said), true) = (said, asked < warm) else {
                admitted.report(result, (result == Rechecked::Denied).then_some(message));
                return Some(pending);
            };
            pending.said = Some(said + ", but within upstream.warmUp of the outage");
            (pending.not_before, pending.failed, pending.strikes) = (warm, false, 0);
        } else {
            (self.answering_since, self.failed_at) = (None, Some(asked));
            (pending.failed, pending.timeout) =
                (true, (pending.timeout * 2).min(admitted.caller_timeout));
        }
        if admitted.at.elapsed() >= LONGEST_WAIT {
            pending.give_up("the webhook gave no verdict on it for a day");
        } else if pending.strikes >= MAX_STRIKES {
            pending.give_up("the webhook is answering, but gives no verdict on this review");
        } else {
            self.entries.push_back(pending);
            return None;
        }
        Some(pending)
    }
}

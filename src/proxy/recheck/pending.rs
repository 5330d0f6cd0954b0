//! One admitted review that waits for its recheck, and what a late verdict on it means.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::admission::{Review, Verdict, patch};
use crate::audit::{self, Context, Event, Rechecked, Record};
use crate::net::peer::Origin;
use crate::policy::{Cause, Rule};
use crate::upstream::headers;

#[derive(Clone)]
pub(super) struct Pending {
    pub(super) admitted: Arc<Admitted>,
    /// Starts at the rule's timeout and doubles, up to the original caller's.
    pub(super) timeout: Duration,
    pub(super) not_before: Instant,
    /// It has failed since the last success on its path.
    pub(super) failed: bool,
    pub(super) strikes: u32,
    /// What the webhook has said of it, though that was not its last word.
    pub(super) said: Option<String>,
}

pub(super) struct Admitted {
    /// As a dry run.
    pub(super) review: Review,
    record: Record,
    pub(super) origin: Origin,
    pub(super) rule: String,
    pub(super) head: http::request::Parts,
    pub(super) caller_timeout: Duration,
    /// The patch that the object got.
    patch: Vec<u8>,
    pub(super) internal_error_is_outage: bool,
    pub(super) at: Instant,
}

impl Pending {
    pub(super) fn new(context: Context, rule: &Rule, given: &Verdict, dry_run: Review) -> Self {
        let Context { head, peer, caller_timeout, .. } = context;
        let (timeout, now) = (rule.timeout().unwrap_or(caller_timeout), Instant::now());
        let admitted = Admitted {
            review: dry_run,
            record: Record::of(&context),
            origin: peer.on(head.uri.path()),
            rule: rule.name.clone(),
            head: headers::for_replay(head),
            caller_timeout: caller_timeout.max(timeout),
            patch: given.patch.clone(),
            internal_error_is_outage: rule.fallback.covers(Cause::InternalError),
            at: now,
        };
        Self {
            admitted: admitted.into(),
            timeout,
            not_before: now,
            failed: false,
            strikes: 0,
            said: None,
        }
    }

    pub(super) fn give_up(&self, why: &str) {
        let why = self.said.as_ref().map_or(why.into(), |said| format!("{why}; {said}"));
        self.admitted.report(Rechecked::Dropped, Some(&why));
    }
}

impl Admitted {
    pub(super) fn size(&self) -> usize {
        let headers =
            self.head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        1024 + self.review.body().len()
            + self.patch.len()
            + self.head.uri.to_string().len()
            + headers.sum::<usize>()
    }

    pub(super) fn report(&self, result: Rechecked, note: Option<&str>) {
        let Self { rule, record, review, .. } = self;
        audit::record(Event::Recheck { rule, record, review, result, note });
    }

    /// It may parse the whole object.
    pub(super) fn judge(&self, verdict: &Verdict) -> Rechecked {
        let object = || Some(&self.review.objects()?.new.as_ref()?.json);
        // Some webhooks write their operations in a random order, so it is the results that count.
        let is_as_given = || {
            object().is_some_and(|object| {
                patch::changes(object, &self.patch, &verdict.patch).is_ok_and(|it| it.is_empty())
            })
        };
        if !verdict.allowed {
            Rechecked::Denied
        } else if verdict.patch.is_empty() || verdict.patch == self.patch || is_as_given() {
            Rechecked::Allowed
        } else {
            Rechecked::Mutated
        }
    }
}

//! What a call's rule and its caller allow it: how long to wait, and for what.

use std::time::Duration;

use tokio::time::Instant;

use super::call::Called;
use super::queue::Claim;
use super::replicas::Assessment;
use crate::admission::retry_after;
use crate::policy::{Breaker, Cause, Override, Rule, deadline};

#[derive(Clone, Copy)]
pub(crate) struct Terms<'a> {
    pub(crate) rule: Option<&'a Rule>,
    pub(crate) rules: &'a [Rule],
    /// The shortest `timeout` of the shadow rules that match.
    pub(crate) shadow_timeout: Option<Duration>,
    pub(crate) arrived: Instant,
    /// The caller's `?timeout=`.
    pub(crate) caller_timeout: Duration,
    pub(crate) claim: Claim,
    /// `rule` then only says what a verdict is. It does not answer for the webhook.
    pub(crate) is_recheck: bool,
}

impl Terms<'_> {
    /// After this, no answer is sure to reach the caller in time.
    pub(super) fn last_moment(&self) -> Instant {
        self.arrived + deadline::usable(self.caller_timeout)
    }

    /// How long the webhook may be silent before the rule applies.
    pub(super) fn timeout(&self) -> Duration {
        let for_the_caller =
            || deadline::usable(self.caller_timeout).max(Duration::from_millis(100));
        self.rule.and_then(Rule::timeout).unwrap_or_else(for_the_caller)
    }

    /// How long a replica may be silent before it is passed over. No caller can shorten this.
    pub(super) fn probe_timeout(&self) -> Duration {
        let own = self.rule.and_then(Rule::timeout).unwrap_or(Override::TIMEOUT);
        self.shadow_timeout.map_or(own, |shadow| shadow.min(own))
    }

    /// When the review stops waiting if there is no outage, and the cause that it then has. `None`
    /// if the proxy sets no deadline.
    pub(super) fn cutoff(&self) -> Option<(Instant, Cause)> {
        if self.is_recheck {
            return None;
        }
        let rule = self.rule?;
        let (_, cause) = rule.deadline(self.caller_timeout)?;
        // A deferral is an admission under `Ignore`, so it must not come while a verdict still can.
        let must_answer = !rule.confirms() || rule.denies(cause);
        Some((
            if must_answer { self.last_moment() } else { self.arrived + self.caller_timeout },
            cause,
        ))
    }

    /// How long the review can wait in all.
    pub(super) fn time(&self) -> Duration {
        let time = self.cutoff().map_or(self.caller_timeout, |(at, _)| at - self.arrived);
        if self.confirms() { time } else { time.min(self.timeout()) }
    }

    pub(super) fn confirms(&self) -> bool {
        self.is_recheck || self.rule.is_none_or(Rule::confirms)
    }

    pub(super) fn acts_on(&self, cause: Cause) -> bool {
        self.rule.is_some_and(|rule| rule.covers(cause)) && self.cutoff().is_some()
    }

    /// The cause of the outage, if there is one that the rule has an action for. In any other, the
    /// review fares as it would with no proxy.
    pub(super) fn outage_in(&self, assessment: Assessment) -> Option<Cause> {
        let Assessment::Outage(cause) = assessment else { return None };
        self.acts_on(cause).then_some(cause)
    }

    pub(super) fn breaker(&self) -> Breaker {
        self.rule.map(|rule| rule.breaker).unwrap_or_default()
    }

    /// Whether the rule takes `allowed: false` with a code of 500 or more for a failure.
    pub(super) fn internal_error_is_failure(&self) -> bool {
        self.rule.is_some_and(|rule| rule.fallback.covers(Cause::InternalError))
    }

    /// The wait that the webhook has asked for, if a retry after it would still be in time.
    pub(super) fn retry_wait(&self, called: &Called) -> Option<Duration> {
        let reply = called.as_ref().err()?.reply.as_ref()?;
        retry_after(reply.status(), reply.headers())
            .filter(|wait| Instant::now() + *wait < self.last_moment())
    }
}

//! A compiled rule. The types cannot represent an invalid one, such as an allow with no timeout.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::lasting::is_lasting;
use super::matcher::{Fit, Matcher};
use super::mutate::Mutate;
use super::outcome::Cause;
use super::pattern::{Glob, ResourcePattern};
use super::pointer::Pointer;
use super::preset::Preset;
use super::require::Require;
use super::subject::{Parsed, Subject};
use super::waiver::Waiver;
use crate::admission::Review;
use crate::words::words;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) name: String,
    pub(crate) matcher: Matcher,
    pub(crate) except: Vec<Matcher>,
    pub(crate) breaker: Breaker,
    pub(crate) fallback: Fallback,
    pub(crate) shadow: bool,
    pub(crate) waive: Vec<Waiver>,
    pub(crate) protect: Vec<Pointer>,
    /// No override changes it.
    pub(crate) locked: bool,
    pub(crate) overridden: Option<Override>,
}

/// An operator's replacement for a rule's action and budget.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Override {
    pub(crate) allows: bool,
    /// It needs no outage, like a rule with `confirm: false`.
    pub(crate) even_if_answering: bool,
    /// Each narrows it, unless it is empty.
    pub(crate) namespaces: Vec<Glob>,
    pub(crate) resources: Vec<ResourcePattern>,
    /// Who set it, until when and why, for the caller.
    pub(crate) note: String,
}

/// How a rule answers at once in an outage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Breaker {
    /// So many reviews must fail first.
    pub(crate) after: usize,
    pub(crate) retry_every: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fallback {
    /// Empty for the action's defaults.
    pub(crate) causes: Vec<Cause>,
    pub(crate) message: Option<String>,
    /// The action needs an outage. Otherwise one review's own failure is enough.
    pub(crate) confirm: bool,
    /// The operator's object to probe with.
    pub(crate) probe: Option<Arc<Value>>,
    pub(crate) mode: Mode,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mode {
    /// No failure ends in an allow.
    Closed {
        timeout: Option<Duration>,
        refusal: Refusal,
    },
    Open(Open),
}

/// A fallback that can allow: by its action, or by repeating a remembered verdict.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Open {
    /// Required, or a caller could choose how long the webhook gets.
    pub(crate) timeout: Duration,
    pub(crate) action: OpenAction,
    pub(crate) remember: Option<Duration>,
    pub(crate) budget: Option<Budget>,
    pub(crate) recheck: bool,
    pub(crate) require: Require,
}

/// What happens when there is no remembered verdict.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OpenAction {
    Allow(Option<Mutate>),
    Refuse(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Budget {
    /// The most allows in any `per`.
    pub(crate) allows: Option<usize>,
    pub(crate) per: Duration,
    /// No allows once an outage has lasted this long.
    pub(crate) outage: Option<Duration>,
    pub(crate) then: Refusal,
}

words!(#[derive(Default)] Action { Allow = "allow", Deny = "deny", #[default] Defer = "defer" });

words!(
    /// The actions that admit nothing.
    Refusal { Deny = "deny", Defer = "defer" }
);

impl Rule {
    pub(crate) fn fit(&self, subject: &Subject) -> Fit {
        self.fit_parsed(&Parsed::new(subject))
    }

    pub(super) fn fit_parsed(&self, parsed: &Parsed) -> Fit {
        let mut fit = self.matcher.fit(parsed);
        for except in self.except.iter() {
            fit = fit.and(|| match except.fit(parsed) {
                Fit::Holds => Fit::Misses("except"),
                Fit::Misses(_) => Fit::Holds,
                unknown => unknown,
            });
        }
        fit
    }

    pub(crate) fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        std::iter::once(&self.matcher).chain(&self.except)
    }

    /// Whether this rule inspects the webhook's verdicts, rather than only passing them on.
    pub(crate) fn inspects_verdicts(&self) -> bool {
        !(self.waive.is_empty() && self.protect.is_empty())
            || self.fallback.remember().is_some()
            || self.fallback.covers(Cause::BadPatch)
            || self.fallback.covers(Cause::InternalError)
    }

    /// Whether it has an override that is not for this review.
    pub(crate) fn is_outside_override(&self, review: &Review) -> bool {
        let (Some(it), request) = (&self.overridden, &review.request) else { return false };
        let (home, resource) = (self.matcher.home.as_deref(), &request.resource.resource);
        let mut matching =
            it.resources.iter().filter(|it| it.matches(resource, &request.sub_resource));
        let is_within = (it.namespaces.is_empty()
            || it.namespaces.iter().any(|it| it.matches(&request.namespace)))
            && (it.resources.is_empty() || matching.clone().next().is_some());
        let is_spared = match it.allows {
            true => is_lasting(request, home) && !matching.any(|it| it.resource != "*"),
            // It must not refuse the command that would clear it.
            false => {
                self.matcher.preset == Some(Preset::ControlPlane)
                    && home.is_some_and(|it| it.is_operator_command(review))
            }
        };
        !is_within || is_spared
    }

    /// Whether it acts only in an outage.
    pub(crate) fn confirms(&self) -> bool {
        self.fallback.confirm && !self.overridden.as_ref().is_some_and(|it| it.even_if_answering)
    }

    /// Whether it has an action for `cause`, an override included.
    pub(crate) fn covers(&self, cause: Cause) -> bool {
        self.fallback.covers(cause)
            || self.overridden.as_ref().is_some_and(|it| it.covers(&self.fallback, cause))
    }

    /// Whether it denies a review that fails with `cause` when there is no outage.
    pub(crate) fn denies(&self, cause: Cause) -> bool {
        let is_forced = self.overridden.as_ref().is_some_and(|it| !it.allows);
        self.covers(cause) && (is_forced || self.fallback.action() == Action::Deny)
    }

    /// How long the webhook may be silent.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        match &self.fallback.mode {
            Mode::Closed { timeout, .. } => {
                timeout.or(self.overridden.as_ref().map(|_| Override::TIMEOUT))
            }
            Mode::Open(open) => Some(open.timeout),
        }
    }
}

impl Default for Breaker {
    /// For a rule with no `breaker`.
    fn default() -> Self {
        Self { after: 0, retry_every: Duration::from_secs(1) }
    }
}

impl Override {
    /// For a rule that has no `timeout`. Without one, a caller could choose how long the webhook gets.
    pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);

    /// Whether the override applies to `cause`. An `allow` override does not take on the extra
    /// causes of a rule that denies or defers, since a tenant may be able to provoke those.
    pub(super) fn covers(&self, fallback: &Fallback, cause: Cause) -> bool {
        covers_by_default(if self.allows { Action::Allow } else { Action::Deny }, cause)
            || (fallback.covers(cause) && (!self.allows || fallback.action() == Action::Allow))
    }
}

fn covers_by_default(action: Action, cause: Cause) -> bool {
    match action {
        Action::Deny => !matches!(cause, Cause::InternalError | Cause::BadPatch),
        Action::Allow | Action::Defer => {
            matches!(cause, Cause::Timeout | Cause::Unavailable | Cause::BadResponse)
        }
    }
}

impl Fallback {
    pub(crate) fn open(&self) -> Option<&Open> {
        match &self.mode {
            Mode::Closed { .. } => None,
            Mode::Open(open) => Some(open),
        }
    }

    pub(crate) fn can_allow(&self) -> bool {
        self.open().is_some()
    }

    pub(crate) fn budget(&self) -> Option<&Budget> {
        self.open()?.budget.as_ref()
    }

    pub(crate) fn remember(&self) -> Option<Duration> {
        self.open()?.remember
    }

    pub(crate) fn rechecks(&self) -> bool {
        self.open().is_some_and(|open| open.recheck)
    }

    pub(crate) fn require(&self) -> Option<&Require> {
        self.open().map(|open| &open.require).filter(|require| !require.is_empty())
    }

    pub(crate) fn mutate(&self) -> Option<&Mutate> {
        match &self.open()?.action {
            OpenAction::Allow(mutate) => mutate.as_ref(),
            OpenAction::Refuse(_) => None,
        }
    }

    pub(crate) fn action(&self) -> Action {
        match self.mode {
            Mode::Open(Open { action: OpenAction::Allow(_), .. }) => Action::Allow,
            _ if self.refusal() == Refusal::Deny => Action::Deny,
            _ => Action::Defer,
        }
    }

    /// What the fallback does when it may not allow.
    pub(super) fn refusal(&self) -> Refusal {
        match self.mode {
            Mode::Closed { refusal, .. }
            | Mode::Open(Open { action: OpenAction::Refuse(refusal), .. }) => refusal,
            Mode::Open(_) => Refusal::Defer,
        }
    }

    pub(crate) fn covers(&self, cause: Cause) -> bool {
        self.covers_for(self.action(), cause)
    }

    /// Whether `cause` may end in `action`. Without explicit `causes`, this uses the defaults of
    /// `action`, even if the rule's own action is another.
    pub(super) fn covers_for(&self, action: Action, cause: Cause) -> bool {
        let names = |cause| self.causes.contains(&cause);
        match action {
            // For a denying rule, `timeout` also covers a shutdown: either way, time ran out.
            Action::Deny if cause == Cause::Shutdown && names(Cause::Timeout) => true,
            _ if !self.causes.is_empty() => names(cause),
            _ => covers_by_default(action, cause),
        }
    }
}

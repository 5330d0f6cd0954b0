//! The one decision. Serving, shadow rules, `explain` and `test` all call [`decide`].

use jiff::Timestamp;

use super::decision::{Decision, Taken, Trigger, own_message};
use super::outcome::{Cause, Outcome, Reason};
use super::protect;
use super::rule::{Action, Refusal, Rule};
use super::selection::Selected;
use super::sibling::{Identity, Key, Remembered};
use super::subject::Subject;
use crate::admission::Verdict;
use crate::admission::patch::{self, PatchError};

/// What is known besides the review: the webhook's health, and what the rule has kept.
#[derive(Clone, Copy)]
pub(crate) struct StateView<'a> {
    /// Every replica is failing on the review's path, for a cause that the rule covers.
    pub(crate) is_outage: bool,
    /// Why the budget has no room for an allow, if it has none.
    pub(crate) spent: Option<Reason>,
    /// The webhook's verdict on an equivalent review, within `remember`.
    pub(crate) recall: &'a dyn Fn(&Key) -> Option<Remembered>,
    /// For the dates of waivers.
    pub(crate) date: Timestamp,
}

impl StateView<'_> {
    /// The first review of an outage.
    pub(crate) const FRESH: Self =
        Self { is_outage: true, spent: None, recall: &|_| None, date: Timestamp::UNIX_EPOCH };
}

/// The answer, and the changes that it makes to the rule's state.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// `None` leaves the webhook's answer as it is.
    pub(crate) decision: Option<Decision>,
    /// It takes one of `budget.allows`.
    pub(crate) spend: bool,
    /// The review is to be sent to the webhook again later.
    pub(crate) recheck: bool,
    pub(crate) clock: Option<OutageClock>,
    /// The verdict to remember under a key. An inner `None` removes the key's entry.
    pub(crate) remember: Option<(Key, Option<Remembered>)>,
}

/// What a review does to the clock of `budget.outage`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OutageClock {
    Runs,
    Resets,
}

/// `selected` is the rule that the review matched, if any.
pub(crate) fn decide(
    selected: Option<Selected<&Rule>>,
    subject: &Subject,
    outcome: Outcome,
    state: StateView,
) -> Plan {
    let Some(Selected { rule, doubt }) = selected else {
        let defer = |cause| Decision::defer(Trigger::Failure(cause), Some(Reason::NoRule));
        return Plan { decision: outcome.cause().map(defer), ..Plan::default() };
    };
    let case = Matched { rule, doubt, subject, state };
    let plan = match outcome {
        Outcome::Verdict(verdict) => case.on_verdict(verdict),
        Outcome::NoVerdict(cause) => case.if_outage(cause),
        Outcome::Unreadable(cause, doubt) => {
            let remember = doubt.is_about_the_answer().then(|| case.forget_allow()).flatten();
            Plan { clock: None, remember, ..case.on_failure(cause, Err(doubt.into())) }
        }
        Outcome::TooLarge if !rule.protect.is_empty() => {
            case.refuse(Trigger::Patch, Some(Reason::AnswerTooLarge)).into()
        }
        Outcome::TooLarge | Outcome::Again => Plan::default(),
    };
    Plan { decision: plan.decision.map(|decision| decision.of(subject.review)), ..plan }
}

/// One review, and the rule that decides it.
struct Matched<'a> {
    rule: &'a Rule,
    /// Why it is not certain that this is the review's rule.
    doubt: Option<Reason>,
    subject: &'a Subject<'a>,
    state: StateView<'a>,
}

/// Proof that nothing about the review is in doubt. Every code path that admits a review without
/// the webhook's allow requires this value, and only [`Matched::clear`] creates it.
#[derive(Clone, Copy)]
struct Cleared;

impl Matched<'_> {
    fn clear(&self) -> Result<Cleared, Reason> {
        self.doubt.map_or_else(|| self.subject.objects_to_parse().map(|_| Cleared), Err)
    }

    fn on_verdict(&self, verdict: &Verdict) -> Plan {
        let fallback = &self.rule.fallback;
        if fallback.covers(Cause::BadPatch) && self.has_bad_patch(verdict) {
            return self.on_failure(Cause::BadPatch, self.clear());
        }
        let decision = self.amend(verdict);
        let is_failure = verdict.is_internal_error() && fallback.covers(Cause::InternalError);
        if is_failure && decision.is_none() {
            return self.if_outage(Cause::InternalError);
        }
        // An internal error does not predict the next verdict, so it is not remembered.
        let identity = if verdict.is_internal_error() { None } else { self.identity().ok() };
        let remember = identity.flatten().map(|it| (it.key, it.remember(verdict)));
        let clock = (!is_failure).then_some(OutageClock::Resets);
        Plan { decision, remember, clock, ..Plan::default() }
    }

    /// A review's author chooses its content, size, rate and deadline, so its failure proves nothing.
    fn if_outage(&self, cause: Cause) -> Plan {
        if self.state.is_outage || !self.rule.confirms() {
            return self.on_failure(cause, self.clear());
        }
        Plan { clock: None, ..self.on_failure(cause, Err(Reason::NoOutage)) }
    }

    fn on_failure(&self, cause: Cause, cleared: Result<Cleared, Reason>) -> Plan {
        let (fallback, trigger) = (&self.rule.fallback, Trigger::Failure(cause));
        // An `allow` override does not apply to a review in doubt. The configured rule decides it.
        let forced = self.rule.overridden.as_ref();
        let forced =
            forced.filter(|it| it.covers(fallback, cause) && (!it.allows || cleared.is_ok()));
        if !fallback.covers(cause) && forced.is_none() {
            let matters = fallback.action() != Action::Defer;
            return Decision::defer(trigger, matters.then_some(Reason::CauseNotCovered)).into();
        }
        let decision = match (forced, cleared) {
            (Some(forced), Ok(cleared)) if forced.allows => {
                self.if_required(self.fall_back(cause, cleared, true)).under(forced)
            }
            (Some(forced), _) => {
                Decision::refuse(self.rule, self.subject, Refusal::Deny, trigger, cleared.err())
                    .under(forced)
            }
            (None, Ok(cleared)) => {
                self.if_required(self.within_budget(self.fall_back(cause, cleared, false)))
            }
            (None, Err(doubt)) => self.refuse(trigger, Some(doubt)),
        };
        let counts = !self.subject.review.is_dry_run();
        let admits = counts && decision.admits();
        Plan {
            spend: admits && fallback.budget().is_some() && forced.is_none(),
            recheck: admits && (fallback.rechecks() || forced.is_some()),
            clock: counts.then_some(OutageClock::Runs),
            ..decision.into()
        }
    }

    fn fall_back(&self, cause: Cause, cleared: Cleared, is_forced: bool) -> Decision {
        let (fallback, trigger) = (&self.rule.fallback, Trigger::Failure(cause));
        let answer = |action, verdict, what| {
            let what = format!("{what} ({cause}){}", own_message(self.rule));
            Decision::signed(self.rule, action, trigger, verdict, &what)
        };
        let may_allow = is_forced || fallback.covers_for(Action::Allow, cause);
        let identity = match self.identity() {
            Ok(identity) => identity,
            Err(doubt) => return self.refuse(trigger, Some(doubt)),
        };
        if let Some(verdict) =
            self.recall(identity, cleared).filter(|verdict| may_allow || !verdict.allowed)
        {
            let what = "repeated the webhook's answer to an equivalent request";
            return answer(Taken::Remembered, verdict, what);
        }
        if fallback.action() != Action::Allow && !is_forced {
            return self.refuse(trigger, None);
        }
        match fallback.mutate().map_or(Ok(Vec::new()), |m| m.patch_for(self.subject.review)) {
            Ok(patch) => {
                let what = "admitted this request without the webhook's check";
                answer(Taken::Allow, Verdict { patch, ..Verdict::allow() }, what)
            }
            Err(reason) => Decision::defer(trigger, Some(reason)),
        }
    }

    fn within_budget(&self, decision: Decision) -> Decision {
        let fallback = &self.rule.fallback;
        let (true, Some(budget), Some(reason)) =
            (decision.admits(), fallback.budget(), self.state.spent)
        else {
            return decision;
        };
        let then = if fallback.refusal() == Refusal::Deny { Refusal::Deny } else { budget.then };
        Decision::refuse(self.rule, self.subject, then, decision.trigger, Some(reason))
    }

    fn if_required(&self, decision: Decision) -> Decision {
        if !decision.admits() {
            return decision;
        }
        let require = self.rule.fallback.require();
        let Some(reason) = require.and_then(|require| require.check(self.subject).err()) else {
            return decision;
        };
        // Also if it cannot be evaluated, since a deferral is an admission under `Ignore`.
        Decision::refuse(self.rule, self.subject, Refusal::Deny, decision.trigger, Some(reason))
    }

    /// The review's identity for `remember`. `None` if it is not to be remembered.
    fn identity(&self) -> Result<Option<Identity<'_>>, Reason> {
        self.rule.fallback.remember().map_or(Ok(None), |_| Identity::of(self.subject))
    }

    /// Drops a remembered allow for this review, because the unreadable answer may be a denial.
    fn forget_allow(&self) -> Option<(Key, Option<Remembered>)> {
        self.clear().ok()?;
        let key = self.identity().ok()??.key;
        (self.state.recall)(&key)?.allows().then_some((key, None))
    }

    /// The remembered verdict, after applying the rule's current `waive` and `protect`.
    fn recall(&self, identity: Option<Identity>, _: Cleared) -> Option<Verdict> {
        let identity = identity?;
        let verdict = (self.state.recall)(&identity.key)?.fit_to(identity)?;
        self.amend(&verdict).map_or(Some(verdict), |amended| amended.verdict)
    }

    /// What `waive` or `protect` makes of a verdict. `None` leaves it as it is.
    fn amend(&self, verdict: &Verdict) -> Option<Decision> {
        if verdict.allowed {
            return self.protect(verdict);
        }
        if self.subject.not_parsed.is_some() {
            return None;
        }
        self.rule.waive.iter().find(|waiver| waiver.applies(&verdict.message, self.state.date))?;
        let Cleared = self.clear().ok()?;
        let what = format!("waived the webhook's denial: {}", verdict.message);
        let waived = Verdict { allowed: true, ..verdict.clone() };
        Some(Decision::signed(self.rule, Taken::Waive, Trigger::Denial, waived, &what))
    }

    fn protect(&self, verdict: &Verdict) -> Option<Decision> {
        if self.rule.protect.is_empty() || verdict.patch.is_empty() {
            return None;
        }
        let trimmed =
            protect::trim(&self.rule.protect, self.subject, &verdict.patch).transpose()?;
        // If the rule's match is uncertain, neither the trimmed patch nor the whole one is known to
        // be right, so refuse.
        Some(match trimmed.and_then(|trimmed| self.clear().map(|Cleared| trimmed)) {
            Err(reason) => self.refuse(Trigger::Patch, Some(reason)),
            Ok(protect::Trimmed { patch, held_back }) => {
                let what = format!("held back the webhook's patch to {}", held_back.join(", "));
                let verdict = Verdict { patch, ..verdict.clone() };
                Decision::signed(self.rule, Taken::Protect, Trigger::Patch, verdict, &what)
            }
        })
    }

    /// True only if the patch certainly does not apply. If unsure, it is left to the apiserver.
    fn has_bad_patch(&self, verdict: &Verdict) -> bool {
        let tried = || {
            let objects = self.subject.objects_to_parse().map_err(|_| PatchError::Undetermined)?;
            let object = objects.new.as_ref().ok_or(PatchError::DoesNotApply)?;
            patch::attempt(&verdict.patch, &object.json)
        };
        verdict.allowed && !verdict.patch.is_empty() && tried() == Err(PatchError::DoesNotApply)
    }

    fn refuse(&self, trigger: Trigger, reason: Option<Reason>) -> Decision {
        Decision::refuse(self.rule, self.subject, self.rule.fallback.refusal(), trigger, reason)
    }
}

impl From<Decision> for Plan {
    fn from(decision: Decision) -> Self {
        Self { decision: Some(decision), ..Self::default() }
    }
}

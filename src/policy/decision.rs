//! Decides what a review gets when the webhook fails, or when a rule amends its verdict.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::budget::Ledger;
use super::matcher::{OVERSIZED, UNREADABLE};
use super::memory::Memory;
use super::sibling::Identity;
use super::{Action, Cause, Rule, Subject, protect};
use crate::admission::Verdict;
use crate::text;
use crate::words::words;

/// One review before one rule.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) state: &'a RuleState,
    pub(crate) subject: Subject<'a>,
    /// Why this review may not be allowed, whatever the rule says.
    pub(crate) doubt: Option<&'static str>,
    /// Time since any fixed moment, for budgets and memories.
    pub(crate) uptime: Duration,
    /// For the dates of waivers.
    pub(crate) date: Timestamp,
}

/// What a rule carries from one review to the next.
#[derive(Clone, Default)]
pub(crate) struct RuleState {
    ledger: Arc<Mutex<Ledger>>,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) action: Taken,
    /// A [`Cause`], or `denial` and `patch` where the webhook did answer.
    pub(crate) cause: &'static str,
    /// `None` defers.
    pub(crate) verdict: Option<Verdict>,
    /// Why the rule's own action was not taken.
    pub(crate) reason: Option<&'static str>,
    pub(crate) budget_spent: bool,
}

words!(
    /// The `action` of a log record, a metric and an audit annotation.
    Taken { Allow = "allow", Deny = "deny", Defer = "defer", Remembered = "remembered", Waive = "waive", Protect = "protect" }
);

impl Decision {
    /// A failure of a review that meets no rule.
    pub(crate) fn unmatched(cause: Cause) -> Self {
        Self::defer(cause.as_str(), Some("no rule matches"))
    }

    fn defer(cause: &'static str, reason: Option<&'static str>) -> Self {
        Self { action: Taken::Defer, cause, verdict: None, reason, budget_spent: false }
    }

    pub(crate) fn admits(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.allowed)
    }
}

impl RuleState {
    /// For a rule that was edited. What it has spent stays spent.
    pub(crate) fn after_edit(&self) -> Self {
        Self { ledger: self.ledger.clone(), memory: Arc::default() }
    }
}

impl Case<'_> {
    /// The webhook gave no verdict.
    pub(crate) fn on_failure(&self, cause: Cause) -> Decision {
        let fallback = &self.rule.fallback;
        if !fallback.covers(cause) {
            let matters = fallback.action() != Action::Defer;
            return Decision::defer(
                cause.as_str(),
                matters.then_some("the cause is not one of the rule's causes"),
            );
        }
        let dry_run = self.subject.review.is_dry_run();
        if let Some(budget) = fallback.budget().filter(|_| !dry_run) {
            self.state.ledger.lock().note_failure(budget, self.uptime);
        }
        let (may_allow, cause) = (fallback.covers_for(Action::Allow, cause), cause.as_str());
        if let Some(doubt) = self.doubt() {
            return self.refuse(fallback.action(), cause, Some(doubt));
        }
        let (action, verdict) = match (
            self.recall().filter(|verdict| may_allow || !verdict.allowed),
            fallback.action(),
        ) {
            (Some(verdict), _) => (Taken::Remembered, verdict),
            (None, Action::Allow) => {
                let patch = fallback
                    .mutate()
                    .map_or(Some(Vec::new()), |m| m.patch_for(self.subject.review));
                let Some(patch) = patch else {
                    return Decision::defer(
                        cause,
                        Some("fallback.mutate does not apply to this object"),
                    );
                };
                (Taken::Allow, Verdict { patch, ..Verdict::allow() })
            }
            (None, action) => return self.refuse(action, cause, None),
        };
        if let Some(budget) = fallback.budget().filter(|_| verdict.allowed)
            && let Err(reason) = self.state.ledger.lock().spend(budget, self.uptime, dry_run)
        {
            let then = if fallback.action() == Action::Deny {
                Action::Deny
            } else {
                if budget.then == super::Refusal::Deny { Action::Deny } else { Action::Defer }
            };
            return Decision { budget_spent: true, ..self.refuse(then, cause, Some(reason)) };
        }
        let what = match action {
            Taken::Remembered => "repeated the webhook's answer to an equivalent request",
            _ => "admitted this request without the webhook's check",
        };
        self.sign(action, cause, verdict, &format!("{what} ({cause}){}", self.message()))
    }

    /// The webhook gave a verdict. `None` leaves it as it is.
    pub(crate) fn on_verdict(&self, verdict: &Verdict) -> Option<Decision> {
        let amended = self.amend(verdict);
        let is_failure =
            verdict.is_internal_error() && self.rule.fallback.covers(Cause::InternalError);
        if is_failure && amended.is_none() {
            return Some(self.on_failure(Cause::InternalError));
        }
        if self.rule.fallback.remember().is_some()
            && let Some(identity) = Identity::of(&self.subject)
        {
            self.state.memory.lock().store(identity, verdict, self.uptime);
        }
        amended
    }

    /// The webhook's answer is too large to decode, so its patch cannot be held to `protect`.
    pub(crate) fn on_opaque(&self) -> Option<Decision> {
        let reason = Some("the answer is too large to decode, so `protect` cannot hold");
        (!self.rule.protect.is_empty())
            .then(|| self.refuse(self.rule.fallback.action(), "patch", reason))
    }

    fn doubt(&self) -> Option<&'static str> {
        self.doubt
            .or(self.subject.oversized.then_some(OVERSIZED))
            .or_else(|| self.subject.review.objects().is_none().then_some(UNREADABLE))
    }

    /// A remembered verdict passes through `waive` and `protect` as they stand today.
    fn recall(&self) -> Option<Verdict> {
        let within = self.rule.fallback.remember()?;
        let identity = Identity::of(&self.subject)?;
        let entry = self.state.memory.lock().find(&identity, within, self.uptime)?;
        let verdict = entry.fit_to(identity)?;
        self.amend(&verdict).map_or(Some(verdict), |amended| amended.verdict)
    }

    fn amend(&self, verdict: &Verdict) -> Option<Decision> {
        let rule = self.rule;
        if !verdict.allowed {
            let waived =
                rule.waive.iter().any(|waiver| waiver.applies(&verdict.message, self.date));
            return (waived && self.doubt().is_none()).then(|| {
                let what = format!("waived the webhook's denial: {}", verdict.message);
                self.sign(
                    Taken::Waive,
                    "denial",
                    Verdict { allowed: true, ..verdict.clone() },
                    &what,
                )
            });
        }
        if rule.protect.is_empty() || verdict.patch.is_empty() {
            return None;
        }
        let refuse = |reason| Some(self.refuse(rule.fallback.action(), "patch", Some(reason)));
        match protect::trim(&rule.protect, &self.subject, &verdict.patch) {
            Ok(None) => None,
            Err(reason) => refuse(reason),
            // Neither the trimmed patch nor the whole one is known to be right.
            Ok(Some(_)) if self.doubt.is_some() => refuse(self.doubt?),
            Ok(Some(trimmed)) => {
                let what =
                    format!("held back the webhook's patch to {}", trimmed.held_back.join(", "));
                Some(self.sign(
                    Taken::Protect,
                    "patch",
                    Verdict { patch: trimmed.patch, ..verdict.clone() },
                    &what,
                ))
            }
        }
    }

    /// Denies if `action` does, and otherwise defers.
    fn refuse(
        &self,
        action: Action,
        cause: &'static str,
        reason: Option<&'static str>,
    ) -> Decision {
        if action != Action::Deny {
            return Decision::defer(cause, reason);
        }
        let field = self.rule.matcher.changed_field(&self.subject).ok().flatten();
        let what = match field {
            Some(field) => {
                format!("refused a change to {} ({cause})", text::clip(&field.to_string(), 200))
            }
            None => format!("refused this request ({cause})"),
        };
        let because = reason.map(|reason| format!("; {reason}")).unwrap_or_default();
        let message = format!(
            "failopen: rule \"{}\" {what}{}. The webhook is not answering: this is an outage, not a policy verdict{because}",
            self.rule.name,
            self.message(),
        );
        let message = text::inert(&message).into();
        let verdict = Verdict {
            code: 503,
            reason: "ServiceUnavailable".into(),
            message,
            ..Verdict::default()
        };
        Decision { reason, ..self.sign(Taken::Deny, cause, verdict, &what) }
    }

    fn message(&self) -> String {
        let message = self.rule.fallback.message.as_deref();
        let words = message.map(|message| message.split_whitespace().collect::<Vec<_>>().join(" "));
        words.map(|words| format!(": {}", words.trim_end_matches('.'))).unwrap_or_default()
    }

    /// Adds the warning and the audit annotations. The warning goes first and is kept short and
    /// plain, because the apiserver drops those past its limit or with control characters.
    fn sign(
        &self,
        action: Taken,
        cause: &'static str,
        mut verdict: Verdict,
        what: &str,
    ) -> Decision {
        let rule = &self.rule.name;
        let warning = format!("failopen: rule \"{rule}\" {what}");
        verdict.warnings.insert(0, text::clip(&text::inert(&warning), 1024).into());
        for (key, value) in [("action", action.as_str()), ("rule", rule), ("cause", cause)] {
            verdict.annotations.insert(format!("failopen-{key}"), value.into());
        }
        Decision { action, cause, verdict: Some(verdict), reason: None, budget_spent: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Review;
    use crate::fixtures;

    fn case<'a>(rule: &'a Rule, state: &'a RuleState, review: &'a Review) -> Case<'a> {
        let subject = Subject { review, path: "/", namespace_labels: None, oversized: false };
        Case {
            rule,
            state,
            subject,
            doubt: None,
            uptime: Duration::ZERO,
            date: Timestamp::UNIX_EPOCH,
        }
    }

    #[test]
    fn each_action_covers_its_default_causes() {
        let review = fixtures::review("pod-create");
        for (fallback, expected) in [
            ("allow", "allow allow allow defer defer defer"),
            ("deny", "deny deny deny deny deny defer"),
            ("defer", "defer defer defer defer defer defer"),
            (
                "{action: allow, causes: [overloaded, internalError]}",
                "defer defer defer defer allow allow",
            ),
        ] {
            let (rule, state) = (
                fixtures::rule(&format!("timeout: 1s, fallback: {fallback}")),
                RuleState::default(),
            );
            let taken = Cause::ALL
                .iter()
                .map(|cause| case(&rule, &state, &review).on_failure(*cause).action.as_str());
            assert_eq!(taken.collect::<Vec<_>>().join(" "), expected);
        }
    }

    #[test]
    fn in_doubt_nothing_allows() {
        let whole = fixtures::review("pod-create");
        let cut = Review::read(&whole.body().slice(..1000)).unwrap();
        for (action, expected) in [("allow", Taken::Defer), ("deny", Taken::Deny)] {
            let keys = format!(
                "timeout: 1s, waive: [{{message: x}}], fallback: {{action: {action}, remember: 1h}}"
            );
            let (rule, state) = (fixtures::rule(&keys), RuleState::default());
            let sure = case(&rule, &state, &whole);
            sure.on_verdict(&Verdict::allow());
            assert_eq!(sure.on_failure(Cause::Timeout).action, Taken::Remembered);
            let oversized = Case { subject: Subject { oversized: true, ..sure.subject }, ..sure };
            for doubtful in
                [Case { doubt: Some("why"), ..sure }, oversized, case(&rule, &state, &cut)]
            {
                assert_eq!(doubtful.on_failure(Cause::Timeout).action, expected);
                assert!(
                    doubtful
                        .on_verdict(&Verdict { message: "x".into(), ..Verdict::default() })
                        .is_none()
                );
            }
        }
    }

    #[test]
    fn a_denying_rule_repeats_no_allow_for_a_cause_that_a_caller_chooses() {
        let rule = fixtures::rule("timeout: 1s, fallback: {action: deny, remember: 1h}");
        let (state, review) = (RuleState::default(), fixtures::review("pod-create"));
        case(&rule, &state, &review).on_verdict(&Verdict::allow());
        let taken = [Cause::Timeout, Cause::CallerDeadline, Cause::Overloaded]
            .map(|cause| case(&rule, &state, &review).on_failure(cause).action);
        assert_eq!(taken, [Taken::Remembered, Taken::Deny, Taken::Deny]);
    }

    #[test]
    fn dry_runs_and_remembered_denials_spend_no_budget() {
        let rule = fixtures::rule(
            "timeout: 1s, fallback: {action: allow, remember: 1h, budget: {allows: 1, then: deny}}",
        );
        let state = RuleState::default();
        let [dry, denied, pod] =
            ["configmap-create-dry-run", "secret-create", "pod-create"].map(fixtures::review);
        case(&rule, &state, &denied).on_verdict(&Verdict::default());
        let outcomes = [&dry, &denied, &pod, &pod, &dry].map(|review| {
            let decision = case(&rule, &state, review).on_failure(Cause::Timeout);
            format!("{} {}", decision.action, decision.admits())
        });
        assert_eq!(
            outcomes,
            ["allow true", "remembered false", "allow true", "deny false", "deny false"]
        );
    }
}

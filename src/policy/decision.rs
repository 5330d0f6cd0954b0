//! An answer that is not the webhook's own, with its message, warning and audit annotations.

use std::fmt;

use super::outcome::{Cause, Reason};
use super::rule::{Override, Refusal, Rule};
use super::subject::{Parsed, Subject};
use crate::admission::{Review, Verdict};
use crate::text;
use crate::words::words;

#[derive(Debug)]
pub(crate) struct Decision {
    pub(crate) action: Taken,
    pub(crate) trigger: Trigger,
    /// `None` defers.
    pub(crate) verdict: Option<Verdict>,
    pub(crate) reason: Option<Reason>,
    pub(crate) is_overridden: bool,
}

words!(
    /// The `action` of a log record, a metric and an audit annotation.
    Taken { Allow = "allow", Deny = "deny", Defer = "defer", Remembered = "remembered", Waive = "waive", Protect = "protect" }
);

/// The `cause` of a log record, a metric and an audit annotation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Trigger {
    Failure(Cause),
    /// A denial that matches `waive`.
    Denial,
    /// A patch that `protect` applies to.
    Patch,
}

impl Decision {
    pub(crate) fn admits(&self) -> bool {
        self.verdict.as_ref().is_some_and(|verdict| verdict.allowed)
    }

    /// Tells the caller and the audit log that an operator's override made this decision.
    pub(super) fn under(mut self, Override { note, .. }: &Override) -> Self {
        if let Some(verdict) = &mut self.verdict {
            let said = verdict.warnings.first_mut().into_iter();
            said.chain((!verdict.allowed).then_some(&mut verdict.message))
                .for_each(|it| *it += &format!("; {note}"));
            verdict.annotations.insert("failopen-override".into(), note.clone());
        }
        Self { is_overridden: true, ..self }
    }

    /// Lets `report` match an audit event with the proxy's own record of that review.
    pub(super) fn of(mut self, review: &Review) -> Self {
        if let Some(verdict) = &mut self.verdict {
            verdict
                .annotations
                .insert("failopen-uid".into(), text::clip(&review.request.uid, 512).into());
        }
        self
    }

    pub(super) fn defer(trigger: Trigger, reason: Option<Reason>) -> Self {
        Self { action: Taken::Defer, trigger, verdict: None, reason, is_overridden: false }
    }

    pub(super) fn refuse(
        rule: &Rule,
        subject: &Subject,
        refusal: Refusal,
        trigger: Trigger,
        reason: Option<Reason>,
    ) -> Self {
        if refusal == Refusal::Defer {
            return Self::defer(trigger, reason);
        }
        let what = match Parsed::new(subject).changed_field(&rule.matcher.changed).ok().flatten() {
            Some(field) => {
                format!("refused a change to {} ({trigger})", text::clip(&field.to_string(), 200))
            }
            None => format!("refused this request ({trigger})"),
        };
        let because = reason.map(|reason| format!("; {reason}")).unwrap_or_default();
        let said = match (reason, rule.fallback.require()) {
            (Some(Reason::Unmet(index)), Some(require)) => after_a_colon(&require.message(index)),
            _ => own_message(rule),
        };
        let state = match reason {
            Some(Reason::NoOutage) => "The webhook gave no verdict on it",
            _ => "The webhook is not answering: this is an outage, not a policy verdict",
        };
        let message = format!("failopen: rule \"{}\" {what}{said}. {state}{because}", rule.name);
        let verdict = Verdict {
            code: 503,
            reason: "ServiceUnavailable".into(),
            message: text::inert(&message).into(),
            ..Verdict::default()
        };
        Self { reason, ..Self::signed(rule, Taken::Deny, trigger, verdict, &what) }
    }

    /// Adds the warning and the audit annotations. The warning goes first and is kept short and
    /// plain, because the apiserver drops those past its limit or with control characters.
    pub(super) fn signed(
        rule: &Rule,
        action: Taken,
        trigger: Trigger,
        mut verdict: Verdict,
        what: &str,
    ) -> Self {
        let rule = &rule.name;
        let warning = format!("failopen: rule \"{rule}\" {what}");
        verdict.warnings.insert(0, text::clip(&text::inert(&warning), 1024).into());
        for (key, value) in
            [("action", action.as_str()), ("rule", rule), ("cause", trigger.as_str())]
        {
            verdict.annotations.insert(format!("failopen-{key}"), value.into());
        }
        Self { action, trigger, verdict: Some(verdict), reason: None, is_overridden: false }
    }
}

/// The rule's `fallback.message`, or nothing.
pub(super) fn own_message(rule: &Rule) -> String {
    rule.fallback.message.as_deref().map(after_a_colon).unwrap_or_default()
}

fn after_a_colon(message: &str) -> String {
    format!(": {}", message.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches('.'))
}

impl Trigger {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Failure(cause) => cause.as_str(),
            Self::Denial => "denial",
            Self::Patch => "patch",
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

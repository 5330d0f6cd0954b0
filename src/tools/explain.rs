//! Takes one review through the proxy's own policy code.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Error, input};
use crate::admission::{Review, Verdict};
use crate::config::Config;
use crate::config::document::Source;
use crate::config::value::Span;
use crate::policy::{
    self, Cause, Decision, Fit, Labels, Outcome, Rule, Selected, Selection, StateView, Subject,
    Trigger,
};

/// A review, and what the webhook does with it.
pub(crate) struct Scenario {
    pub(crate) review: Review,
    pub(crate) path: String,
    pub(crate) webhook: WebhookBehaviour,
    /// The webhook's earlier verdict on an equivalent review, for `remember`.
    pub(crate) earlier: Option<Verdict>,
    pub(crate) namespace_labels: Option<Labels>,
    pub(crate) caller_timeout: Duration,
    pub(crate) date: Timestamp,
}

/// What the webhook does.
pub(crate) enum WebhookBehaviour {
    Answers(Verdict),
    Fails(Cause),
}

pub(crate) struct Explanation<'a> {
    /// The rules before the one that matched, and why each was skipped.
    earlier: Vec<(&'a str, String)>,
    pub(crate) rule: Option<&'a Rule>,
    /// `None` if the webhook's own answer stands.
    pub(crate) decision: Option<Decision>,
    /// The expression of `require` that did not hold, and why.
    pub(crate) unmet: Option<String>,
}

/// A denial with this message, or an allow with this patch.
pub(crate) fn verdict(denial: Option<String>, patch: Option<Vec<Value>>) -> Option<Verdict> {
    let patched = |patch: Vec<Value>| Verdict {
        patch: if patch.is_empty() { Vec::new() } else { json!(patch).to_string().into() },
        ..Verdict::allow()
    };
    denial
        .map(|message| Verdict { code: 403, message, ..Verdict::default() })
        .or(patch.map(patched))
}

pub(crate) fn read_review(path: &std::path::Path) -> Result<Review, Error> {
    let (name, bytes) = input::read(path)?;
    let source = Source::new(&name, &bytes)?;
    if let Some(review) = Review::read_in_any_order(&source.text.clone().into()) {
        return Ok(review);
    }
    // A syntax error would quote the file, which may hold a Secret.
    let documents = source.documents().map_err(|problem| problem.summary().to_owned())?;
    let review = documents
        .first()
        .and_then(|document| Review::read_in_any_order(&document.value.to_string().into()));
    Ok(review.ok_or(format!(
        "{name}: this is not an AdmissionReview with request.uid, .resource and .operation. The proxy only forwards \
         anything else. To try a plain manifest, use `failopen test`"
    ))?)
}

impl Scenario {
    pub(crate) fn explain<'a>(&self, config: &'a Config) -> Explanation<'a> {
        let subject = Subject {
            review: &self.review,
            path: &self.path,
            namespace_labels: self.namespace_labels.as_ref(),
            not_parsed: config.limits.oversized(self.review.body()),
        };
        let selection = Selection::of(&config.rules, &subject);
        let (selected, shadows) = (selection.deciding(self.outcome(None)), &selection.shadows);
        let decide = |selected: Option<Selected>| {
            self.decide(selected.map(|selected| selected.among(&config.rules)), &subject)
        };
        let passed_over = config
            .rules
            .iter()
            .enumerate()
            .take(selected.map_or(usize::MAX, |selected| selected.rule));
        let earlier = passed_over.map(|(index, rule)| {
            let why = match (rule.fit(&subject), shadows.iter().find(|shadow| shadow.rule == index))
            {
                (Fit::Misses("except"), _) => "an `except` entry holds".into(),
                (Fit::Misses(key), _) => format!("`{key}` does not hold"),
                (Fit::Unknown(why), None) => why.to_string(),
                (_, shadow) => format!(
                    "a shadow rule, which would {}",
                    action(shadow.and_then(|shadow| decide(Some(*shadow))).as_ref())
                ),
            };
            (rule.name.as_str(), why)
        });
        let (rule, decision) = (selected.map(|it| &config.rules[it.rule]), decide(selected));
        let unmet = || rule?.fallback.require()?.describe(decision.as_ref()?.reason?, &subject);
        Explanation { earlier: earlier.collect(), rule, unmet: unmet(), decision }
    }

    fn outcome(&self, rule: Option<&Rule>) -> Outcome<'_> {
        match &self.webhook {
            WebhookBehaviour::Answers(verdict) => Outcome::Verdict(verdict),
            // A hang counts as `timeout` or `callerDeadline`, depending on which deadline comes
            // first.
            WebhookBehaviour::Fails(Cause::Timeout) => {
                let deadline = rule.and_then(|rule| rule.deadline(self.caller_timeout));
                Outcome::NoVerdict(deadline.map_or(Cause::Timeout, |(_, cause)| cause))
            }
            WebhookBehaviour::Fails(cause) => Outcome::NoVerdict(*cause),
        }
    }

    fn decide(&self, selected: Option<Selected<&Rule>>, subject: &Subject) -> Option<Decision> {
        let fresh = StateView { date: self.date, ..StateView::FRESH };
        let remembered = self.earlier.as_ref().and_then(|earlier| {
            policy::decide(selected, subject, Outcome::Verdict(earlier), fresh).remember?.1
        });
        let state = StateView { recall: &|_| remembered.clone(), ..fresh };
        policy::decide(selected, subject, self.outcome(selected.map(|s| s.rule)), state).decision
    }
}

impl WebhookBehaviour {
    /// From a cause, a verdict, or neither for a hang. `None` if the two do not go together.
    ///
    /// `internalError` and `badPatch` are verdicts, which a rule may or may not take for failures.
    pub(crate) fn new(cause: Option<Cause>, verdict: Option<Verdict>) -> Option<Self> {
        Some(match (cause, verdict) {
            (Some(Cause::InternalError), verdict) => {
                let denial =
                    Some(verdict.unwrap_or_default()).filter(|verdict| !verdict.allowed)?;
                Self::Answers(Verdict { code: 500, ..denial })
            }
            (Some(Cause::BadPatch), None) => {
                let patch = json!([{"op": "remove", "path": "/no such field"}]);
                Self::Answers(Verdict { patch: patch.to_string().into(), ..Verdict::allow() })
            }
            (Some(_), Some(_)) => return None,
            (None, Some(verdict)) => Self::Answers(verdict),
            (cause, None) => Self::Fails(cause.unwrap_or(Cause::Timeout)),
        })
    }
}

/// The name of the decision's action, or `pass` if the webhook's own answer stands.
pub(crate) fn action(decision: Option<&Decision>) -> &'static str {
    decision.map_or("pass", |decision| decision.action.as_str())
}

impl Explanation<'_> {
    fn verdict(&self) -> Option<&Verdict> {
        self.decision.as_ref()?.verdict.as_ref()
    }

    fn deadline(&self, scenario: &Scenario) -> Option<Duration> {
        Some(self.rule?.deadline(scenario.caller_timeout)?.0)
    }

    pub(crate) fn to_json(&self, scenario: &Scenario) -> Value {
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).ok();
        json!({
            "rule": self.rule.map(|rule| &rule.name),
            "action": action(self.decision.as_ref()),
            "cause": self.decision.as_ref().map(|decision| decision.trigger.as_str()),
            "reason": self.decision.as_ref().and_then(|decision| Some(decision.reason?.to_string())),
            "require": self.unmet,
            "deadlineMs": self.deadline(scenario).map(|after| after.as_millis() as u64),
            "earlier": self.earlier.iter().map(|(rule, why)| json!({"rule": rule, "why": why})).collect::<Value>(),
            "patch": self.verdict().and_then(|verdict| parse(&verdict.patch)),
            "answer": self.verdict().and_then(|verdict| parse(&verdict.encode(&scenario.review))),
        })
    }

    pub(crate) fn to_text(&self, scenario: &Scenario) -> String {
        let request = &scenario.review.request;
        let join = |a: &str, b: &str| {
            [a, b].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
        };
        let (resource, object) = (
            join(&request.resource.resource, &request.sub_resource),
            join(&request.namespace, &scenario.review.name().unwrap_or_default()),
        );
        let mut rows = vec![(
            "review",
            format!(
                "{} {resource} {object} by {} on {}",
                request.operation, request.user_info.username, scenario.path
            ),
        )];
        rows.extend(self.earlier.iter().map(|(rule, why)| ("skipped", format!("{rule}: {why}"))));
        rows.push(("rule", self.rule.map_or("none".into(), |rule| rule.name.clone())));
        rows.push((
            "deadline",
            self.deadline(scenario)
                .map_or("none set by the proxy".into(), |after| Span(after).to_string()),
        ));
        rows.push((
            "action",
            match &self.decision {
                None => "pass: the webhook's answer goes through unchanged".into(),
                Some(Decision { verdict: None, trigger, .. }) => match trigger {
                    Trigger::Failure(Cause::InternalError) => {
                        "defer: the webhook's denial stands".into()
                    }
                    Trigger::Failure(Cause::BadPatch) => {
                        "defer: the webhook's patch fails the request".into()
                    }
                    _ => format!("defer on {trigger}: the webhook's failurePolicy decides"),
                },
                Some(decision) => format!("{} on {}", decision.action, decision.trigger),
            },
        ));
        rows.extend(
            self.decision
                .as_ref()
                .and_then(|decision| decision.reason)
                .map(|reason| ("reason", reason.to_string())),
        );
        rows.extend(self.unmet.clone().map(|expression| ("require", expression)));
        if let Some(verdict) = self.verdict() {
            rows.extend((!verdict.allowed).then(|| ("message", verdict.message.clone())));
            rows.extend(verdict.warnings.iter().map(|warning| ("warning", warning.clone())));
            rows.extend(
                (!verdict.patch.is_empty())
                    .then(|| ("patch", String::from_utf8_lossy(&verdict.patch).into())),
            );
        }
        if let Some(timeout) = self
            .rule
            .and_then(|rule| rule.timeout())
            .filter(|timeout| Some(*timeout) > self.deadline(scenario))
        {
            rows.push((
                "note",
                format!(
                    "`timeout: {}` needs `timeoutSeconds: {}`",
                    Span(timeout),
                    policy::deadline::seconds_needed(timeout)
                ),
            ));
        }
        let trigger = self.decision.as_ref().map(|decision| decision.trigger);
        if let (Some(Rule { fallback, .. }), Some(Trigger::Failure(cause))) = (self.rule, trigger) {
            let remember =
                if scenario.earlier.is_none() { fallback.remember().map(Span) } else { None };
            rows.extend(remember.map(|within| ("note", format!("an answer to an equivalent review within {within} would come first (try --remembered)"))));
            let needs_outage =
                fallback.confirm && fallback.covers(cause) && cause != Cause::BadPatch;
            if needs_outage && fallback.can_allow() {
                let note =
                    "only in an outage, when no replica gives any verdict on this path (`confirm`)";
                rows.push(("note", note.into()));
            }
            rows.extend(
                fallback
                    .budget()
                    .map(|budget| ("note", format!("once the budget is spent: {}", budget.then))),
            );
        }
        rows.iter()
            .map(|(label, text)| format!("{label:9}{}", crate::text::inert(text)))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

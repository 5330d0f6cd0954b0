//! `failopen explain`: one review through the proxy's own policy code.

use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Error, Outcome, Output, io};
use crate::admission::{Review, Verdict};
use crate::config::Config;
use crate::config::document::Source;
use crate::config::value::Span;
use crate::policy::{self, Case, Cause, Decision, Fit, Labels, Rule, RuleState, Selected, Subject};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A configuration, bare or in a ConfigMap
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The path that the apiserver calls
    #[arg(long, default_value = "/")]
    path: String,
    /// How the webhook fails: timeout, unavailable, badResponse, callerDeadline, overloaded or internalError
    #[arg(long, conflicts_with_all = ["denial", "patch"])]
    cause: Option<Cause>,
    /// Instead of failing, the webhook denies with this message (for `waive`)
    #[arg(long, value_name = "MESSAGE", conflicts_with = "patch")]
    denial: Option<String>,
    /// Instead of failing, the webhook allows with this JSON Patch (for `protect`)
    #[arg(long, value_name = "JSON")]
    patch: Option<String>,
    /// The webhook has lately allowed an equivalent review (for `remember`)
    #[arg(long)]
    remembered: bool,
    /// The labels of the review's namespace (for `namespaceSelector`)
    #[arg(long, value_name = "KEY=VALUE,...")]
    namespace_labels: Option<String>,
    /// The webhook's timeoutSeconds
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..=30))]
    timeout_seconds: u64,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// An AdmissionReview in JSON or YAML; - for standard input
    review: PathBuf,
}

/// A review, and what the webhook does with it.
pub(super) struct Scenario {
    pub(super) review: Review,
    pub(super) path: String,
    /// `Ok` is the webhook's verdict.
    pub(super) webhook: Result<Verdict, Cause>,
    /// Its earlier verdict on an equivalent review.
    pub(super) earlier: Option<Verdict>,
    pub(super) namespace_labels: Option<Labels>,
    pub(super) caller_timeout: Duration,
    pub(super) date: Timestamp,
}

pub(super) struct Explanation<'a> {
    /// The rules before the one that was met, and why each was passed over.
    earlier: Vec<(&'a str, String)>,
    pub(super) rule: Option<&'a Rule>,
    /// `None` if the webhook's own answer stands.
    pub(super) decision: Option<Decision>,
}

pub(super) fn run(args: &Args) -> Outcome {
    let (config, _) = io::read_config(&args.config)?;
    let labels = |list: &String| {
        list.split(',')
            .filter(|pair| !pair.is_empty())
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .map(|(k, v)| (k.into(), v.into()))
            .collect()
    };
    let patch = args.patch.as_deref().map(serde_json::from_str::<Vec<Value>>).transpose();
    let patch =
        patch.map_err(|error| format!("--patch: {error}; give a JSON array of operations"))?;
    let scenario = Scenario {
        review: read_review(&args.review)?,
        path: args.path.split('?').next().unwrap_or_default().into(),
        webhook: verdict(args.denial.clone(), patch).ok_or(args.cause.unwrap_or(Cause::Timeout)),
        earlier: args.remembered.then(Verdict::allow),
        namespace_labels: args.namespace_labels.as_ref().map(labels),
        caller_timeout: Duration::from_secs(args.timeout_seconds),
        date: Timestamp::now(),
    };
    let explanation = scenario.explain(&config);
    match args.output {
        Output::Json => io::print_json(&explanation.to_json(&scenario))?,
        Output::Text => io::print(&explanation.to_text(&scenario))?,
    }
    Ok(true)
}

/// A denial with this message, or an allow with this patch.
pub(super) fn verdict(denial: Option<String>, patch: Option<Vec<Value>>) -> Option<Verdict> {
    let patched = |patch: Vec<Value>| Verdict {
        patch: if patch.is_empty() { Vec::new() } else { json!(patch).to_string().into() },
        ..Verdict::allow()
    };
    denial
        .map(|message| Verdict { code: 403, message, ..Verdict::default() })
        .or(patch.map(patched))
}

pub(super) fn read_review(path: &std::path::Path) -> Result<Review, Error> {
    let (name, bytes) = io::read(path)?;
    let source = Source::new(&name, &bytes)?;
    if let Some(review) = Review::read(&source.text.clone().into()) {
        return Ok(review);
    }
    // A syntax error would quote the file, which may hold a Secret.
    let documents = source.documents().map_err(|problem| problem.summary().to_owned())?;
    let review =
        documents.first().and_then(|document| Review::read(&document.value.to_string().into()));
    Ok(review.ok_or(format!(
        "{name}: this is not an AdmissionReview with request.uid, .resource and .operation. The proxy only forwards \
         anything else. To try a plain manifest, use `failopen test`"
    ))?)
}

impl Scenario {
    pub(super) fn explain<'a>(&self, config: &'a Config) -> Explanation<'a> {
        let subject = Subject {
            review: &self.review,
            path: &self.path,
            namespace_labels: self.namespace_labels.as_ref(),
            oversized: self.review.body().len() > config.limits.fallback_bytes.0,
        };
        let (selected, shadows) = policy::select(&config.rules, &subject);
        let selected = selected
            .map(|selected| if self.webhook.is_ok() { selected.for_answer() } else { selected });
        let decide = |selected: Selected| {
            self.decide(&config.rules[selected.index], subject, selected.doubt)
        };
        let passed_over = config
            .rules
            .iter()
            .enumerate()
            .take(selected.map_or(usize::MAX, |selected| selected.index));
        let earlier = passed_over.map(|(index, rule)| {
            let why =
                match (rule.fit(&subject), shadows.iter().find(|shadow| shadow.index == index)) {
                    (Fit::Misses("except"), _) => "an `except` entry holds".into(),
                    (Fit::Misses(key), _) => format!("`{key}` does not hold"),
                    (Fit::Unknown(why), None) => why.into(),
                    (_, shadow) => format!(
                        "a shadow, which would {}",
                        action(shadow.and_then(|shadow| decide(*shadow)).as_ref())
                    ),
                };
            (rule.name.as_str(), why)
        });
        let unmatched = || {
            self.webhook
                .as_ref()
                .err()
                .filter(|cause| **cause != Cause::InternalError)
                .map(|cause| Decision::unmatched(*cause))
        };
        Explanation {
            earlier: earlier.collect(),
            rule: selected.map(|selected| &config.rules[selected.index]),
            decision: selected.map_or_else(unmatched, decide),
        }
    }

    fn decide(
        &self,
        rule: &Rule,
        subject: Subject,
        doubt: Option<&'static str>,
    ) -> Option<Decision> {
        let case = Case {
            rule,
            state: &RuleState::default(),
            subject,
            doubt,
            uptime: Duration::ZERO,
            date: self.date,
        };
        if let Some(earlier) = &self.earlier {
            case.on_verdict(earlier);
        }
        match &self.webhook {
            Ok(verdict) => case.on_verdict(verdict),
            Err(Cause::InternalError) if !rule.fallback.covers(Cause::InternalError) => None,
            // A hang ends under whichever cause the rule's deadline has.
            Err(Cause::Timeout) => Some(case.on_failure(
                rule.deadline(self.caller_timeout).map_or(Cause::Timeout, |(_, cause)| cause),
            )),
            Err(cause) => Some(case.on_failure(*cause)),
        }
    }
}

/// `pass` where the webhook's own answer stands.
pub(super) fn action(decision: Option<&Decision>) -> &'static str {
    decision.map_or("pass", |decision| decision.action.as_str())
}

impl Explanation<'_> {
    fn verdict(&self) -> Option<&Verdict> {
        self.decision.as_ref()?.verdict.as_ref()
    }

    fn deadline(&self, scenario: &Scenario) -> Option<Duration> {
        Some(self.rule?.deadline(scenario.caller_timeout)?.0)
    }

    fn to_json(&self, scenario: &Scenario) -> Value {
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).ok();
        json!({
            "rule": self.rule.map(|rule| &rule.name),
            "action": action(self.decision.as_ref()),
            "cause": self.decision.as_ref().map(|decision| decision.cause),
            "reason": self.decision.as_ref().and_then(|decision| decision.reason),
            "deadlineMs": self.deadline(scenario).map(|after| after.as_millis() as u64),
            "earlier": self.earlier.iter().map(|(rule, why)| json!({"rule": rule, "why": why})).collect::<Value>(),
            "patch": self.verdict().and_then(|verdict| parse(&verdict.patch)),
            "answer": self.verdict().and_then(|verdict| parse(&verdict.encode(&scenario.review))),
        })
    }

    fn to_text(&self, scenario: &Scenario) -> String {
        let request = &scenario.review.request;
        let join = |a: &str, b: &str| {
            [a, b].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
        };
        let (resource, object) = (
            join(&request.resource.resource, &request.sub_resource),
            join(&request.namespace, scenario.review.name().unwrap_or_default()),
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
                .map_or("none of the proxy's".into(), |after| Span(after).to_string()),
        ));
        rows.push((
            "action",
            match &self.decision {
                None => "pass: the webhook's answer goes through unchanged".into(),
                Some(Decision { verdict: None, cause, .. })
                    if *cause == Cause::InternalError.as_str() =>
                {
                    "defer: the webhook's denial stands".into()
                }
                Some(Decision { verdict: None, cause, .. }) => {
                    format!("defer on {cause}: the webhook's failurePolicy decides")
                }
                Some(decision) => format!("{} on {}", decision.action, decision.cause),
            },
        ));
        rows.extend(
            self.decision
                .as_ref()
                .and_then(|decision| decision.reason)
                .map(|reason| ("reason", reason.into())),
        );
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
            .and_then(|rule| rule.timeout)
            .filter(|timeout| Some(timeout.0) > self.deadline(scenario))
        {
            rows.push((
                "note",
                format!(
                    "`timeout: {timeout}` needs `timeoutSeconds: {}`",
                    policy::deadline::seconds_needed(timeout.0)
                ),
            ));
        }
        if let Some(Rule { fallback, .. }) = self.rule.filter(|_| scenario.webhook.is_err()) {
            let remember = fallback.remember.filter(|_| scenario.earlier.is_none());
            rows.extend(remember.map(|within| ("note", format!("an answer to an equivalent review within {within} would come first (try --remembered)"))));
            rows.extend(
                fallback
                    .budget
                    .map(|budget| ("note", format!("once the budget is spent: {}", budget.then))),
            );
        }
        rows.iter()
            .map(|(label, text)| format!("{label:9}{}", crate::text::inert(text)))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

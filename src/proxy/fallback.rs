//! Asks `decide` what to make of a call, and carries out its plan.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::call::Call;
use super::drills::{DrillMark, Drills};
use super::intake::Intake;
use super::layer::Next;
use super::parser_thread::{LARGE_REVIEW_BYTES, ParserThread};
use super::recheck::Rechecks;
use super::respond;
use super::state::Budgets;
use crate::admission::{Answer, Doubt};
use crate::audit::{self, Conclusion, Context, Event, Own, Profile};
use crate::net::handler::Response;
use crate::policy::{
    Cause, OutageClock, Outcome, Plan, Reason, Rule, Selected, StateView, Subject, decide,
};
use crate::telemetry::log;
use crate::text;
use crate::upstream::{Answered, Asked, Called, Failed, Failure};
use crate::wire::Drilled;

/// The shared state that a decision updates.
pub(super) struct Ledger {
    pub(super) budgets: Arc<Budgets>,
    pub(super) rechecks: Arc<Rechecks>,
    pub(super) profile: Arc<Profile>,
    pub(super) drills: Arc<Drills>,
}

pub(super) async fn fallback(
    (ledger, parser): &(Arc<Ledger>, ParserThread),
    (call, refused): Intake,
    mut next: impl Next<Arc<Call>, Asked, Infallible>,
) -> Result<Response, Infallible> {
    if let Some(ticket) = call.review.as_ref().and_then(|it| ledger.drills.ticket(it)) {
        let (ledger, by) = (ledger.clone(), call.last_moment());
        return Ok(Box::pin(
            parser.run(by, move |not_parsed| drill(&ledger, &call, ticket, not_parsed)),
        )
        .await);
    }
    let waiting = Waiting { ledger: ledger.clone(), call: call.clone(), has_ended: false };
    let unsent = |failed| Asked { called: Err(failed), is_outage: false };
    let asked = match refused {
        Some(failure) => unsent(failure.in_doubt(Doubt::ReviewUnread)),
        None => {
            let asked = AssertUnwindSafe(next.call(call.clone())).catch_unwind().await;
            asked.unwrap_or_else(|_| Ok(unsent(fault())))?
        }
    };
    if !is_heavy(&call, &asked.called) {
        return Ok(waiting.end(asked, None));
    }
    Ok(Box::pin(parser.run(call.last_moment(), |not_parsed| waiting.end(asked, not_parsed))).await)
}

/// Whether the decision may be slow enough to need the parsing thread.
fn is_heavy(call: &Call, called: &Called) -> bool {
    let answer_bytes = called.as_ref().map_or(0, |answered| answered.reply.body().len());
    let is_large = call.body.len() + answer_bytes >= LARGE_REVIEW_BYTES;
    let outcome = outcome(called);
    let selected =
        call.selection.deciding(outcome).into_iter().chain(call.selection.shadows.iter().copied());
    let mut rules = selected.map(|selected| &call.snapshot.config.rules[selected.rule]);
    // The size of a review says little of how long its `require` takes.
    let Outcome::Verdict(verdict) = outcome else {
        return is_large || rules.any(|rule| rule.fallback.require().is_some());
    };
    let may_fall_back = |rule: &Rule| {
        verdict.is_internal_error()
            || rule.fallback.covers(Cause::BadPatch)
            || (rule.shadow
                && rule
                    .deadline(call.caller_timeout)
                    .is_some_and(|(after, _)| call.arrived.elapsed() >= after))
    };
    rules.any(|rule| {
        // A waiver is compiled anew for a message that is not ASCII.
        (is_large && rule.inspects_verdicts())
            || !(rule.waive.is_empty() || verdict.message.is_ascii())
            || (rule.fallback.require().is_some() && may_fall_back(rule))
    })
}

fn conclude(
    Ledger { budgets, rechecks, profile, .. }: &Ledger,
    call: &Call,
    Asked { called, is_outage }: Asked,
    not_parsed: Option<Reason>,
) -> Response {
    let Some(subject) = call.subject(not_parsed) else {
        audit::record(Event::Forwarded);
        return respond::undecided(called);
    };
    let case = ReviewCall { budgets, call, subject };
    case.shadow(Some(outcome(&called)));
    let (called, (selected, plan)) = catch_decision_panic(called, |outcome| {
        let selected = call.selection.deciding(outcome);
        (selected, case.settle(selected, outcome, is_outage))
    })
    .unwrap_or_else(|denial| (Ok(*denial), (call.selection.first, Plan::default())));
    let is_verdict =
        selected.map_or(own(&called) != Own::Passed, |_| plan.clock == Some(OutageClock::Resets));
    if is_verdict && case.may_reset_a_clock() {
        budgets.note_verdict(call.path());
    }

    let context = case.context(selected);
    if !matches!(outcome(&called), Outcome::Unreadable(_, Doubt::NoSuchPath)) {
        profile.add(&context, own(&called));
    }
    let Some(decision) = &plan.decision else {
        audit::record(Event::Review(context, Conclusion::Own(own(&called))));
        return respond::undecided(called);
    };
    let detail = called.as_ref().err().map(|failed| failed.failure.to_string());
    audit::record(Event::Review(
        context,
        Conclusion::Fallback { decision, detail, recheck: plan.recheck },
    ));
    if plan.recheck
        && let Some(verdict) = decision.verdict.as_ref()
    {
        rechecks.add(context, verdict, call.snapshot.config.limits);
    }
    respond::decided(subject.review, decision, called)
}

/// The answer that a hang would get. It is no fallback, so it is neither counted nor recorded as one.
fn drill(
    ledger: &Ledger,
    call: &Call,
    (token, write): DrillMark,
    not_parsed: Option<Reason>,
) -> Response {
    let cause = call
        .rule()
        .and_then(|rule| rule.deadline(call.caller_timeout))
        .map_or(Cause::Timeout, |it| it.1);
    let called = Err(Failure::Outage(cause).unsent());
    let Some(subject) = call.subject(not_parsed) else { return respond::undecided(called) };
    let (case, selected) = (
        ReviewCall { budgets: &ledger.budgets, call, subject },
        call.selection.deciding(outcome(&called)),
    );
    let plan = case.settle(selected, outcome(&called), cause == Cause::Timeout);
    let Some(decision) = plan.decision else { return respond::undecided(called) };
    let drilled = Drilled {
        write,
        path: text::clip(call.path(), 1024).into(),
        rule: case.context(selected).rule.map(|rule| rule.name.clone()),
        allowed: decision.verdict.as_ref().map(|verdict| verdict.allowed),
        reason: decision.reason.map(|reason| reason.to_string()),
    };
    log::info("drill", serde_json::json!(drilled));
    ledger.drills.note(&token, drilled);
    respond::decided(subject.review, &decision, called)
}

fn outcome(called: &Called) -> Outcome<'_> {
    match called {
        Ok(answered) => answered.answer.as_ref().map_or(Outcome::Again, Outcome::answered),
        Err(failed) => Outcome::failed(failed.failure.cause(), failed.evidence),
    }
}

fn may_deny(outcome: Outcome) -> bool {
    match outcome {
        Outcome::Verdict(verdict) => !verdict.allowed,
        Outcome::Unreadable(_, doubt) => doubt.is_about_the_answer(),
        _ => false,
    }
}

fn own(called: &Called) -> Own {
    match outcome(called) {
        Outcome::Verdict(verdict) if verdict.allowed => Own::Allowed,
        Outcome::Verdict(_) => Own::Denied,
        _ => Own::Passed,
    }
}

fn fault() -> Failed {
    Failure::ProxyFault.in_doubt(Doubt::ProxyFault)
}

/// Runs `decide` and catches a panic. After a panic, a webhook's denial is returned as `Err` so
/// that it still stands. Any other outcome is decided again as a proxy fault, which never allows.
fn catch_decision_panic<T>(
    called: Called,
    decide: impl Fn(Outcome) -> T,
) -> Result<(Called, T), Box<Answered>> {
    match (catch_unwind(AssertUnwindSafe(|| decide(outcome(&called)))), called) {
        (Ok(decided), called) => Ok((called, decided)),
        (Err(_), Ok(answered)) if matches!(&answered.answer, Some(Answer::Verdict(verdict)) if !verdict.allowed) => {
            Err(Box::new(answered))
        }
        (Err(_), _) => {
            let called = Err(fault());
            let decided = decide(outcome(&called));
            Ok((called, decided))
        }
    }
}

/// A call that is an admission review.
struct ReviewCall<'a> {
    budgets: &'a Budgets,
    call: &'a Call,
    subject: Subject<'a>,
}

impl ReviewCall<'_> {
    /// Decides under one rule, and makes the plan's changes to that rule's state.
    fn settle(&self, selected: Option<Selected>, outcome: Outcome, is_outage: bool) -> Plan {
        let Self { budgets, call, subject } = self;
        let memory = &call.snapshot.state(selected.map(|selected| selected.rule)).memory;
        let selected = selected.map(|selected| selected.among(&call.snapshot.config.rules));
        let rule = selected.map(|selected| selected.rule);
        let recall = |key: &_| memory.find(key, rule?.fallback.remember()?);
        let decide = |spent| {
            decide(
                selected,
                subject,
                outcome,
                StateView { is_outage, spent, recall: &recall, date: Timestamp::now() },
            )
        };
        let Some(rule) = rule else { return decide(None) };
        let mut plan = decide(budgets.spent(rule, subject.path));
        // Another review may have taken the last allow meanwhile.
        if plan.spend
            && let Err(spent) = budgets.spend(rule)
        {
            plan = decide(Some(spent));
        }
        if let Some(clock) =
            plan.clock.filter(|it| *it == OutageClock::Runs || self.may_reset_a_clock())
        {
            budgets.note(rule, subject.path, clock);
        }
        if let Some((key, verdict)) = plan.remember.take() {
            memory.store((call.peer, subject.path), key, verdict, call.snapshot.remembered_bytes);
        } else if subject.not_parsed == Some(Reason::NoTimeToParse) && may_deny(outcome) {
            // This may be a denial, but its key was not computed, so drop all remembered allows.
            memory.forget_allows();
        }
        plan
    }

    /// Only a real write can. A webhook may answer every dry run, and hang on its side effects.
    fn may_reset_a_clock(&self) -> bool {
        self.budgets.is_timing() && !self.subject.review.is_dry_run()
    }

    /// Records what each shadow rule would have done. `outcome` is `None` if the caller
    /// disconnected.
    fn shadow(&self, outcome: Option<Outcome>) {
        let call = self.call;
        for &selected in &call.selection.shadows {
            let rule = &call.snapshot.config.rules[selected.rule];
            let is_outage = call.snapshot.upstream.had_outage(call.path(), call.arrived);
            // With no outage, a rule that confirms would have waited for the verdict.
            let would_wait =
                rule.confirms() && !is_outage && matches!(outcome, Some(Outcome::Verdict(_)));
            let expired = rule
                .deadline(call.caller_timeout)
                .filter(|(after, _)| !would_wait && call.arrived.elapsed() >= *after);
            let outcome = match (expired, outcome) {
                (Some((_, cause)), Some(Outcome::Unreadable(_, doubt))) => {
                    Outcome::Unreadable(cause, doubt)
                }
                (Some((_, cause)), _) => Outcome::NoVerdict(cause),
                (None, Some(outcome)) => outcome,
                (None, None) => continue,
            };
            // Not even a panic under a shadow rule may change the answer.
            let plan =
                catch_unwind(AssertUnwindSafe(|| self.settle(Some(selected), outcome, is_outage)));
            if let Some(decision) = plan.ok().and_then(|plan| plan.decision) {
                audit::record(Event::Review(
                    self.context(Some(selected)),
                    Conclusion::Shadow(&decision),
                ));
            }
        }
    }

    fn context(&self, selected: Option<Selected>) -> Context<'_> {
        let (call, index) = (self.call, selected.map(|selected| selected.rule));
        Context {
            review: self.subject.review,
            head: &call.head,
            peer: call.peer,
            rule: index.map(|index| &call.snapshot.config.rules[index]),
            series: &call.snapshot.state(index).series,
            elapsed: call.arrived.elapsed(),
            caller_timeout: call.caller_timeout,
        }
    }
}

/// A call that is not decided yet. Dropping it records that the caller disconnected first.
struct Waiting {
    ledger: Arc<Ledger>,
    call: Arc<Call>,
    has_ended: bool,
}

impl Waiting {
    fn end(mut self, asked: Asked, not_parsed: Option<Reason>) -> Response {
        self.has_ended = true;
        conclude(&self.ledger, &self.call, asked, not_parsed)
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let call = &self.call;
        let is_heavy = || {
            let mut shadows =
                call.selection.shadows.iter().map(|it| it.among(&call.snapshot.config.rules));
            call.body.len() >= LARGE_REVIEW_BYTES
                || shadows.any(|it| it.rule.fallback.require().is_some())
        };
        if !self.has_ended
            && let Some(subject) = call.subject(is_heavy().then_some(Reason::NoTimeToParse))
        {
            let case = ReviewCall { budgets: &self.ledger.budgets, call, subject };
            case.shadow(None);
            let context = case.context(call.selection.first);
            self.ledger.profile.add(&context, Own::Passed);
            audit::record(Event::Review(context, Conclusion::Abandoned));
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use serde_json::Value;
    use tower::service_fn;

    use super::*;
    use crate::admission::Verdict;
    use crate::upstream::Stage;

    /// The status and `allowed` of each response in turn, from one proxy.
    async fn responses<const N: usize>(keys: &str, webhook: [fn() -> Called; N]) -> Vec<String> {
        let rechecks = Arc::new(Rechecks::new(Arc::default()));
        let state = (
            Arc::new(Ledger {
                budgets: Arc::default(),
                rechecks,
                profile: Arc::default(),
                drills: Arc::default(),
            }),
            ParserThread::default(),
        );
        let (call, mut responses) = (Call::for_test(keys), Vec::new());
        for called in webhook {
            let next =
                service_fn(move |_| async move { Ok(Asked { called: called(), is_outage: true }) });
            let Ok(response) = fallback(&state, (call.clone(), None), next).await;
            let (head, body) = response.into_parts();
            let body = body.collect().await.unwrap().to_bytes();
            let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
            responses.push(format!("{} {}", head.status.as_u16(), body["response"]["allowed"]));
        }
        responses
    }

    fn hang() -> Called {
        Err(Failure::Stopped(Stage::Answer).unsent())
    }

    #[tokio::test]
    async fn only_evidence_of_no_denial_allows_and_only_within_the_budget() {
        let keys = "timeout: 1s, fallback: {action: allow, budget: {allows: 1, then: deny}}";
        let unreadable = || Err(Failure::Stopped(Stage::Answer).in_doubt(Doubt::Framing));
        let responses = responses(keys, [unreadable, || panic!("a fault"), hang, hang]).await;
        assert_eq!(responses, ["504 null", "502 null", "200 true", "200 false"]);
    }

    #[tokio::test]
    async fn a_webhooks_panic_does_not_replace_its_remembered_verdict() {
        let allow = || Ok(Answered::for_test(Verdict::allow()));
        let panic = || Ok(Answered::for_test(Verdict { code: 500, ..Verdict::default() }));
        let responses =
            responses("timeout: 1s, fallback: {remember: 1h}", [hang, allow, panic, hang]).await;
        assert_eq!(responses, ["504 null", "200 null", "200 null", "200 true"]);
    }

    #[test]
    fn a_panic_in_the_decision_is_doubt_and_a_denial_survives_it() {
        let decide = |outcome: Outcome| match outcome {
            Outcome::Unreadable(cause, doubt) => (cause, doubt),
            _ => panic!("a fault"),
        };
        for called in [hang(), Ok(Answered::for_test(Verdict::allow()))] {
            let (called, decided) = catch_decision_panic(called, decide).unwrap();
            assert!(called.is_err() && decided == (Cause::Unavailable, Doubt::ProxyFault));
        }
        assert!(catch_decision_panic(Ok(Answered::for_test(Verdict::default())), decide).is_err());
    }
}

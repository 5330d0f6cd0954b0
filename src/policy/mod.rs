//! Rules, and the one function that decides under them. Pure: no I/O, clock, lock or shared state.

mod coverage;
pub(crate) mod deadline;
mod decide;
mod decision;
mod heartbeat;
mod lasting;
mod matcher;
mod mutate;
mod outcome;
pub(crate) mod pattern;
mod pointer;
pub(crate) mod preset;
mod protect;
mod require;
mod rule;
mod selection;
mod selector;
mod sibling;
mod subject;
#[cfg(test)]
mod tests;
mod waiver;

pub(crate) use coverage::Earlier;
pub(crate) use decide::{OutageClock, Plan, StateView, decide};
pub(crate) use decision::{Decision, Taken, Trigger};
pub(crate) use heartbeat::{HEARTBEATS, Heartbeat};
pub(crate) use lasting::{LASTING, is_lasting};
pub(crate) use matcher::{Fit, Matcher};
pub(crate) use mutate::Mutate;
pub(crate) use outcome::{Cause, Outcome, Reason};
pub(crate) use pointer::Pointer;
pub(crate) use preset::{Actor, Home, Preset};
pub(crate) use require::Require;
pub(crate) use rule::{
    Action, Breaker, Budget, Fallback, Mode, Open, OpenAction, Override, Refusal, Rule,
};
pub(crate) use selection::{Selected, Selection};
pub(crate) use selector::{LabelTest, Labels, Selector};
pub(crate) use sibling::{Key, Remembered};
pub(crate) use subject::Subject;
pub(crate) use waiver::{Until, Waiver, WholeMessage};

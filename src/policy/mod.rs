//! From rules to decisions. Pure: no I/O and no clock; the time is always an argument.

mod breaker;
mod budget;
mod coverage;
pub(crate) mod deadline;
mod decision;
mod matcher;
mod memory;
mod mutate;
pub(crate) mod pattern;
mod pointer;
mod protect;
mod rule;
mod selector;
mod sibling;
mod waiver;

pub(crate) use breaker::{Breakers, Passage};
pub(crate) use decision::{Case, Decision, RuleState, Taken};
pub(crate) use matcher::{Fit, Matcher, Selected, Subject, select};
pub(crate) use mutate::Mutate;
pub(crate) use pointer::Pointer;
pub(crate) use rule::{
    Action, Breaker, Budget, Cause, Fallback, Mode, Open, OpenAction, Refusal, Rule,
};
pub(crate) use selector::{LabelTest, Labels, Selector};
pub(crate) use waiver::{Until, Waiver, WholeMessage};

//! `fallback.require`: CEL conditions that a review must meet before a fallback admits it.

mod compile;
mod meter;
mod pattern;
#[cfg(test)]
mod tests;
mod values;

use std::sync::Arc;

use cel::common::types::CelBool;
use cel::{Context, ExecutionError, Value};

use self::compile::{Program, VARIABLE_PREFIX};
use self::meter::{ENVIRONMENT, METER, Meter};
use super::outcome::Reason;
use super::subject::Subject;
use crate::admission::tree::{Allowance, TooComplex};
use crate::text;

/// The compiled variables and conditions. Programs are in an `Arc` since a reload clones the rules.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Require {
    variables: Vec<(String, Arc<Program>)>,
    conditions: Vec<(Arc<Program>, Option<String>)>,
}

/// A condition's result, or why it did not evaluate to a boolean.
type Evaluated = Result<bool, String>;

impl Require {
    pub(crate) const MAX_EXPRESSIONS: usize = 64;

    /// Defines a variable that later expressions can read as `variables.NAME`. Its compiled size is
    /// subtracted from `room`, the memory that is left.
    pub(crate) fn define(
        &mut self,
        name: &str,
        source: &str,
        room: &mut usize,
    ) -> Result<(), String> {
        let program = self.compile(source, room)?;
        self.variables.push((name.into(), program));
        Ok(())
    }

    pub(crate) fn add(
        &mut self,
        source: &str,
        message: Option<String>,
        room: &mut usize,
    ) -> Result<(), String> {
        let program = self.compile(source, room)?;
        self.conditions.push((program, message));
        Ok(())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.conditions.is_empty()
    }

    /// What to tell a caller whose review makes this condition false.
    pub(super) fn message(&self, index: u8) -> String {
        let (program, message) = &self.conditions[usize::from(index)];
        message.clone().unwrap_or(format!("it must meet {}", text::clip(&program.source, 200)))
    }

    /// A false condition outweighs one that could not be evaluated.
    pub(crate) fn check(&self, subject: &Subject) -> Result<(), Reason> {
        let (results, ending) = self.evaluate(subject);
        let first =
            |wanted: fn(&Evaluated) -> bool| results.iter().position(wanted).map(|at| at as u8);
        if let Some(index) = first(|result| *result == Ok(false)) {
            return Err(Reason::Unmet(index));
        }
        ending?;
        first(Result::is_err).map_or(Ok(()), |index| Err(Reason::Unevaluable(index)))
    }

    /// The source of the condition that `reason` is about, and its error if any. The text may name
    /// a key of the object, so it is for `explain` and `test`, and never for a log.
    pub(crate) fn describe(&self, reason: Reason, subject: &Subject) -> Option<String> {
        let (Reason::Unmet(index) | Reason::Unevaluable(index) | Reason::TooCostly(index)) = reason
        else {
            return None;
        };
        let source = &self.conditions.get(usize::from(index))?.0.source;
        let error = self.evaluate(subject).0.into_iter().nth(index.into()).and_then(Result::err);
        Some(error.map_or(source.clone(), |error| format!("{source} ({error})")))
    }

    fn compile(&self, source: &str, room: &mut usize) -> Result<Arc<Program>, String> {
        if self.variables.len() + self.conditions.len() >= Self::MAX_EXPRESSIONS {
            return Err(format!(
                "a rule may have {} expressions; use fewer",
                Self::MAX_EXPRESSIONS
            ));
        }
        let variables: Vec<&str> = self.variables.iter().map(|(name, _)| name.as_str()).collect();
        Program::new(source, &variables, room).map(Arc::new)
    }

    /// Each condition's result up to the first false one, and an error if a limit ended the run.
    fn evaluate(&self, subject: &Subject) -> (Vec<Evaluated>, Result<(), Reason>) {
        let mut results = Vec::new();
        let ending = self.evaluate_into(subject, &mut results);
        (results, ending)
    }

    fn evaluate_into(&self, subject: &Subject, results: &mut Vec<Evaluated>) -> Result<(), Reason> {
        let objects = subject.objects_to_parse()?;
        let allowance = Allowance::new(subject.review.body().len());
        let request = allowance.node(&objects.request);
        let (meter, mut context) = (Meter::default(), Context::with_env(ENVIRONMENT.clone()));
        let programs = || {
            let variables = self.variables.iter().map(|(_, program)| program);
            variables.chain(self.conditions.iter().map(|(program, _)| program))
        };
        for input in
            compile::INPUTS.into_iter().filter(|it| programs().any(|p| p.inputs.contains(it)))
        {
            let value = allowance.check(values::input(input, &request, &meter))?;
            context.add_variable_as_val(input, value.ok_or(TooComplex)?);
        }

        // A variable that fails stays undefined, so only the conditions that read it fail.
        for (name, program) in &self.variables {
            context.add_variable_as_val(METER, meter.with(&program.patterns));
            let value = Value::resolve_val(&program.tree, &context).map(|it| it.into_owned());
            if let Ok(value) = value {
                context.add_variable_as_val(format!("{VARIABLE_PREFIX}{name}"), value);
            }
        }
        for (index, (program, _)) in (0..).zip(&self.conditions) {
            context.add_variable_as_val(METER, meter.with(&program.patterns));
            let value = Value::resolve_val(&program.tree, &context);
            // CEL's `||` and `all` absorb errors, so a result can hide that the steps ran out.
            if meter.is_spent() {
                return Err(Reason::TooCostly(index));
            }
            results.push(value.map_err(|error| reword(&error)).and_then(|value| {
                let holds = value.downcast_ref::<CelBool>().map(|holds| *holds.inner());
                holds.ok_or(format!("it gives a {}, not true or false", value.get_type().name()))
            }));
            if results.last() == Some(&Ok(false)) {
                break;
            }
        }
        Ok(())
    }
}

/// The crate's own messages quote whole values, which may be a Secret's.
fn reword(error: &ExecutionError) -> String {
    match error {
        ExecutionError::NoSuchKey(key) => {
            format!("there is no key `{}`; test for it with has() or `.?`", text::clip(key, 60))
        }
        ExecutionError::UndeclaredReference(name) => format!("`{name}` cannot be evaluated"),
        ExecutionError::NoSuchOverload(types) => types.to_string(),
        ExecutionError::IndexOutOfBounds(_) => "an index is out of bounds".into(),
        _ => "a value has the wrong type, or is out of range".into(),
    }
}

//! Finds the rule that a review matches.

use super::matcher::Fit;
use super::outcome::{Outcome, Reason};
use super::rule::{Action, Rule};
use super::subject::{Parsed, Subject};

/// A rule that a review matches, or may match. `R` is the rule, or its index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selected<R = usize> {
    pub(crate) rule: R,
    /// Why the match is uncertain, if it is. A rule with an uncertain match never allows.
    pub(crate) doubt: Option<Reason>,
}

#[derive(Debug, Default)]
pub(crate) struct Selection {
    pub(crate) first: Option<Selected>,
    /// The matching shadow rules that come before `first`.
    pub(crate) shadows: Vec<Selected>,
    /// If `first` is uncertain: the first rule with `protect` that may be the real match.
    protector: Option<usize>,
    /// If the review was too costly to parse: the first denying rule that may be the real match.
    /// Otherwise a user could evade that rule by padding the object.
    denier: Option<usize>,
}

impl Selection {
    pub(crate) fn of(rules: &[Rule], subject: &Subject) -> Self {
        let mut shadows = Vec::new();
        // Parsed separately, so that a shadow rule cannot use up the real rules' parsing allowance.
        let (real, shadow) = (Parsed::new(subject), Parsed::new(subject));
        for (index, rule) in rules.iter().enumerate() {
            // Most rules miss here, at a few instructions each.
            if rule.matcher.missed_in_envelope(subject).is_some() {
                continue;
            }
            let doubt = match rule.fit_parsed(if rule.shadow { &shadow } else { &real }) {
                Fit::Misses(_) => continue,
                Fit::Holds => None,
                Fit::Unknown(why) => Some(why),
            };
            let selected = Selected { rule: index, doubt };
            if !rule.shadow {
                let protects = |rule: &Rule| !rule.protect.is_empty();
                let denies = |rule: &Rule| rule.fallback.action() == Action::Deny;
                let protector = doubt.and_then(|_| possible(rules, index, &real, protects));
                let unparsed =
                    doubt.filter(|it| matches!(it, Reason::TooComplex | Reason::NoTimeToParse));
                let denier = unparsed.and_then(|_| possible(rules, index, &real, denies));
                return Self { first: Some(selected), shadows, protector, denier };
            }
            shadows.push(selected);
        }
        Self { first: None, shadows, ..Self::default() }
    }

    /// The rule that decides on `outcome`. An uncertain first match must not bypass a later rule's
    /// `protect` or denial.
    pub(crate) fn deciding(&self, outcome: Outcome) -> Option<Selected> {
        let first = self.first?;
        let other = if outcome.cause().is_none() { self.protector } else { self.denier };
        Some(Selected { rule: other.unwrap_or(first.rule), ..first })
    }
}

impl Selected {
    pub(crate) fn among(self, rules: &[Rule]) -> Selected<&Rule> {
        Selected { rule: &rules[self.rule], doubt: self.doubt }
    }
}

/// The first `wanted` rule, starting at `from`, that may be the review's real match.
fn possible(
    rules: &[Rule],
    from: usize,
    parsed: &Parsed,
    wanted: fn(&Rule) -> bool,
) -> Option<usize> {
    for (index, rule) in rules.iter().enumerate().skip(from).filter(|(_, rule)| !rule.shadow) {
        match rule.fit_parsed(parsed) {
            Fit::Misses(_) => {}
            _ if wanted(rule) => return Some(index),
            Fit::Holds => break,
            Fit::Unknown(_) => {}
        }
    }
    None
}

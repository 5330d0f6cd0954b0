//! Kubernetes label selectors.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::address::is_object_name;
use crate::config::value::{List, words};

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Selector {
    match_labels: Labels,
    match_expressions: List<Requirement>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: List<String>,
}

words!(Operator { In = "In", NotIn = "NotIn", Exists = "Exists", DoesNotExist = "DoesNotExist" });

impl Selector {
    pub(crate) fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub(crate) fn matches(&self, labels: Option<&Labels>) -> bool {
        let label = |key: &str| labels.and_then(|labels| labels.get(key));
        self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().all(|Requirement { key, operator, values }| {
                let listed = label(key).is_some_and(|value| values.contains(value));
                match operator {
                    Operator::In => listed,
                    Operator::NotIn => !listed,
                    Operator::Exists => label(key).is_some(),
                    Operator::DoesNotExist => label(key).is_none(),
                }
            })
    }

    /// The field that Kubernetes would refuse, and why.
    pub(crate) fn check(&self) -> Result<(), (String, String)> {
        for (key, value) in &self.match_labels {
            check_label(key, value).map_err(|why| (format!("matchLabels.{key}"), why))?;
        }
        for (index, Requirement { key, operator, values }) in
            self.match_expressions.iter().enumerate()
        {
            let at = |why| (format!("matchExpressions[{index}]"), why);
            if matches!(operator, Operator::In | Operator::NotIn) == values.is_empty() {
                return Err(at(
                    "give `values` with In and NotIn, and none with Exists and DoesNotExist".into(),
                ));
            }
            check_label(key, "").map_err(at)?;
            values.iter().try_for_each(|value| check_label(key, value)).map_err(at)?;
        }
        Ok(())
    }
}

/// Kubernetes' syntax for a label. An annotation's key follows it too.
pub(super) fn check_label(key: &str, value: &str) -> Result<(), String> {
    let is_word = |text: &str, inner: &str| {
        let edge = |c: char| c.is_ascii_alphanumeric();
        text.starts_with(edge)
            && text.ends_with(edge)
            && text.chars().all(|c| edge(c) || inner.contains(c))
    };
    let is_name = |text: &str| text.len() <= 63 && is_word(text, "-_.");
    let is_domain =
        |text: &str| is_object_name(text) && text.split('.').all(|part| is_word(part, "-"));
    let syntax = "up to 63 letters, digits, `-`, `_` or `.`, with a letter or digit at each end";
    if !key
        .split_once('/')
        .map_or(is_name(key), |(domain, name)| is_domain(domain) && is_name(name))
    {
        return Err(format!(
            "`{key}` is not a valid key; after an optional `domain/`, write {syntax}"
        ));
    }
    if !value.is_empty() && !is_name(value) {
        return Err(format!("`{value}` is not a valid label value; write {syntax}"));
    }
    Ok(())
}

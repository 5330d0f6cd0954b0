//! A rule's `fallback`, as the file spells it.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use json_patch::PatchOperation;
use json_patch::jsonptr::Pointer;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::address::is_object_name;
use super::invalid::{Checked, Invalid, each, positive, require, within};
use super::matcher::check_label;
use super::value::{Count, Flag, List, Span, scalar};
use crate::policy::{
    self, Action, Cause, Labels, Mode, Open, OpenAction, Preset, Refusal, Require,
};

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Fallback {
    /// Default: defer, which leaves the call to the webhook's failurePolicy.
    action: Action,
    /// The failures that the action applies to; others defer.
    causes: List<Cause>,
    /// Added to what the caller is told.
    message: Option<String>,
    /// A bound on allows.
    budget: Option<Budget>,
    /// A patch to add to an allow.
    mutate: Option<Mutate>,
    /// Answer as the webhook answered an equivalent review within this time.
    remember: Option<Span>,
    /// Put admitted reviews to the webhook again, as dry runs, once it is back.
    recheck: Flag,
    /// Act only in an outage. With false, `timeout` is a hard deadline for each review. Default
    /// true, or false with the control-plane preset.
    confirm: Option<Flag>,
    /// The object to probe with, if a blank one would not reach what hangs.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    probe: Option<Value>,
    /// CEL conditions that a review must meet to be admitted.
    require: List<Condition>,
    /// Values for `require` to read as variables.NAME.
    variables: List<Variable>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Condition {
    /// Over object, oldObject and request, as in a ValidatingAdmissionPolicy.
    expression: String,
    /// What the caller is told if it is false.
    message: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Variable {
    name: String,
    /// It can read the variables above it.
    expression: String,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Budget {
    /// At most this many allows in any `per`, in each replica. Absent: any number.
    allows: Option<Count>,
    /// The sliding window. Default 1m.
    #[serde(default = "one_minute")]
    per: Span,
    /// No allows once the outage has lasted this long.
    outage: Option<Span>,
    /// Past either bound: deny (the default) or defer.
    #[serde(default = "deny")]
    then: Action,
}

/// A deferral is an admission under `failurePolicy: Ignore`.
fn deny() -> Action {
    Action::Deny
}

fn one_minute() -> Span {
    Span::seconds(60)
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
struct Mutate {
    labels: Labels,
    annotations: Labels,
    /// RFC 6902 operations.
    #[schemars(with = "Vec<serde_json::Map<String, Value>>")]
    patch: Vec<PatchOperation>,
}

scalar!(Action);
scalar!(Cause);

impl Fallback {
    /// `timeout` and `matcher` come from the enclosing rule, and field paths in errors are relative
    /// to that rule. `room` is the memory that is left for expressions.
    pub(super) fn compile(
        self,
        timeout: Option<Duration>,
        matcher: &policy::Matcher,
        room: &mut usize,
    ) -> Checked<policy::Fallback> {
        require(
            self.variables.is_empty() || !self.require.is_empty(),
            "fallback.variables",
            "only `require` reads these; add it or remove them",
        )?;
        require(
            self.mutate.is_none() || self.action == Action::Allow,
            "fallback.mutate",
            "only an allow carries a patch; set `action: allow`",
        )?;
        let mode = match (refusal(self.action), self.remember) {
            (Some(refusal), None) => {
                let remedy = "this fallback never allows; set `action: allow` or remove the key";
                require(self.budget.is_none(), "fallback.budget", remedy)?;
                require(!self.recheck.0, "fallback.recheck", remedy)?;
                require(self.require.is_empty(), "fallback.require", remedy)?;
                Mode::Closed { timeout, refusal }
            }
            (refusal, remember) => {
                let timeout = timeout.ok_or_else(|| Invalid::new(
                    "timeout",
                    "is required when the fallback can allow, or a caller could choose how long the webhook gets; add one, such as `timeout: 2s`",
                ))?;
                let mutate = self.mutate.map(|mutate| mutate.compile(matcher)).transpose();
                let mutate = within("fallback.mutate", mutate)?;
                Mode::Open(Open {
                    timeout,
                    action: refusal.map_or(OpenAction::Allow(mutate), OpenAction::Refuse),
                    remember: remember
                        .map(|span| positive(span, "fallback.remember"))
                        .transpose()?,
                    budget: within(
                        "fallback.budget",
                        self.budget.map(Budget::compile).transpose(),
                    )?,
                    recheck: self.recheck.0,
                    require: within("fallback", conditions(&self.variables, self.require.0, room))?,
                })
            }
        };
        // No tenant can meet that preset, and its leases cannot wait.
        let confirm = self.confirm.map_or(matcher.preset != Some(Preset::ControlPlane), |it| it.0);
        within("fallback.probe", self.probe.as_ref().map_or(Ok(()), check_probe))?;
        let (causes, probe) = (self.causes.0, self.probe.map(Into::into));
        Ok(policy::Fallback { causes, message: self.message, confirm, probe, mode })
    }
}

fn check_probe(object: &Value) -> Checked {
    let is_named =
        |key: &str| object.get(key).and_then(Value::as_str).is_some_and(|it| !it.is_empty());
    let remedy = "write a Kubernetes object, with its `apiVersion` and `kind`";
    require(is_named("apiVersion") && is_named("kind"), "", remedy)?;
    let is_word = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric());
    let [version, kind] =
        ["apiVersion", "kind"].map(|key| object[key].as_str().unwrap_or_default());
    let (group, version) = version.split_once('/').unwrap_or(("core", version));
    require(
        is_object_name(group) && is_word(version),
        "apiVersion",
        "write it like v1 or apps/v1",
    )?;
    require(is_word(kind), "kind", "write it like Pod")?;
    let remedy = "write the object that is to be created, and not a review of it";
    require(object["kind"] != "AdmissionReview", "kind", remedy)?;
    let metadata = &object["metadata"];
    require(metadata.is_null() || metadata.is_object(), "metadata", "write a map")?;
    for key in ["name", "namespace"] {
        let value = &metadata[key];
        require(value.is_null() || value.is_string(), &format!("metadata.{key}"), "write a name")?;
    }
    require(object.to_string().len() <= 64 << 10, "", "is over 64 KiB; use a smaller object")
}

fn conditions(
    variables: &[Variable],
    conditions: Vec<Condition>,
    room: &mut usize,
) -> Checked<Require> {
    let (mut compiled, mut names) = (Require::default(), HashSet::new());
    let invalid = |why: String| Invalid::new("expression", &why);
    each("variables", variables, |Variable { name, expression }| {
        let is_word = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require(is_word, "name", "write letters, digits and `_`, with no digit first")?;
        require(names.insert(name), "name", "an earlier variable has this name; rename one")?;
        compiled.define(name, expression, room).map_err(invalid)
    })?;
    each("require", conditions, |Condition { expression, message }| {
        compiled.add(&expression, message, room).map_err(invalid)
    })?;
    Ok(compiled)
}

fn refusal(action: Action) -> Option<Refusal> {
    match action {
        Action::Allow => None,
        Action::Deny => Some(Refusal::Deny),
        Action::Defer => Some(Refusal::Defer),
    }
}

impl Budget {
    fn compile(self) -> Checked<policy::Budget> {
        let allows = || Invalid::new("then", "a spent budget cannot allow; write defer or deny");
        Ok(policy::Budget {
            allows: self.allows.map(|count| count.0),
            per: positive(self.per, "per")?,
            outage: self.outage.map(|span| positive(span, "outage")).transpose()?,
            then: refusal(self.then).ok_or_else(allows)?,
        })
    }
}

impl Mutate {
    fn compile(self, matcher: &policy::Matcher) -> Checked<policy::Mutate> {
        let Self { labels, annotations, patch } = self;
        require(
            !matcher.paths.is_empty(),
            "",
            "needs `match.paths` to name the mutating webhook's path, since a patch fails a validating call",
        )?;
        for (key, value) in &labels {
            within(&format!("labels.{key}"), check_label(key, value))?;
        }
        for key in annotations.keys() {
            within(&format!("annotations.{key}"), check_label(&key.to_lowercase(), ""))?;
        }
        each("patch", &patch, |operation| {
            require(!operation.path().is_root(), "", "give a `path` inside the object")?;
            let taken_from = match operation {
                PatchOperation::Remove(op) => Some(&*op.path),
                PatchOperation::Move(op) => Some(&*op.from),
                _ => None,
            };
            require(
                taken_from.and_then(Pointer::last).is_none_or(|last| last.to_index().is_err()),
                "",
                "removing an element by index would remove another one on reinvocation; replace the whole list instead",
            )
        })?;
        Ok(policy::Mutate { labels, annotations, patch })
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only describes the two spellings to the schema")]
pub(super) enum ActionOrFallback {
    Action(Action),
    Fallback(Box<Fallback>),
}

/// An untagged enum would do, but it hides the field at fault from error messages.
pub(super) fn action_or_fallback<'de, D: Deserializer<'de>>(d: D) -> Result<Fallback, D::Error> {
    struct Either;

    impl<'de> Visitor<'de> for Either {
        type Value = Fallback;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("allow, deny, defer or a map with `action`")
        }

        fn visit_str<E: de::Error>(self, word: &str) -> Result<Fallback, E> {
            Ok(Fallback { action: word.parse().map_err(E::custom)?, ..Fallback::default() })
        }

        fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Fallback, A::Error> {
            Fallback::deserialize(MapAccessDeserializer::new(map))
        }
    }

    d.deserialize_any(Either)
}

//! A rule's `match` and `except`, as the file spells them.

use schemars::JsonSchema;
use serde::Deserialize;

use super::address::is_object_name;
use super::invalid::{Checked, Invalid, each, require, within};
use super::value::{Flag, List, scalar};
use crate::policy::pattern::{ApiGroup, ApiVersion, Glob, Operation, ResourcePattern, Scope};
use crate::policy::{self, LabelTest, Labels, Pointer, Preset};
use crate::words::words;

/// Every key given must hold. A list holds if any entry does.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Matcher {
    /// A built-in set of writes: control-plane, which Kubernetes needs to stay up; own, which the
    /// webhook needs to come back; or repair, what an operator does to fix a cluster.
    preset: Option<Preset>,
    /// The URL path that the apiserver calls.
    paths: List<Glob>,
    operations: List<Operation>,
    api_groups: List<ApiGroup>,
    api_versions: List<ApiVersion>,
    resources: List<ResourcePattern>,
    scope: Scope,
    namespaces: List<Glob>,
    names: List<Glob>,
    users: List<Glob>,
    groups: List<Glob>,
    dry_run: Option<Flag>,
    /// The labels of the old or the new object.
    object_selector: Option<Selector>,
    /// The labels of the namespace. Needs access to the API.
    namespace_selector: Option<Selector>,
    /// JSON pointers, one of which differs between the old and the new object.
    changed: List<Pointer>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Selector {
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

scalar!(Operator);
scalar!(Operation);
scalar!(Scope);
scalar!(Preset);
scalar!(Glob, text, {"type": "string", "minLength": 1});
scalar!(ApiGroup, text, {"type": "string"});
scalar!(ApiVersion, text, {"type": "string"});
scalar!(ResourcePattern, text, {"type": "string"});
scalar!(Pointer, text, {"type": "string", "pattern": "^/"});

impl Matcher {
    pub(super) fn compile(self) -> Checked<policy::Matcher> {
        each("paths", &*self.paths, |path| {
            let usable = path.as_str().starts_with(['/', '*']) && !path.as_str().contains('?');
            require(usable, "", "start the path with `/` and leave out any query")
        })?;
        each("namespaces", &*self.namespaces, |namespace| {
            require(
                is_object_name(&namespace.as_str().replace('*', "a")),
                "",
                "no namespace can have this name; use lower-case letters, digits, `-` and `*`, one namespace per list entry",
            )
        })?;
        let selector =
            |key, given: Option<Selector>| within(key, given.map(Selector::compile).transpose());
        Ok(policy::Matcher {
            preset: self.preset,
            home: None,
            paths: self.paths.0,
            operations: self.operations.0,
            api_groups: self.api_groups.0,
            api_versions: self.api_versions.0,
            resources: self.resources.0,
            scope: self.scope,
            namespaces: self.namespaces.0,
            names: self.names.0,
            users: self.users.0,
            groups: self.groups.0,
            dry_run: self.dry_run.map(|flag| flag.0),
            object_selector: selector("objectSelector", self.object_selector)?,
            namespace_selector: selector("namespaceSelector", self.namespace_selector)?,
            changed: self.changed.0,
        })
    }
}

/// A manifest's label selector. `None` if it is absent, or one that Kubernetes would refuse.
pub(crate) fn selector(value: &serde_json::Value) -> Option<policy::Selector> {
    Selector::deserialize(value).ok()?.compile().ok()
}

impl Selector {
    fn compile(self) -> Checked<policy::Selector> {
        let mut tests = Vec::new();
        for (key, value) in self.match_labels {
            within(&format!("matchLabels.{key}"), check_label(&key, &value))?;
            tests.push((key, LabelTest::In(vec![value])));
        }
        tests.extend(each("matchExpressions", self.match_expressions.0, Requirement::compile)?);
        Ok(policy::Selector(tests))
    }
}

impl Requirement {
    fn compile(self) -> Checked<(String, LabelTest)> {
        let Self { key, operator, values: List(values) } = self;
        require(
            matches!(operator, Operator::In | Operator::NotIn) != values.is_empty(),
            "",
            "give `values` with In and NotIn, and none with Exists and DoesNotExist",
        )?;
        check_label(&key, "")?;
        values.iter().try_for_each(|value| check_label(&key, value))?;
        let test = match operator {
            Operator::In => LabelTest::In(values),
            Operator::NotIn => LabelTest::NotIn(values),
            Operator::Exists => LabelTest::Exists,
            Operator::DoesNotExist => LabelTest::DoesNotExist,
        };
        Ok((key, test))
    }
}

/// Kubernetes' syntax for a label. An annotation's key follows it too.
pub(super) fn check_label(key: &str, value: &str) -> Checked {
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
        return Err(Invalid::new(
            "",
            &format!("`{key}` is not a valid key; after an optional `domain/`, write {syntax}"),
        ));
    }
    if !value.is_empty() && !is_name(value) {
        return Err(Invalid::new(
            "",
            &format!("`{value}` is not a valid label value; write {syntax}"),
        ));
    }
    Ok(())
}

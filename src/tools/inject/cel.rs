//! Turns the difference between two objects into CEL for a MutatingAdmissionPolicy.
//!
//! The policy will meet later versions of the object. So list entries are found by their names or
//! numbers, and each step says what it relies on.

use json_patch::PatchOperation;
use serde_json::{Value, json};

use super::tree::list;

/// Maps that a later version may have of its own, with other keys.
const SHARED_MAPS: [&str; 3] = ["annotations", "lifecycle", "securityContext"];

/// Some operations, which are made only if all of the conditions hold.
#[derive(Default)]
pub(super) struct Mutation {
    pub(super) conditions: Vec<String>,
    /// Each gives a list of `JSONPatch`.
    steps: Vec<String>,
}

/// A place in the object.
#[derive(Clone)]
pub(super) struct Location {
    /// Gives its JSON Pointer.
    pointer: String,
    /// Gives its value, as an optional.
    pub(super) value: String,
}

/// A mutation for each difference, with the difference's path.
pub(super) fn differences(old: &Value, new: &Value) -> Vec<(String, Mutation)> {
    let mutation = |change: &PatchOperation| {
        let (mut mutation, path) = (Mutation::default(), change.path());
        let (mut place, mut was) = (Location::root(), old);
        let tokens = Vec::from_iter(path.tokens().map(|it| it.decoded().into_owned()));
        for token in &tokens {
            let index = if was.is_array() { token.parse::<usize>().ok() } else { None };
            match (index, change) {
                (Some(index), PatchOperation::Add(add)) if index >= list(was).len() => {
                    mutation.append(&place, &add.value);
                    return (path.to_string(), mutation);
                }
                (Some(index), _) => {
                    (place, was) = (mutation.entry(&place, index, &was[index]), &was[index]);
                }
                (None, _) => (place, was) = (place.at(token), &was[token]),
            }
        }
        match change {
            PatchOperation::Add(add) => {
                mutation.add(&place, tokens.last().map_or("", String::as_str), &add.value)
            }
            PatchOperation::Replace(replace) => {
                mutation.steps.push(place.step("test", was));
                mutation.steps.push(place.step("replace", &replace.value));
            }
            _ => {
                mutation.steps.push(format!("[JSONPatch{{op: 'remove', path: {}}}]", place.pointer))
            }
        }
        (path.to_string(), mutation)
    };
    json_patch::diff(old, new).0.iter().map(mutation).collect()
}

impl Mutation {
    /// The place of the entry of a list that is like `was`, which had this `index`.
    pub(super) fn entry(&mut self, of: &Location, index: usize, was: &Value) -> Location {
        let key = ["containerPort", "port", "name"].into_iter().find(|key| !was[key].is_null());
        let index = key.map_or(index.to_string(), |key| {
            let keys = format!("{}.orValue([]).map(e, e.?{key}.orValue(dyn('')))", of.value);
            let index = format!("{keys}.indexOf({})", literal(&was[key]));
            // A patch would take -1 for the last entry.
            self.conditions.push(format!("{index} >= 0"));
            index
        });
        Location {
            pointer: format!("{} + '/' + string({index})", of.pointer),
            value: format!("{}[?{index}]", of.value),
        }
    }

    pub(super) fn add(&mut self, place: &Location, key: &str, value: &Value) {
        let ensure =
            |empty| format!("({}.hasValue() ? [] : {})", place.value, place.step("add", &empty));
        match value {
            Value::Array(items) => {
                self.steps.push(ensure(json!([])));
                items.iter().for_each(|item| self.append(place, item));
            }
            Value::Object(fields) if SHARED_MAPS.contains(&key) => {
                self.steps.push(ensure(json!({})));
                fields.iter().for_each(|(key, value)| self.add(&place.at(key), key, value));
            }
            // The apiserver has given it its default by now.
            _ if key == "terminationGracePeriodSeconds" => {
                self.steps.push(place.step("add", value))
            }
            _ => {
                self.conditions.push(format!("!{}.hasValue()", place.value));
                self.steps.push(place.step("add", value));
            }
        }
    }

    fn append(&mut self, to: &Location, item: &Value) {
        // An update meets the policy again. A pod, whose entries all have names, does not.
        if item["name"].is_null() {
            self.conditions.push(format!("!(dyn({}) in {}.orValue([]))", literal(item), to.value));
        }
        self.steps.push(to.at("-").step("add", item));
    }

    pub(super) fn join(&mut self, other: Self) {
        self.conditions.extend(other.conditions);
        self.steps.extend(other.steps);
    }

    pub(super) fn to_json(&self) -> Value {
        let mut conditions = Vec::new();
        for condition in self.conditions.iter().map(String::as_str) {
            if !conditions.contains(&condition) {
                conditions.push(condition);
            }
        }
        let (conditions, steps) = (conditions.join("\n&& "), self.steps.join("\n+ "));
        let expression =
            if conditions.is_empty() { steps } else { format!("{conditions}\n? {steps}\n: []") };
        json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}})
    }
}

impl Location {
    pub(super) fn root() -> Self {
        Self { pointer: "''".into(), value: "object".into() }
    }

    pub(super) fn at(&self, key: &str) -> Self {
        let token = json!(format!("/{}", key.replace('~', "~0").replace('/', "~1")));
        let pointer = match self.pointer.strip_suffix('"') {
            Some(start) => format!("{start}{}", &token.to_string()[1..]),
            None if self.value == "object" => token.to_string(),
            None => format!("{} + {token}", self.pointer),
        };
        let value = match key.chars().all(|c| c.is_ascii_alphabetic()) {
            true => format!("{}.?{key}", self.value),
            false => format!("{}[?{}]", self.value, json!(key)),
        };
        Self { pointer, value }
    }

    /// A condition: that the value here is this one.
    pub(super) fn is(&self, value: &Value) -> String {
        format!("{} == optional.of(dyn({}))", self.value, literal(value))
    }

    /// A condition: that the list here has an entry `e` for which `test` holds.
    pub(super) fn has(&self, test: &str) -> String {
        format!("{}.orValue([]).exists(e, {test})", self.value)
    }

    fn step(&self, operation: &str, value: &Value) -> String {
        let (path, value) = (&self.pointer, literal(value));
        format!("[JSONPatch{{op: '{operation}', path: {path}, value: {value}}}]")
    }
}

/// The values of a map or a list must all have one type, so each is made `dyn`.
fn literal(value: &Value) -> String {
    let each = |value| format!("dyn({})", literal(value));
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(each)).join(", ")),
        Value::Object(fields) => {
            let fields =
                fields.iter().map(|(key, value)| format!("{}: {}", json!(key), each(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

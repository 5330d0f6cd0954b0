//! Tells a mutation that an object has missed from one that the webhook makes every time.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

/// Asking twice takes over a second, so it is done only this often for one webhook.
const MAX_REPEATS: usize = 30;

/// What is known of one webhook's patches. Each entry is a JSON Pointer.
#[derive(Default)]
pub(super) struct Habits {
    tried: BTreeSet<String>,
    /// It writes another value there each time, such as a timestamp.
    restless: BTreeSet<String>,
    repeats: usize,
}

impl Habits {
    /// Whether the patch changes a place that has not been tried twice. If so, it counts as tried now.
    pub(super) fn wants_repeat(&mut self, stored: &Value, patched: &Value) -> bool {
        let is_new = self.repeats < MAX_REPEATS
            && changes(stored, patched).any(|it| !self.tried.contains(&it));
        if is_new {
            self.repeats += 1;
            self.tried.extend(changes(stored, patched));
        }
        is_new
    }

    /// From two answers to the same review.
    pub(super) fn learn(&mut self, once: &Value, twice: &Value) {
        let (once, twice) = (leaves(once), leaves(twice));
        let differs =
            once.into_iter().filter(|(at, value)| twice.get(at).is_some_and(|it| it != value));
        self.restless.extend(differs.map(|(at, _)| at));
    }

    /// The places at which `stored` lacks what it should have.
    pub(super) fn missed(&self, stored: &Value, patched: &Value) -> Vec<String> {
        let missed =
            Vec::from_iter(changes(stored, patched).filter(|it| !self.restless.contains(it)));
        let places =
            json_patch::diff(stored, patched).0.into_iter().map(|it| it.path().to_string());
        let holds_one = |place: &String| {
            missed.iter().any(|it| it == place || it.starts_with(&format!("{place}/")))
        };
        places.filter(holds_one).filter(|place| !is_there_already(place, stored, patched)).collect()
    }
}

/// Some webhooks append their container or toleration without looking whether the object has it.
fn is_there_already(place: &str, stored: &Value, patched: &Value) -> bool {
    let list =
        stored.pointer(place.rsplit_once('/').unwrap_or_default().0).and_then(Value::as_array);
    let added = patched.pointer(place).map(|it| it.get("name").unwrap_or(it));
    stored.pointer(place).is_none()
        && list.into_iter().flatten().any(|it| Some(it.get("name").unwrap_or(it)) == added)
}

fn changes(before: &Value, after: &Value) -> impl Iterator<Item = String> {
    let (before, after) = (leaves(before), leaves(after));
    let places = before.keys().chain(after.keys()).filter(|at| before.get(*at) != after.get(*at));
    BTreeSet::from_iter(places.cloned()).into_iter()
}

/// Each text, number and flag, by its place.
fn leaves(value: &Value) -> BTreeMap<String, &Value> {
    let (mut leaves, mut open) = (BTreeMap::new(), vec![(String::new(), value)]);
    while let Some((at, value)) = open.pop() {
        match value {
            Value::Object(map) => open.extend(map.iter().map(|(key, it)| {
                (format!("{at}/{}", key.replace('~', "~0").replace('/', "~1")), it)
            })),
            Value::Array(items) => open
                .extend(items.iter().enumerate().map(|(index, it)| (format!("{at}/{index}"), it))),
            Value::Null => {}
            _ => drop(leaves.insert(at, value)),
        }
    }
    leaves
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn neither_a_timestamp_nor_a_container_that_is_there_is_missed() {
        let injected = |stored: &Value, time: u8| {
            let mut patched = stored.clone();
            patched["annotations"] = json!({"at": time});
            patched["containers"].as_array_mut().unwrap().push(json!({"name": "mesh"}));
            patched
        };
        let (bare, whole) =
            (json!({"containers": [{"name": "app"}]}), json!({"containers": [{"name": "mesh"}]}));
        let mut habits = Habits::default();
        assert!(habits.wants_repeat(&bare, &injected(&bare, 1)));
        habits.learn(&injected(&bare, 1), &injected(&bare, 2));
        assert!(!habits.wants_repeat(&whole, &injected(&whole, 3)));
        assert_eq!(habits.missed(&bare, &injected(&bare, 3)), ["/containers/1"]);
        assert_eq!(habits.missed(&whole, &injected(&whole, 3)), [""; 0]);
    }
}

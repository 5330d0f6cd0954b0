//! Finds a change of labels, in the period, that took an object out of a webhook's reach. The webhook
//! might have refused that change, and is not asked about the object any more.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde_json::{Value, json};

use crate::config;
use crate::policy::{Labels, Selector};
use crate::tools::inject::tree::list;
use crate::tools::webhook::labels_of;

pub(super) struct Escape {
    pub(super) how: String,
    /// It has a label that exempts it. Otherwise it only lacks one, which it may never have had.
    pub(super) has_opted_out: bool,
}

/// What has taken the object with this `metadata` out of `selector`. It is known to have changed in the
/// period, and `is_new` if it was created in it.
pub(super) fn find(
    selector: &Option<LabelSelector>,
    metadata: &Value,
    since: Option<Timestamp>,
    is_new: bool,
) -> Option<Escape> {
    let (Selector(tests), labels) = (config::selector(&json!(selector))?, labels_of(metadata));
    let unmet =
        tests.into_iter().filter(|test| !Selector(vec![test.clone()]).matches(Some(&labels)));
    let mut has_opted_out = false;
    let describe = |test: (String, _)| {
        let is_opt_out = Selector(vec![test.clone()]).matches(Some(&Labels::default()));
        has_opted_out |= is_opt_out;
        let key = test.0;
        let is_set_lately = |entry: &Value| {
            let time = entry["time"].as_str().and_then(|it| it.parse::<Timestamp>().ok());
            entry["fieldsV1"]["f:metadata"]["f:labels"][format!("f:{key}")].is_object()
                && time.map(|it| it.as_second()) >= since.map(|it| it.as_second())
        };
        match labels.get(&key) {
            _ if key == "kubernetes.io/metadata.name" => None,
            // A removal leaves no trace.
            _ if !is_opt_out => {
                (!is_new).then(|| format!("it has changed, and may have lost the label {key}"))
            }
            Some(value) if is_new => Some(format!("it has been given the label {key}={value}")),
            // The time is that of the manager's last change, to any field.
            Some(value) if list(&metadata["managedFields"]).iter().any(is_set_lately) => {
                Some(format!("it has changed, and may have been given the label {key}={value}"))
            }
            _ => None,
        }
    };
    // If anything else keeps it out, it was out before.
    let how = unmet.map(describe).collect::<Option<Vec<_>>>()?.join(", ");
    (!how.is_empty()).then_some(Escape { how, has_opted_out })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_namespace_escapes_only_by_a_label_that_exempts_it() {
        let metadata = json!({"labels": {"team": "b"}});
        for (operator, value, expected) in [("NotIn", "b", true), ("In", "a", false)] {
            let test = json!({"key": "team", "operator": operator, "values": [value]});
            let selector = serde_json::from_value(json!({"matchExpressions": [test]})).unwrap();
            assert_eq!(find(&selector, &metadata, None, true).is_some(), expected, "{operator}");
        }
    }
}

//! Which objects to recheck: those that changed in a period, or those that a report lists.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::tools::resources::Resource;
use crate::tools::{Error, input};

/// A report's lists of what got in, or may have.
const LISTS: [&str; 4] = ["denied", "mutated", "neverRechecked", "leftToFailurePolicy"];

#[derive(Default)]
pub(crate) struct Wanted {
    pub(super) since: Option<Timestamp>,
    /// By resource, namespace and name. The name is empty where it was yet to be generated.
    listed: Option<HashMap<[String; 3], Vec<Listed>>>,
    /// The report may lack some objects.
    pub(super) has_gaps: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    time: Option<Timestamp>,
    operation: String,
    resource: String,
    namespace: String,
    name: String,
    generate_name: String,
    user: String,
    /// An object in the cluster has been matched to this write.
    #[serde(skip)]
    is_found: Cell<bool>,
}

/// How an object came to be wanted.
pub(super) struct LastChange<'a> {
    pub(super) is_new: bool,
    pub(super) is_reported: bool,
    /// Only a report knows who made it. `None` if several did, since the webhook may exempt one of them.
    pub(super) user: Option<&'a str>,
}

impl Wanted {
    /// `report` is the output of `failopen report --output json`.
    pub(crate) fn new(since: Option<Timestamp>, report: Option<&Path>) -> Result<Self, Error> {
        let Some(report) = report else { return Ok(Self { since, ..Self::default() }) };
        let (name, bytes) = input::read(report)?;
        let report: Value =
            serde_json::from_str(&crate::text::decode(&bytes).0).unwrap_or_default();
        let mut listed = HashMap::<_, Vec<_>>::new();
        for list in LISTS {
            let objects = Vec::<Listed>::deserialize(&report[list])
                .map_err(|_| format!("{name}: {list}: this is not a report's list; give the output of `failopen report --output json`"))?;
            if report["totals"][list].as_u64() > Some(objects.len() as u64) {
                return Err(format!(
                    "{name}: {list}: this lists only a part; make the report with a higher --limit"
                )
                .into());
            }
            for object in objects
                .into_iter()
                .filter(|it| matches!(it.operation.as_str(), "CREATE" | "UPDATE"))
            {
                let resource = object.resource.split('/').next().unwrap_or_default();
                // A review puts a Namespace in itself, but an audit event of its creation does not.
                let namespace =
                    if resource == "namespaces" { &object.name } else { &object.namespace };
                listed
                    .entry([resource, namespace, &object.name].map(String::from))
                    .or_default()
                    .push(object);
            }
        }
        let has_gaps = report["coverage"]["gaps"].as_array().is_some_and(|gaps| !gaps.is_empty());
        Ok(Self { since, listed: Some(listed), has_gaps })
    }

    /// How many of the report's writes no object has been matched to.
    pub(super) fn not_found(&self) -> usize {
        self.listed
            .iter()
            .flat_map(HashMap::values)
            .flatten()
            .filter(|it| !it.is_found.get())
            .count()
    }

    pub(super) fn has_any(&self, resource: &Resource) -> bool {
        self.listed.as_ref().is_none_or(|listed| listed.keys().any(|key| key[0] == resource.name))
    }

    /// Whether the object has changed in the period, whatever a report lists.
    pub(super) fn unreported(&self, metadata: &Value) -> Option<LastChange<'static>> {
        let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
        let created = time(&metadata["creationTimestamp"]);
        let writes = metadata["managedFields"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["subresource"] != "status");
        let changed = writes.filter_map(|it| time(&it["time"])).chain(created).max();
        // Kubernetes keeps these times in whole seconds.
        let is_recent = |at: Option<Timestamp>| {
            at.map(|it| it.as_second()) >= self.since.map(|it| it.as_second())
        };
        is_recent(changed).then(|| LastChange {
            is_new: is_recent(created),
            is_reported: false,
            user: None,
        })
    }

    pub(super) fn change(
        &self,
        resource: &Resource,
        namespace: &str,
        metadata: &Value,
    ) -> Option<LastChange<'_>> {
        let change = self.unreported(metadata)?;
        let Some(listed) = &self.listed else { return Some(change) };
        let created =
            metadata["creationTimestamp"].as_str().and_then(|it| it.parse::<Timestamp>().ok());
        let name = metadata["name"].as_str()?;
        let named = |name: &str| {
            listed.get(&[&resource.name, namespace, name].map(String::from)).into_iter().flatten()
        };
        let was_created_by = |it: &Listed| {
            created
                .zip(it.time)
                .is_none_or(|(a, b)| a.duration_until(b).abs() < SignedDuration::from_secs(60))
        };
        let may_be_it = |it: &&Listed| {
            was_created_by(it)
                && metadata["generateName"].is_string()
                && name.starts_with(&it.generate_name)
        };
        let writes: Vec<&Listed> = named(name).chain(named("").filter(may_be_it)).collect();
        writes.iter().for_each(|it| it.is_found.set(true));
        let user = writes.first()?.user.as_str();
        // In GKE's audit log, a server-side apply that creates an object looks like an update.
        let is_new = writes.iter().any(|it| it.operation == "CREATE" || was_created_by(it));
        Some(LastChange {
            is_new,
            is_reported: true,
            user: writes.iter().all(|it| it.user == user).then_some(user),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const TIME: &str = "2020-01-01T00:00:00Z";

    /// A report of writes to Namespaces, each as its operation, name and user.
    fn of(writes: &[[&str; 3]]) -> (Wanted, Resource) {
        let writes = Vec::from_iter(writes.iter().map(|[operation, name, user]| {
            json!({"time": TIME, "operation": operation, "resource": "namespaces", "name": name, "user": user})
        }));
        let report = json!({"denied": [], "mutated": [], "neverRechecked": writes, "leftToFailurePolicy": []});
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, report.to_string()).unwrap();
        let [group, version, name, kind] = ["", "v1", "namespaces", "Namespace"].map(String::from);
        let resource = Resource { group, version, name, kind, is_namespaced: false };
        (Wanted::new(None, Some(file.path())).unwrap(), resource)
    }

    #[test]
    fn an_object_is_sent_under_its_writers_name_only_if_it_had_one_writer() {
        let (wanted, resource) =
            of(&[["CREATE", "a", "exempt"], ["UPDATE", "a", "tenant"], ["CREATE", "b", "exempt"]]);
        let user = |name| wanted.change(&resource, name, &json!({"name": name})).unwrap().user;
        assert_eq!([user("a"), user("b")], [None, Some("exempt")]);
    }

    #[test]
    fn a_reports_writes_are_matched_as_audit_logs_give_them_and_the_rest_are_counted() {
        let (wanted, resource) =
            of(&[["CREATE", "made", ""], ["UPDATE", "applied", ""], ["CREATE", "gone", ""]]);
        for name in ["made", "applied"] {
            let metadata =
                json!({"name": name, "creationTimestamp": TIME, "deletionTimestamp": TIME});
            assert!(wanted.change(&resource, name, &metadata).unwrap().is_new, "{name}");
        }
        assert_eq!(wanted.not_found(), 1);
    }
}

//! One object's change, and how it is written.

use std::cell::Cell;

use http::Method;
use serde_json::{Value, json};

use crate::cluster::Inventory;
use crate::tools::inject::tree::{self, list, list_path, path};

const MANAGER: &str = "failopen";

/// `before` is null for a creation, and `after` for a deletion.
#[derive(Clone)]
pub(super) struct Change {
    pub(super) before: Value,
    pub(super) after: Value,
    /// It has been sent, so an undo must take it back.
    pub(super) is_made: Cell<bool>,
}

impl Change {
    pub(super) fn new(before: Value, after: Value) -> Self {
        Self { before, after, is_made: Cell::new(false) }
    }

    /// Those that lead from one list of objects to another.
    pub(super) fn between(before: &[Value], after: &[Value]) -> Vec<Self> {
        let twin =
            |among: &[Value], object| among.iter().find(|it| tree::is_same(it, object)).cloned();
        let kept = after
            .iter()
            .filter(|it| !it.is_null())
            .map(|object| Self::new(twin(before, object).unwrap_or_default(), object.clone()));
        let gone = before.iter().filter(|object| twin(after, object).is_none());
        let gone = gone.map(|object| Self::new(object.clone(), Value::Null));
        kept.chain(gone).filter(|change| change.before != change.after).collect()
    }

    pub(super) fn object(&self) -> &Value {
        if self.after.is_null() { &self.before } else { &self.after }
    }

    pub(super) fn verb(&self) -> &'static str {
        match (self.before.is_null(), self.after.is_null()) {
            (true, _) => "create",
            (_, true) => "delete",
            _ => "patch",
        }
    }

    pub(super) async fn make(&self, cluster: &Inventory) -> Result<(), String> {
        // A merge patch replaces a whole list, such as the containers.
        if tree::is_workload(&self.before) && !tree::is_added(&self.before) {
            let now: Value = cluster.get(&path(&self.before)).await?.unwrap_or_default();
            if tree::pod(&now) != tree::pod(&self.before) {
                return Err(format!("{} has been changed meanwhile", tree::title(&self.before)));
            }
        }
        self.is_made.set(true);
        let written = self.send(cluster, "").await?;
        if tree::is_added(self.object()) {
            return Ok(());
        }
        // Helm 4 and Flux apply on the server, and would meet a conflict over each field that is ours.
        let managers = list(&written["metadata"]["managedFields"]);
        let mut others =
            Vec::from_iter(managers.iter().filter(|it| it["manager"] != MANAGER).cloned());
        if others.len() < managers.len() {
            // An empty list would be taken to mean no change.
            others.resize(others.len().max(1), json!({}));
            let patch = json!({"metadata": {"managedFields": others}});
            cluster.write(Method::PATCH, &path(self.object()), &patch).await?;
        }
        Ok(())
    }

    /// A dry run, which meets validation, quotas and admission.
    pub(super) async fn try_out(&self, cluster: &Inventory) -> Result<(), String> {
        // The right to bind a role is judged by that role, which may not exist yet.
        if tree::text(&self.object()["kind"]).ends_with("RoleBinding") {
            return Ok(());
        }
        self.send(cluster, "&dryRun=All").await.map(drop)
    }

    /// Takes `after` as the apiserver would store it, with its defaults. If the caller may not write
    /// it, the check of permissions will say so.
    pub(super) async fn settle(&mut self, cluster: &Inventory) {
        // Any other object may have a policy, which would make a removal look like no change.
        let is_free = tree::is_workload(&self.after) || tree::is_added(&self.after);
        if is_free
            && self.verb() == "patch"
            && let Ok(mut stored) = self.send(cluster, "&dryRun=All").await
        {
            tree::drop_server_fields(&mut stored);
            if self.before["spec"]["replicas"].is_null() && stored["spec"].is_object() {
                tree::set_or_remove(&mut stored["spec"], "replicas", &Value::Null);
            }
            if stored == self.before {
                self.after = stored;
            } else if stored["spec"]["template"] == self.before["spec"]["template"]
                && tree::is_workload(&stored)
            {
                self.after["spec"]["template"] = stored["spec"]["template"].take();
            }
        }
    }

    async fn send(&self, cluster: &Inventory, query: &str) -> Result<Value, String> {
        let (method, path, body) = match self.verb() {
            "create" => (Method::POST, list_path(&self.after), self.after.clone()),
            "delete" => (Method::DELETE, path(&self.before), Value::Null),
            _ => (Method::PATCH, path(&self.after), merge_patch(&self.before, &self.after)),
        };
        let written =
            cluster.write(method, &format!("{path}?fieldManager={MANAGER}{query}"), &body).await;
        written
            .map_err(|why| format!("cannot {} {}: {why}", self.verb(), tree::title(self.object())))
    }
}

/// RFC 7386. Outside the lists that it changes, it keeps what others have changed since `before` was read.
fn merge_patch(before: &Value, after: &Value) -> Value {
    let (Some(old), Some(new)) = (before.as_object(), after.as_object()) else {
        return after.clone();
    };
    let changed = new.iter().filter(|(key, value)| before[key] != **value);
    let changed = changed.map(|(key, value)| (key.clone(), merge_patch(&before[key], value)));
    let removed = old.iter().filter(|(key, _)| !new.contains_key(*key)).map(|(key, value)| {
        // Some of an object's annotations are not in `before`, and must stay.
        (
            key.clone(),
            if key == "annotations" { merge_patch(value, &json!({})) } else { Value::Null },
        )
    });
    changed.chain(removed).collect()
}

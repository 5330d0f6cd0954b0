//! Reads a node's Lease, and marks a pod unready as the node controller would, or takes that back.

use std::time::Duration;

use http::Method;
use http::header::DATE;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::error::ApiError;
use super::inventory::{self, Inventory, status_message};
use super::pods::PodOnNode;
use crate::text;

/// In the pod's `Ready` condition. It tells our mark from the kubelet's and the node controller's.
pub(crate) const REASON: &str = "FailopenNodeLost";

#[derive(Clone)]
pub(crate) struct Marker(Inventory);

#[derive(Clone, Debug)]
pub(crate) struct Lease {
    pub(crate) version: String,
    /// Since it was renewed, to the second. Both ends are by the apiserver's clock, so no node's counts.
    pub(crate) age: Duration,
    /// Between two renewals.
    pub(crate) interval: Duration,
}

pub(crate) enum Unread {
    ForNow,
    /// It is forbidden, or there is none.
    ForGood(String),
}

impl Marker {
    pub(crate) async fn connect() -> Result<Self, String> {
        let client = inventory::own_client().await.map_err(|error| text::chain(&error))?;
        Ok(Self(Inventory::of(client)))
    }

    /// The caller bounds the time.
    pub(crate) async fn lease(&self, node: &str) -> Result<Lease, Unread> {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
        let answer = self.0.send(&path, None, 1 << 20).await.map_err(|_| Unread::ForNow)?;
        if matches!(answer.status().as_u16(), 403 | 404) {
            return Err(Unread::ForGood(status_message(answer.body()).unwrap_or_default()));
        }
        let read = || {
            let lease: Value = serde_json::from_slice(answer.body()).ok()?;
            let now = jiff::fmt::rfc2822::DateTimeParser::new()
                .parse_timestamp(answer.headers().get(DATE)?)
                .ok()?;
            let writes = lease["metadata"]["managedFields"].as_array()?.iter();
            let renewed =
                writes.filter_map(|it| it["time"].as_str()?.parse::<Timestamp>().ok()).max()?;
            Some(Lease {
                version: lease["metadata"]["resourceVersion"].as_str()?.into(),
                age: renewed.duration_until(now).try_into().unwrap_or_default(),
                interval: Duration::from_secs(
                    lease["spec"]["leaseDurationSeconds"].as_u64()?.min(3600),
                ) / 4,
            })
        };
        read().ok_or(Unread::ForNow)
    }

    /// Sets the mark, or takes it back. Returns the pod's uid, unless there was nothing to change.
    pub(crate) async fn set(
        &self,
        pod: &PodOnNode,
        is_lost: bool,
    ) -> Result<Option<String>, ApiError> {
        let Some(found) = self.0.try_get::<Value>(&path(pod)).await? else { return Ok(None) };
        let ready = condition(&found, "Ready");
        let is_true = |kind: &str| condition(&found, kind)["status"] == "True";
        let mut gates = found["spec"]["readinessGates"].as_array().into_iter().flatten();
        let was_ready = is_true("ContainersReady")
            && gates.all(|it| it["conditionType"].as_str().is_some_and(is_true));
        let mut changed = match is_lost {
            true if is_true("Ready") && found["spec"]["nodeName"] == pod.node => json!({
                "status": "False", "reason": REASON,
                "message": format!("failopen cannot reach this pod, and the Lease of node {} is overdue", pod.node),
            }),
            false if ready["reason"] == REASON && was_ready => json!({"status": "True"}),
            false if ready["reason"] == REASON => {
                json!({"status": "False", "reason": "ContainersNotReady"})
            }
            _ => return Ok(None),
        };
        (changed["type"], changed["lastTransitionTime"]) =
            (json!("Ready"), json!(format!("{:.0}", Timestamp::now())));
        let conditions = found["status"]["conditions"].as_array().into_iter().flatten();
        let conditions =
            Value::from_iter(conditions.map(|it| if it == ready { &changed } else { it }).cloned());
        // With the version, an attempt that is held up cannot land on a later state of the pod.
        let version = json!({"resourceVersion": found["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": version, "status": {"conditions": conditions}});
        self.0.write(Method::PATCH, &path(pod), &patch).await?;
        Ok(found["metadata"]["uid"].as_str().map(Into::into))
    }
}

fn path(PodOnNode { namespace, name, .. }: &PodOnNode) -> String {
    format!("/api/v1/namespaces/{namespace}/pods/{name}/status")
}

fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    let mut all = pod["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

//! Puts one stored object to one webhook, through the apiserver's proxy to its Service.
//!
//! A dry run of the write would not do. Creating an object that exists ends in a 409, which hides any
//! mutation, and it would need the right to create everything.

use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use serde_json::{Value, json};

use super::resources::Resource;
use crate::admission::tree::Allowance;
use crate::admission::{Answer, Review, patch};
use crate::cluster::{Inventory, status_message};
use crate::policy::{Reason, Require, Subject};
use crate::text;
use crate::tools::webhook;

/// These parts of the original review are not known, so a `matchCondition` on them cannot be judged.
const MADE_UP: [&str; 5] = ["userInfo", "dryRun", "oldObject", "operation", "options"];

pub(super) struct Question<'a> {
    pub(super) webhook: &'a ValidatingWebhook,
    /// Those of its `matchConditions` that can be evaluated here.
    conditions: Require,
}

pub(super) enum DryRunReply {
    Allowed,
    Denied(String),
    /// With the object as its patch leaves it.
    Mutated(Value),
    /// The webhook has answered, but with no verdict.
    Unusable(String),
    Unanswered(String),
}

impl<'a> Question<'a> {
    /// A condition that cannot be evaluated here is added to `notes`.
    pub(super) fn new(
        webhook: &'a ValidatingWebhook,
        notes: &mut Vec<String>,
    ) -> Result<Self, String> {
        let name = &webhook.name;
        if webhook.client_config.service.is_none() {
            return Err(format!(
                "{name} is called by URL, and the apiserver can pass a review on only to a Service"
            ));
        } else if !webhook.side_effects.starts_with("None") {
            return Err(format!(
                "{name} does not declare that a dry run has no side effects; set its sideEffects"
            ));
        }
        let (mut conditions, mut room) = (Require::default(), usize::MAX);
        for condition in webhook.match_conditions.iter().flatten() {
            if MADE_UP.iter().any(|field| condition.expression.contains(field))
                || conditions.add(&condition.expression, None, &mut room).is_err()
            {
                notes.push(format!("The matchCondition {} of {name} cannot be evaluated here and was ignored, so a finding may be an object that it exempts.", condition.name));
            }
        }
        Ok(Self { webhook, conditions })
    }

    /// Without regard to its `matchConditions`.
    pub(super) fn always(webhook: &'a ValidatingWebhook) -> Self {
        Self { webhook, conditions: Require::default() }
    }

    /// `None` if its `matchConditions` leave the object out.
    pub(super) fn review(
        &self,
        resource: &Resource,
        operation: &str,
        mut object: Value,
        user: &Value,
    ) -> Option<Review> {
        let (metadata, stored) = (object["metadata"].clone(), &mut object);
        (stored["apiVersion"], stored["kind"]) =
            (resource.api_version().into(), resource.kind.clone().into());
        let old = (operation == "UPDATE").then(|| stored.clone());
        if old.is_none() {
            as_created(stored, resource);
        }
        let kind =
            json!({"group": resource.group, "version": resource.version, "kind": resource.kind});
        let plural = json!({"group": resource.group, "version": resource.version, "resource": resource.name});
        let options = json!({"apiVersion": "meta.k8s.io/v1", "kind": if old.is_some() { "UpdateOptions" } else { "CreateOptions" }, "dryRun": ["All"]});
        let mut request = json!({
            "uid": format!("failopen-recheck-{:016x}", fastrand::u64(..)), "kind": kind, "resource": plural, "requestKind": kind,
            "requestResource": plural, "name": metadata["name"], "namespace": namespace_of(resource, &metadata), "operation": operation,
            "userInfo": user, "object": object, "oldObject": old, "dryRun": true, "options": options,
        });
        request.as_object_mut()?.retain(|key, value| key != "namespace" || value != "");
        let versions = &self.webhook.admission_review_versions;
        let version = versions.iter().find(|it| matches!(it.as_str(), "v1" | "v1beta1"))?;
        let review = json!({"kind": "AdmissionReview", "apiVersion": format!("admission.k8s.io/{version}"), "request": request});
        let review = Review::read(&review.to_string().into())?;
        let subject =
            Subject { review: &review, path: "/", namespace_labels: None, not_parsed: None };
        let is_left_out = !self.conditions.is_empty()
            && matches!(self.conditions.check(&subject), Err(Reason::Unmet(_)));
        (!is_left_out).then_some(review)
    }

    pub(super) async fn ask(&self, cluster: &Inventory, review: &Review) -> DryRunReply {
        self.verdict(cluster, review).await.unwrap_or_else(DryRunReply::Unanswered)
    }

    async fn verdict(&self, cluster: &Inventory, review: &Review) -> Result<DryRunReply, String> {
        let service = self.webhook.client_config.service.as_ref().ok_or("it has no Service")?;
        let seconds = self.webhook.timeout_seconds.unwrap_or(10).unsigned_abs();
        let (port, path) = (service.port.unwrap_or(443), webhook::path(self.webhook));
        let path = format!(
            "/api/v1/namespaces/{}/services/https:{}:{port}/proxy{path}?timeout={seconds}s",
            service.namespace, service.name
        );
        let sent = cluster.send(&path, Some(review.body().to_vec()), 32 << 20);
        let answer = tokio::time::timeout(
            Duration::from_secs(seconds.into()) + Duration::from_secs(2),
            sent,
        )
        .await;
        let answer = answer.map_err(|_| format!("no answer in {seconds} s"))??;
        let verdict = match Answer::judge(review, answer.status(), answer.headers(), answer.body())
        {
            Ok(Answer::Verdict(verdict)) => verdict,
            Ok(_) => {
                return Ok(DryRunReply::Unusable("its answer is a redirect, or too large".into()));
            }
            Err(defect) => {
                // The webhook's own error may quote a Secret. One that names a Service or the proxy is not its own.
                let is_safe = |it: &String| {
                    !review.request.is_for_core("secrets") || it.starts_with("failopen: ")
                };
                let said = status_message(answer.body()).filter(is_safe);
                let status = answer.status().as_u16();
                let unusable = DryRunReply::Unusable(format!(
                    "its answer (HTTP {status}) is unusable: {defect}"
                ));
                return said.map_or(Ok(unusable), Err);
            }
        };
        let message = text::clip(verdict.message_about(review), 1000).into_owned();
        let annotation = |key| verdict.annotations.get(key).map(String::as_str);
        match (annotation("failopen-rule"), annotation("failopen-action")) {
            (None, _) | (_, Some("protect")) => {}
            (Some(rule), Some("waive")) => {
                return Ok(DryRunReply::Denied(format!(
                    "failopen's rule \"{rule}\" waives this denial"
                )));
            }
            (Some(rule), _) => {
                return Err(format!("failopen's rule \"{rule}\" answered, and not the webhook"));
            }
        }
        if verdict.is_internal_error() {
            return Ok(DryRunReply::Unusable(format!(
                "it answered with code {}: {message}",
                verdict.code
            )));
        } else if !verdict.allowed {
            return Ok(DryRunReply::Denied(message));
        }
        let object =
            review.objects().and_then(|it| it.new.as_ref()).ok_or("the object cannot be read")?;
        if verdict.patch.is_empty() {
            return Ok(DryRunReply::Allowed);
        }
        let object = Allowance::new(object.json.len() + verdict.patch.len()).node(&object.json);
        let patched =
            patch::apply(&verdict.patch, object).ok().and_then(|it| serde_json::to_vec(&it).ok());
        let patched = patched.and_then(|text| serde_json::from_slice(&text).ok());
        Ok(patched.map_or(
            DryRunReply::Unusable("its patch cannot be applied".into()),
            DryRunReply::Mutated,
        ))
    }
}

/// As the apiserver gives it in a review: a Namespace is in itself.
pub(super) fn namespace_of<'a>(resource: &Resource, metadata: &'a Value) -> &'a str {
    let is_namespace = resource.group.is_empty() && resource.name == "namespaces";
    metadata[if is_namespace { "name" } else { "namespace" }].as_str().unwrap_or_default()
}

/// Takes out what Kubernetes has added since, which a policy may forbid in a new object.
fn as_created(object: &mut Value, resource: &Resource) {
    let was_scheduled = resource.kind == "Pod"
        && !object["metadata"]["managedFields"].to_string().contains("f:nodeName");
    let metadata = json!({"resourceVersion": null, "managedFields": null, "deletionTimestamp": null, "deletionGracePeriodSeconds": null});
    let mut added = json!({"status": null, "metadata": metadata});
    if was_scheduled {
        added["spec"] = json!({"nodeName": null});
    }
    json_patch::merge(object, &added);
}

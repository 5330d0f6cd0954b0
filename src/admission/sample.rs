//! Synthetic reviews that the proxy builds itself.

use serde_json::{Value, json};

use super::review::Review;
use super::tree::Allowance;

/// The name of the object, the container and the user in a probe.
const NAME: &str = "failopen-confirm";

impl Review {
    /// A write of an object with no content. `resource` is `GROUP/RESOURCE[/SUBRESOURCE]`.
    pub(crate) fn of_write(user: &str, operation: &str, resource: &str, namespace: &str) -> Self {
        let mut parts = resource.split('/');
        let [group, resource, sub_resource] = [(); 3].map(|()| parts.next().unwrap_or_default());
        let own_group = user.starts_with("system:node:").then_some("system:nodes");
        let groups: Vec<&str> = own_group.into_iter().chain(["system:authenticated"]).collect();
        let object = json!({"metadata": {"name": "sample"}});
        let request = json!({
            "uid": "sample", "resource": {"group": group, "version": "v1", "resource": resource}, "subResource": sub_resource,
            "name": "sample", "namespace": namespace, "operation": operation,
            "userInfo": {"username": user, "groups": groups}, "object": object, "oldObject": object,
        });
        wrap_request("admission.k8s.io/v1", &request).expect("a whole review")
    }

    /// A dry run of the same operation on the same kind, with a placeholder object, namespace and
    /// user, so that this review's author controls none of its content. A Secret becomes a
    /// ConfigMap.
    pub(crate) fn blank_like(&self) -> Option<Self> {
        let (like, is_secret) = (&self.request, self.request.is_for_core("secrets"));
        let (group, version) = (&like.resource.group, &like.resource.version);
        let resource =
            json!({"group": group, "version": version, "resource": self.blank_resource()});
        let text = &self.objects()?.request;
        let request = Allowance::new(text.len()).node(text);
        let part = |key| request.at(&["kind", key]).and_then(|it| it.as_str()).unwrap_or_default();
        let name = if is_secret { "ConfigMap".into() } else { part("kind") };
        let kind = json!({"group": part("group"), "version": part("version"), "kind": name});

        let is_namespaced = !like.namespace.is_empty() && !like.is_for_core("namespaces");
        let mut object = json!({
            "apiVersion": format!("{}/{}", part("group"), part("version")).trim_start_matches('/'),
            "kind": name,
            "metadata": {"name": NAME, "namespace": is_namespaced.then_some("default")},
            "spec": spec_of(&name),
        });
        if name == "PodTemplate" {
            object["template"] = spec_of("Job")["template"].take();
        }
        self.dry_run([kind, resource], (like.operation.as_str(), &like.sub_resource), object)
    }

    /// Whether [`Self::blank_like`] would be on the resource of `blank`. It is far cheaper than to make one.
    pub(crate) fn has_resource_of(&self, blank: &Self) -> bool {
        let (own, other) = (&self.request.resource, &blank.request.resource);
        (&own.group, &own.version, self.blank_resource())
            == (&other.group, &other.version, &other.resource)
    }

    fn blank_resource(&self) -> &str {
        if self.request.is_for_core("secrets") {
            "configmaps"
        } else {
            &self.request.resource.resource
        }
    }

    /// The dry run that would create `object`, in this review's version.
    pub(crate) fn dry_run_of(&self, object: &Value) -> Option<Self> {
        let (api_version, name) = (object["apiVersion"].as_str()?, object["kind"].as_str()?);
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let gvk = kube::core::GroupVersionKind::gvk(group, version, name);
        let plural = kube::core::ApiResource::from_gvk(&gvk).plural;
        let kind = json!({"group": group, "version": version, "kind": name});
        let resource = json!({"group": group, "version": version, "resource": plural});
        // Only a review can say whether a kind is namespaced, and most are.
        let is_cluster_scoped = name == "Namespace"
            || (self.request.resource.resource == plural && self.request.namespace.is_empty());
        let mut whole = json!({"metadata": {"name": NAME}});
        if !is_cluster_scoped {
            whole["metadata"]["namespace"] = "default".into();
        }
        json_patch::merge(&mut whole, object);
        self.dry_run([kind, resource], ("CREATE", ""), whole)
    }

    fn dry_run(
        &self,
        [kind, resource]: [Value; 2],
        (operation, sub_resource): (&str, &str),
        mut object: Value,
    ) -> Option<Self> {
        let name = object["metadata"]["name"].clone();
        let namespace = if resource["resource"] == "namespaces" {
            &name
        } else {
            &object["metadata"]["namespace"]
        }
        .clone();
        let old = matches!(operation, "UPDATE" | "DELETE").then(|| object.clone());
        if operation == "DELETE" {
            object = Value::Null;
        }
        let request = json!({
            "uid": NAME, "kind": kind, "resource": resource, "subResource": sub_resource,
            "requestKind": kind, "requestResource": resource, "name": name, "namespace": namespace, "operation": operation,
            "userInfo": {"username": NAME, "groups": ["system:authenticated"]},
            "object": object, "oldObject": old, "dryRun": true,
        });
        wrap_request(self.version.as_str(), &request)
    }
}

/// A minimal spec for `kind`. Many webhooks assume that a pod has a container.
fn spec_of(kind: &str) -> Value {
    let pod =
        json!({"containers": [{"name": NAME, "image": "registry.invalid/failopen-confirm:1"}]});
    let labels = json!({"app": NAME});
    let workload = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    match kind {
        "Pod" => pod,
        "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" | "Job" => workload,
        "ReplicationController" => json!({"selector": labels, "template": workload["template"]}),
        "CronJob" => json!({"schedule": "@daily", "jobTemplate": {"spec": workload}}),
        _ => json!({}),
    }
}

fn wrap_request(version: &str, request: &Value) -> Option<Review> {
    let review = json!({"kind": "AdmissionReview", "apiVersion": version, "request": request});
    Review::read(&review.to_string().into())
}

#[cfg(test)]
mod tests {
    use crate::fixtures;

    #[test]
    fn a_blank_review_is_a_dry_run_with_nothing_of_its_model_and_no_secret() {
        for (name, _) in fixtures::bodies().filter(|(name, _)| name != "conversion-review") {
            let model = fixtures::review(&name);
            let blank = model.blank_like().unwrap();
            let text = str::from_utf8(blank.body()).unwrap();
            assert!(blank.is_dry_run() && blank.request.operation == model.request.operation);
            assert!(!["shop", "alice", "ecret"].iter().any(|word| text.contains(word)), "{text}");
            assert_eq!(blank.request.resource == model.request.resource, name != "secret-create");
            assert!(model.has_resource_of(&blank));
            let is_on_config_maps = blank.request.resource.resource == "configmaps";
            assert_eq!(
                fixtures::review("secret-create").has_resource_of(&blank),
                is_on_config_maps
            );
        }
    }
}

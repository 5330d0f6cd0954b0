//! What lets a standby mark a pod on a lost node, and no more than that.
//!
//! RBAC cannot say which pods, or which fields: `pods/status` also changes labels and addresses. So
//! the right comes with a ValidatingAdmissionPolicy. `deploy/chart` has the same one.

use serde_json::{Value, json};

use super::rbac::Scope;

const ONLY_READINESS: &str = "\
[[dyn(object).metadata, dyn(oldObject).metadata], [dyn(object).status, dyn(oldObject).status]].all(pair,
  [0, 1].all(i, pair[i].all(key, key in ['conditions', 'managedFields'] || (key in pair[1 - i] && pair[0][key] == pair[1][key]))))
&& object.status.conditions.filter(c, c.type != 'Ready') == oldObject.status.conditions.filter(c, c.type != 'Ready')";

pub(super) fn grants() -> [(Scope, Value); 3] {
    let rule = |group, resource, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    [
        (Scope::Namespace(None), rule("", "pods/status", &["get", "patch"])),
        (Scope::Namespace(None), rule("", "events", &["create"])),
        (Scope::Cluster, rule("coordination.k8s.io", "leases", &["get"])),
    ]
}

/// The policy and its binding, for this `account` and the pods that `service` selects.
pub(super) fn confinement(namespace: &str, account: &str, service: &Value) -> [Value; 2] {
    let (name, selector) = (format!("{namespace}-{account}"), &service["spec"]["selector"]);
    let is_selected = format!(
        "[{selector}].all(wanted, wanted.all(key, oldObject.metadata.?labels[?key] == optional.of(wanted[key])))"
    );
    let policy = json!({
        "failurePolicy": "Fail",
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "resourceRules": [{"operations": ["UPDATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/status"]}],
        },
        "matchConditions": [{"name": "standby", "expression": format!("request.userInfo.username == 'system:serviceaccount:{namespace}:{account}'")}],
        "validations": [
            {"expression": is_selected, "message": "failopen may mark only the pods of its own Service"},
            {"expression": ONLY_READINESS, "message": "failopen may change only the Ready condition"},
        ],
    });
    let binding = json!({"policyName": name, "validationActions": ["Deny"]});
    [("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding)].map(|(kind, spec)| {
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    })
}

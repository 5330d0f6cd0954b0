//! Writes whose effect outlasts an outage: they change who is checked, or who may do what.

use super::preset::Home;
use crate::admission::Request;

pub(crate) const LASTING: &str = "Namespaces, RBAC, Secrets and policy objects";

/// The proxy cannot know which objects its webhook reads as policy, so this errs on the wide side.
pub(crate) fn is_lasting(request: &Request, home: Option<&Home>) -> bool {
    let (group, resource) = (&*request.resource.group, &*request.resource.resource);
    let is_at_home = home.is_some_and(|home| home.namespace == request.namespace);
    match group {
        "" => {
            matches!(resource, "namespaces" | "secrets") || (resource == "configmaps" && is_at_home)
        }
        "rbac.authorization.k8s.io" | "certificates.k8s.io" => true,
        "apiextensions.k8s.io" | "apiregistration.k8s.io" => true,
        _ if !group.contains('.') || group.ends_with(".k8s.io") => false,
        _ => request.namespace.is_empty() || is_at_home || is_named_as_a_policy(resource),
    }
}

pub(super) fn is_named_as_a_policy(resource: &str) -> bool {
    ["polic", "constraint", "exception", "exemption"].iter().any(|word| resource.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Review;

    #[test]
    fn it_takes_in_the_policies_of_the_usual_engines_and_no_workload() {
        let home = Home { namespace: "policy".into(), ..Home::default() };
        for (resource, namespace, expected) in [
            ("/namespaces", "team", true),
            ("/secrets", "team", true),
            ("rbac.authorization.k8s.io/rolebindings", "team", true),
            ("certificates.k8s.io/certificatesigningrequests/approval", "", true),
            ("constraints.gatekeeper.sh/k8srequiredlabels", "", true),
            ("config.gatekeeper.sh/configs", "policy", true),
            ("kyverno.io/policyexceptions", "team", true),
            ("/configmaps", "policy", true),
            ("/configmaps", "team", false),
            ("apps/deployments", "policy", false),
            ("tekton.dev/taskruns", "team", false),
            ("/nodes", "", false),
        ] {
            let review = Review::of_write("u", "UPDATE", resource, namespace);
            assert_eq!(is_lasting(&review.request, Some(&home)), expected, "{resource}");
        }
    }
}

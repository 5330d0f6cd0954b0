//! `preset: control-plane`: the writes that Kubernetes needs to stay up, and who makes them.
//!
//! Controllers also act for tenants: a tenant's pods come from `replicaset-controller`. So outside
//! the system namespaces no row lets anything be created that a tenant could have written.

use crate::admission::{Request, User};
use crate::words::words;

words!(
    /// A class of user.
    Actor {
        Node = "node",
        /// The apiserver, scheduler, controller managers and kube-proxy.
        Component = "component",
        /// A service account of `kube-system`.
        Controller = "controller",
        /// A node that is joining.
        Bootstrapper = "bootstrapper",
        ServiceAccount = "serviceAccount",
        Admin = "admin",
        User = "user",
    }
);

const CONTROLLER: &str = "system:serviceaccount:kube-system:";
pub(crate) const SYSTEM_NAMESPACES: [&str; 2] = ["kube-system", "kube-node-lease"];

struct Row {
    /// Empty for any.
    operations: &'static [&'static str],
    groups: &'static [&'static str],
    resources: &'static [&'static str],
    /// Only in [`SYSTEM_NAMESPACES`].
    is_confined: bool,
    by: By,
}

enum By {
    /// Any node, component or controller.
    All,
    /// Nodes, components, and these controllers. Others may be add-ons that apply tenants' manifests.
    Named(&'static [&'static str]),
    /// Nodes, components, and a node that is joining with a bootstrap token.
    Joining,
}

const fn anywhere(
    operations: &'static [&'static str],
    groups: &'static [&'static str],
    resources: &'static [&'static str],
    by: By,
) -> Row {
    Row { operations, groups, resources, is_confined: false, by }
}

const fn confined(groups: &'static [&'static str], resources: &'static [&'static str]) -> Row {
    Row { operations: &[], groups, resources, is_confined: true, by: By::All }
}

const ROWS: [Row; 14] = [
    confined(&["coordination.k8s.io"], &["leases", "leasecandidates"]),
    confined(
        &["", "apps", "batch"],
        &[
            "pods",
            "replicasets",
            "controllerrevisions",
            "jobs",
            "configmaps",
            "serviceaccounts",
            "serviceaccounts/token",
        ],
    ),
    anywhere(
        &["UPDATE"],
        &[
            "",
            "apps",
            "batch",
            "policy",
            "apiregistration.k8s.io",
            "certificates.k8s.io",
            "flowcontrol.apiserver.k8s.io",
            "storage.k8s.io",
            "resource.k8s.io",
        ],
        &["*/status"],
        By::All,
    ),
    anywhere(&["CREATE", "UPDATE"], &["", "events.k8s.io"], &["events"], By::All),
    anywhere(&["CREATE", "UPDATE"], &["", "storage.k8s.io"], &["nodes", "csinodes"], By::All),
    anywhere(
        &[],
        &["", "discovery.k8s.io"],
        &["endpoints", "endpointslices"],
        By::Named(&[
            "endpoint-controller",
            "endpointslice-controller",
            "endpointslicemirroring-controller",
        ]),
    ),
    anywhere(&["CREATE"], &[""], &["pods/binding", "serviceaccounts/token"], By::Named(&[])),
    anywhere(
        &["DELETE"],
        &[""],
        &["pods"],
        By::Named(&["node-controller", "pod-garbage-collector"]),
    ),
    anywhere(&["CREATE"], &["certificates.k8s.io"], &["certificatesigningrequests"], By::Joining),
    anywhere(
        &["UPDATE"],
        &["certificates.k8s.io"],
        &["certificatesigningrequests/approval"],
        By::Named(&["certificate-controller"]),
    ),
    anywhere(&[], &["networking.k8s.io"], &["ipaddresses"], By::Named(&[])),
    anywhere(
        &["CREATE", "DELETE"],
        &["storage.k8s.io"],
        &["volumeattachments"],
        By::Named(&["attachdetach-controller"]),
    ),
    // A claim that is created copies a tenant's template.
    anywhere(
        &["UPDATE"],
        &["resource.k8s.io"],
        &["resourceclaims"],
        By::Named(&["resource-claim-controller"]),
    ),
    anywhere(
        &["CREATE"],
        &["authentication.k8s.io", "authorization.k8s.io"],
        &["tokenreviews", "subjectaccessreviews"],
        By::All,
    ),
];

impl Actor {
    pub(crate) fn of(User { username, groups }: &User) -> Self {
        let is_in = |wanted: &str| groups.iter().any(|group| group == wanted);
        match username.strip_prefix("system:").unwrap_or_default() {
            name if name.starts_with("node:") && is_in("system:nodes") => Self::Node,
            name if name.starts_with("kube-") => Self::Component,
            "apiserver" | "cloud-controller-manager" => Self::Component,
            "k3s-supervisor" if is_in("system:masters") => Self::Component,
            _ if username == "aksService" && is_in("system:masters") => Self::Component,
            _ if username == "k3s-cloud-controller-manager" => Self::Component,
            name if name.starts_with("bootstrap:") && is_in("system:bootstrappers") => {
                Self::Bootstrapper
            }
            _ if username.starts_with(CONTROLLER) => Self::Controller,
            name if name.starts_with("serviceaccount:") => Self::ServiceAccount,
            _ if is_in("system:masters") || is_in("kubeadm:cluster-admins") => Self::Admin,
            _ => Self::User,
        }
    }

    pub(crate) fn is_control_plane(self) -> bool {
        matches!(self, Self::Node | Self::Component | Self::Controller)
    }
}

pub(crate) fn holds(request: &Request) -> bool {
    match Actor::of(&request.user_info) {
        Actor::Bootstrapper => {
            ROWS.iter().any(|row| matches!(row.by, By::Joining) && row.holds(request))
        }
        actor => actor.is_control_plane() && ROWS.iter().any(|row| row.holds(request)),
    }
}

impl Row {
    fn holds(&self, request: &Request) -> bool {
        let is_resource = |pattern: &&str| {
            let (resource, sub_resource) = pattern.split_once('/').unwrap_or((pattern, ""));
            (resource == "*" || resource == request.resource.resource)
                && sub_resource == request.sub_resource
        };
        let controller = request.user_info.username.strip_prefix(CONTROLLER);
        self.groups.contains(&request.resource.group.as_str())
            && self.resources.iter().any(is_resource)
            && (self.operations.is_empty() || self.operations.contains(&request.operation.as_str()))
            && (!self.is_confined || SYSTEM_NAMESPACES.contains(&request.namespace.as_str()))
            && match self.by {
                By::All => true,
                By::Joining => controller.is_none(),
                By::Named(names) => controller.is_none_or(|name| names.contains(&name)),
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Review;

    #[test]
    fn it_holds_for_the_control_plane_and_for_nothing_that_a_tenant_writes() {
        let controller = |name| format!("{CONTROLLER}{name}");
        for (user, operation, resource, namespace, holds) in [
            ("system:node:a", "UPDATE", "coordination.k8s.io/leases", "kube-node-lease", true),
            ("system:node:a", "UPDATE", "/pods/status", "team", true),
            ("system:node:a", "CREATE", "/pods", "team", false),
            ("system:kube-scheduler", "CREATE", "/pods/binding", "team", true),
            ("system:kube-controller-manager", "CREATE", "/pods", "team", false),
            (&controller("replicaset-controller"), "CREATE", "/pods", "kube-system", true),
            (&controller("replicaset-controller"), "CREATE", "/pods", "team", false),
            (&controller("deployment-controller"), "CREATE", "apps/replicasets", "team", false),
            (&controller("endpoint-controller"), "UPDATE", "/endpoints", "team", true),
            (&controller("helm-controller"), "UPDATE", "/endpoints", "team", false),
            (&controller("helm-controller"), "UPDATE", "/namespaces", "kube-system", false),
            (&controller("helm-controller"), "CONNECT", "/pods/exec", "kube-system", false),
            ("system:serviceaccount:team:kube-system", "CREATE", "/events", "team", false),
            ("system:serviceaccount:kube-system-2:a", "CREATE", "/events", "team", false),
            ("system:apiserver", "CREATE", "networking.k8s.io/ipaddresses", "", true),
            (
                "k3s-cloud-controller-manager",
                "UPDATE",
                "coordination.k8s.io/leases",
                "kube-system",
                true,
            ),
            ("aksService", "UPDATE", "coordination.k8s.io/leases", "kube-system", false),
            (
                &controller("attachdetach-controller"),
                "CREATE",
                "storage.k8s.io/volumeattachments",
                "",
                true,
            ),
            (
                "system:kube-scheduler",
                "UPDATE",
                "resource.k8s.io/resourceclaims/status",
                "team",
                true,
            ),
            (
                &controller("resource-claim-controller"),
                "CREATE",
                "resource.k8s.io/resourceclaims",
                "team",
                false,
            ),
            ("oidc:system:node:a", "CREATE", "/events", "team", false),
            ("kube-scheduler", "UPDATE", "coordination.k8s.io/leases", "kube-system", false),
        ] {
            let review = Review::of_write(user, operation, resource, namespace);
            assert_eq!(super::holds(&review.request), holds, "{user} {operation} {resource}");
        }
    }

    #[test]
    fn some_names_count_only_in_their_group() {
        let (csr, leases) =
            ("certificates.k8s.io/certificatesigningrequests", "coordination.k8s.io/leases");
        for (user, group, resource, holds) in [
            ("system:bootstrap:abcdef", "system:bootstrappers", csr, true),
            ("system:bootstrap:abcdef", "system:bootstrappers", leases, false),
            ("system:bootstrap:abcdef", "other", csr, false),
            ("system:k3s-supervisor", "system:masters", leases, true),
            ("aksService", "system:masters", leases, true),
        ] {
            let (api_group, resource) = resource.split_once('/').unwrap();
            let review = crate::fixtures::edited("secret-create", |request| {
                request["userInfo"] = serde_json::json!({"username": user, "groups": [group]});
                request["resource"] =
                    serde_json::json!({"group": api_group, "version": "v1", "resource": resource});
                request["namespace"] = "kube-system".into();
            });
            assert_eq!(super::holds(&review.request), holds, "{user} {resource}");
        }
    }

    #[test]
    fn the_manual_lists_every_row() {
        let page = include_str!("../../../docs/more.md");
        let quoted = |words: &[&str]| format!("`{}`", words.join("`, `")).replace("``", "core");
        for Row { operations, groups, resources, is_confined, by } in &ROWS {
            let by = match by {
                By::All => "all three".into(),
                By::Joining => "nodes, components, bootstrap tokens".into(),
                By::Named([]) => "nodes, components".into(),
                By::Named(names) => format!("nodes, components, {}", quoted(names)),
            };
            let operations =
                if operations.is_empty() { "any".into() } else { operations.join(", ") };
            let place = if *is_confined { "system" } else { "anywhere" };
            let row = format!(
                "| {} | {} | {operations} | {place} | {by} |",
                quoted(resources),
                quoted(groups)
            );
            assert!(page.contains(&row), "{row}");
        }
    }
}

//! `preset: own`: what the webhook and its standby need in order to come back.

use super::control_plane::Actor;
use crate::admission::tree::{Allowance, Node};
use crate::admission::{Request, Review};

/// Where the proxy runs. The last two are empty unless `inject` has given them.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Home {
    pub(crate) namespace: String,
    /// The name of the webhook's workload.
    pub(crate) workload: String,
    /// The name of the webhook's ServiceAccount.
    pub(crate) account: String,
}

/// The webhook's own objects are far smaller, and a larger review must not be parsed here.
const LARGEST: usize = 256 << 10;

impl Home {
    pub(super) fn needs(&self, review: &Review) -> bool {
        !self.workload.is_empty()
            && review.body().len() <= LARGEST
            && (self.is_by_its_account(review) || self.is_by_its_controller(review) == Some(true))
    }

    fn is_by_its_account(&self, review: &Review) -> bool {
        let request = &review.request;
        let is_at_home = request.namespace == self.namespace;
        self.is_its_account(request)
            && match (&*request.resource.group, &*request.resource.resource, &*request.sub_resource)
            {
                (_, _, "status") => true,
                ("coordination.k8s.io", "leases", "") | ("", "secrets", "") => is_at_home,
                ("" | "events.k8s.io", "events", "") => is_at_home,
                // Gatekeeper keeps each pod's status in objects of their own.
                (_, resource, "") => is_at_home && resource.ends_with("statuses"),
                _ => false,
            }
    }

    fn is_by_its_controller(&self, review: &Review) -> Option<bool> {
        let request = &review.request;
        let kind = (&*request.resource.group, &*request.resource.resource, &*request.sub_resource);
        if !matches!(kind, ("", "pods", "") | ("apps", "replicasets" | "controllerrevisions", ""))
            || !matches!(Actor::of(&request.user_info), Actor::Controller | Actor::Component)
            || request.namespace != self.namespace
        {
            return None;
        }
        let objects = review.objects()?;
        let text = &objects.new.as_ref().or(objects.old.as_ref())?.json;
        let object = Allowance::new(text.len()).node(text);
        let owner =
            |key| object.at(&["metadata", "ownerReferences", "0", key]).and_then(Node::as_str);
        let (kind, name) = (owner("kind")?, owner("name")?);
        let workload = match &*kind {
            // Its name is its Deployment's and a hash.
            "ReplicaSet" => name.rsplit_once('-')?.0,
            "Deployment" | "StatefulSet" | "DaemonSet" => &name,
            _ => return None,
        };
        Some(workload == self.workload || self.is_standby(workload))
    }

    /// Whether a proxy is marking a pod on a lost node. That ends the outage, so it must get through.
    pub(super) fn is_a_mark(&self, request: &Request) -> bool {
        let is_its_event = request.is_for_core("events") && request.namespace == self.namespace;
        ((request.is_for_core("pods") && request.sub_resource == "status") || is_its_event)
            && self.is_its_account(request)
    }

    fn is_its_account(&self, request: &Request) -> bool {
        let account = request.user_info.username.strip_prefix("system:serviceaccount:");
        account.and_then(|it| it.split_once(':')).is_some_and(|(namespace, name)| {
            namespace == self.namespace && (name == self.account || self.is_standby(name))
        })
    }

    fn is_standby(&self, name: &str) -> bool {
        matches!(name.strip_prefix(&self.workload), Some("-standby" | "-failopen-bridge"))
    }

    /// Whether this is the `pods/exec` of `status`, `override` or `suggest`, which a webhook on every
    /// operation is asked about too. Elsewhere, a tenant could give any program that name.
    pub(crate) fn is_operator_command(&self, review: &Review) -> bool {
        let request = &review.request;
        let runs_the_channel = || {
            let text = &review.objects()?.new.as_ref()?.json;
            let options = Allowance::new(text.len()).node(text);
            let is = |path: &[&str], wanted| {
                options.at(path).and_then(Node::as_str).is_some_and(|it| it == wanted)
            };
            Some(
                is(&["container"], "failopen")
                    && is(&["command", "0"], "failopen")
                    && is(&["command", "1"], "channel"),
            )
        };
        request.sub_resource == "exec"
            && request.is_for_core("pods")
            && request.namespace == self.namespace
            && review.body().len() <= 32 << 10
            && runs_the_channel() == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn home(namespace: &str) -> Home {
        Home { namespace: namespace.into(), workload: "gate".into(), account: "keeper".into() }
    }

    #[test]
    fn only_the_channel_in_the_proxys_own_container_is_an_operators_command() {
        for (namespace, container, command, expected) in [
            ("shop", "failopen", "channel", true),
            ("other", "failopen", "channel", false),
            ("shop", "webhook", "channel", false),
            ("shop", "failopen", "drain", false),
        ] {
            let review = crate::fixtures::edited("pod-exec-connect", |request| {
                request["object"]["container"] = container.into();
                request["object"]["command"] = serde_json::json!(["failopen", command]);
            });
            assert_eq!(home(namespace).is_operator_command(&review), expected);
        }
    }

    #[test]
    fn it_holds_for_the_webhooks_own_pods_and_for_no_other_in_its_namespace() {
        let controller = "system:serviceaccount:kube-system:replicaset-controller";
        for (user, namespace, kind, owner, holds) in [
            (controller, "shop", "ReplicaSet", "gate-5d4f", true),
            (controller, "shop", "ReplicaSet", "gate-standby-5d4f", true),
            (controller, "shop", "StatefulSet", "gate", true),
            (controller, "other", "ReplicaSet", "gate-5d4f", false),
            (controller, "shop", "ReplicaSet", "gate-audit-5d4f", false),
            (controller, "shop", "Job", "gate", false),
            ("alice", "shop", "ReplicaSet", "gate-5d4f", false),
            ("system:serviceaccount:shop:keeper", "shop", "ReplicaSet", "gate-5d4f", false),
        ] {
            let review = crate::fixtures::edited("pod-create", |request| {
                request["userInfo"] = json!({"username": user});
                request["object"]["metadata"]["ownerReferences"] =
                    json!([{"kind": kind, "name": owner}]);
            });
            assert_eq!(home(namespace).needs(&review), holds, "{user} {namespace} {owner}");
        }
    }

    #[test]
    fn it_holds_for_its_accounts_leases_secrets_and_status() {
        for (account, resource, namespace, holds) in [
            ("shop:keeper", "coordination.k8s.io/leases", "shop", true),
            ("shop:keeper", "/secrets", "shop", true),
            ("shop:gate-standby", "/pods/status", "shop", true),
            ("shop:keeper", "/secrets", "team", false),
            ("shop:keeper", "/configmaps", "shop", false),
            ("shop:default", "/secrets", "shop", false),
            ("team:keeper", "/secrets", "shop", false),
        ] {
            let review = Review::of_write(
                &format!("system:serviceaccount:{account}"),
                "UPDATE",
                resource,
                namespace,
            );
            assert_eq!(home("shop").needs(&review), holds, "{account} {resource} {namespace}");
        }
    }
}

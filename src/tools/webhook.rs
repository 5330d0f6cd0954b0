//! Finds the webhook that a command's argument stands for, and tells what it is called for.

use std::collections::BTreeSet;

use k8s_openapi::api::admissionregistration::v1::{RuleWithOperations, ValidatingWebhook};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Deserialize;
use serde_json::json;

use crate::admission::Request;
use crate::cluster::Inventory;
use crate::config::{self, address::is_object_name};
use crate::policy::Labels;

/// Either kind: a mutating webhook has every field of a validating one.
#[derive(Deserialize)]
pub(super) struct Configuration {
    metadata: ObjectMeta,
    #[serde(default)]
    pub(super) webhooks: Vec<ValidatingWebhook>,
    #[serde(skip)]
    pub(super) is_mutating: bool,
}

impl Configuration {
    pub(super) async fn all(cluster: &Inventory) -> Result<Vec<Self>, String> {
        let mut all = Vec::new();
        for (kind, is_mutating) in [("mutating", true), ("validating", false)] {
            let path = format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations");
            all.extend(
                cluster.list::<Self>(&path).await?.into_iter().map(|it| Self { is_mutating, ..it }),
            );
        }
        Ok(all)
    }

    /// As kubectl writes it: `validatingwebhookconfiguration/NAME`.
    pub(super) fn title(&self) -> String {
        let kind = if self.is_mutating { "mutating" } else { "validating" };
        format!("{kind}webhookconfiguration/{}", self.metadata.name.as_deref().unwrap_or_default())
    }

    fn is_named(&self, name: &str) -> bool {
        self.metadata.name.as_deref() == Some(name) || self.title().eq_ignore_ascii_case(name)
    }
}

/// The webhooks of the configurations with this `name`. If there is none, the webhooks that have
/// the name themselves, since that is the one that a failed write shows.
pub(super) fn named<'a>(
    all: &'a [Configuration],
    name: &str,
) -> Option<Vec<&'a ValidatingWebhook>> {
    if all.iter().any(|it| it.is_named(name)) {
        return Some(
            all.iter().filter(|it| it.is_named(name)).flat_map(|it| &it.webhooks).collect(),
        );
    }
    let own: Vec<_> = all.iter().flat_map(|it| &it.webhooks).filter(|it| it.name == name).collect();
    (!own.is_empty()).then_some(own)
}

/// The Service, as `NAMESPACE/NAME`, that `name` stands for. A configuration may call several, of
/// which only the `wanted` count.
pub(super) fn resolve(
    configurations: &[Configuration],
    name: &str,
    wanted: impl Fn(&str) -> bool,
) -> Result<String, String> {
    let Some(named) = named(configurations, name) else {
        return match name.split_once('/') {
            Some((namespace, service)) if is_object_name(namespace) && is_object_name(service) => {
                Ok(name.into())
            }
            _ => Err(format!(
                "there is no webhook configuration named {name}; name one that `failopen doctor` lists, or a Service as NAMESPACE/NAME"
            )),
        };
    };
    let services: BTreeSet<String> =
        named.into_iter().filter_map(service).filter(|it| wanted(it)).collect();
    match &Vec::from_iter(services)[..] {
        [only] => Ok(only.clone()),
        [] => Err(format!(
            "{name} calls no such Service; if it calls a URL, put the chart in front of that"
        )),
        several => {
            Err(format!("{name} calls {}; give one of those in its place", several.join(", ")))
        }
    }
}

/// The webhooks that call this Service, given as `NAMESPACE/NAME`.
pub(super) fn calling<'a>(all: &'a [Configuration], name: &str) -> Vec<&'a ValidatingWebhook> {
    all.iter()
        .flat_map(|it| &it.webhooks)
        .filter(|it| service(it).as_deref() == Some(name))
        .collect()
}

/// `NAMESPACE/NAME`, unless it is called by URL.
pub(super) fn service(webhook: &ValidatingWebhook) -> Option<String> {
    webhook.client_config.service.as_ref().map(|it| format!("{}/{}", it.namespace, it.name))
}

/// As the apiserver sends it, without a slash at the end.
pub(super) fn path(webhook: &ValidatingWebhook) -> &str {
    let path = webhook.client_config.service.as_ref().and_then(|it| it.path.as_deref());
    path.map(|it| it.trim_end_matches('/')).filter(|it| !it.is_empty()).unwrap_or("/")
}

pub(super) fn has_conditions(webhook: &ValidatingWebhook) -> bool {
    webhook.match_conditions.iter().flatten().next().is_some()
}

/// By its rules and selectors. Its `matchConditions` may leave out more.
pub(super) fn is_called_for(
    webhook: &ValidatingWebhook,
    request: &Request,
    namespace_labels: &Labels,
    labels: &Labels,
) -> bool {
    has_rule_for(webhook, request)
        && (request.namespace.is_empty() || selects(&webhook.namespace_selector, namespace_labels))
        && selects(&webhook.object_selector, labels)
}

pub(super) fn has_rule_for(webhook: &ValidatingWebhook, request: &Request) -> bool {
    webhook.rules.iter().flatten().any(|rule| takes(rule, request))
}

fn takes(rule: &RuleWithOperations, request: &Request) -> bool {
    let is = |entry: &str, value: &str| entry == "*" || entry == value;
    let has = |list: &Option<Vec<String>>, value: &str| {
        list.iter().flatten().any(|entry| is(entry, value))
    };
    let is_resource = |entry: &String| {
        let (resource, sub_resource) = entry.split_once('/').unwrap_or((entry, ""));
        is(resource, &request.resource.resource) && is(sub_resource, &request.sub_resource)
    };
    let is_cluster_scoped = request.namespace.is_empty() || request.is_for_core("namespaces");
    has(&rule.operations, &request.operation)
        && has(&rule.api_groups, &request.resource.group)
        && has(&rule.api_versions, &request.resource.version)
        && rule.resources.iter().flatten().any(is_resource)
        && is(
            rule.scope.as_deref().unwrap_or("*"),
            if is_cluster_scoped { "Cluster" } else { "Namespaced" },
        )
}

pub(super) fn labels_of(metadata: &serde_json::Value) -> Labels {
    Deserialize::deserialize(&metadata["labels"]).unwrap_or_default()
}

pub(super) fn selects(selector: &Option<LabelSelector>, labels: &Labels) -> bool {
    config::selector(&json!(selector)).is_none_or(|selector| selector.matches(Some(labels)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_webhooks_own_name_stands_for_it_alone_unless_a_configuration_has_that_name() {
        let hook = |name: &str| json!({"name": name, "clientConfig": {"service": {"namespace": "n", "name": name}}});
        let all: Vec<Configuration> = serde_json::from_value(json!([
            {"metadata": {"name": "both"}, "webhooks": [hook("a"), hook("b")]},
            {"metadata": {"name": "b"}, "webhooks": [hook("c")]},
        ]))
        .unwrap();
        let found = ["a", "b", "both", "n/d", "d"].map(|name| resolve(&all, name, |_| true).ok());
        assert_eq!(
            found,
            [Some("n/a"), Some("n/c"), None, Some("n/d"), None].map(|it| it.map(String::from))
        );
    }
}

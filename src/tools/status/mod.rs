//! The live state of every proxy.

pub(crate) mod table;

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use serde::Serialize;

use super::fleet::Fleet;
use super::route::{self, Finding, Judgement, Route, RoutedPod};
use super::webhook::{self, Configuration};
use crate::cluster::Inventory;
use crate::wire::{Request, RuleStatus, Status};

#[derive(Serialize)]
pub(crate) struct WebhookStatus {
    /// `NAMESPACE/NAME`.
    service: String,
    configurations: Vec<String>,
    /// Why its pods are not known.
    error: Option<String>,
    pods: Vec<ProxyStatus>,
    /// Over all pods.
    rules: Vec<RuleTotal>,
    /// Why a call from the apiserver would fail, or go around the proxy.
    pub(super) findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub(super) unchecked: Vec<String>,
}

#[derive(Serialize)]
struct ProxyStatus {
    name: String,
    /// Why there is no status.
    error: Option<String>,
    #[serde(flatten)]
    status: Option<Status>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RuleTotal {
    name: String,
    breakers_open: usize,
    allows: Option<usize>,
    allows_left: Option<usize>,
    rechecks_pending: usize,
    /// If some pod has an override: the pods that have none.
    lacking_override: Vec<String>,
}

/// Of the webhook with this `name`, or of all that have or had a proxy.
pub(crate) async fn read(
    cluster: &Inventory,
    name: Option<&str>,
) -> Result<Vec<WebhookStatus>, String> {
    let configurations = Configuration::all(cluster).await?;
    let services: BTreeSet<String> = match name {
        Some(name) => [webhook::resolve(&configurations, name, |_| true)?].into(),
        None => {
            configurations.iter().flat_map(|it| &it.webhooks).filter_map(webhook::service).collect()
        }
    };
    let read = |service| WebhookStatus::read(cluster, &configurations, service);
    let webhooks =
        Vec::from_iter(join_all(services.iter().map(|it| read(it))).await.into_iter().flatten());
    match (&webhooks[..], name) {
        ([], None) => Err("no webhook in this cluster has a pod with the proxy; `failopen doctor` checks them all".into()),
        ([], Some(_)) => Err(Fleet::none_behind(&String::from_iter(services))),
        ([WebhookStatus { error: Some(error), .. }], Some(_)) => Err(error.clone()),
        _ => Ok(webhooks),
    }
}

impl WebhookStatus {
    /// `None` if it has never had a proxy.
    pub(super) async fn read(
        cluster: &Inventory,
        all: &[Configuration],
        service: &str,
    ) -> Option<Self> {
        let fleet = Fleet::behind(cluster, service).await;
        if fleet.as_ref().is_ok_and(Fleet::is_empty) {
            route::injected_config_map(cluster, service).await.ok()??;
        }
        let answers = async {
            let Ok(fleet) = &fleet else { return Vec::new() };
            fleet.ask::<Status>(cluster, &Request::Status).await
        };
        let entries = webhook::calling(all, service);
        let mut ports = BTreeMap::new();
        ports.extend(
            entries.iter().flat_map(|it| &it.client_config.service).map(|it| (it.port, it)),
        );
        let routes = join_all(ports.values().map(|called| Route::read(cluster, called)));
        let (answers, routes) = tokio::join!(answers, routes);
        let pods = Vec::from_iter(answers.into_iter().map(|(name, answer)| ProxyStatus {
            name,
            error: answer.as_ref().err().cloned(),
            status: answer.ok(),
        }));
        let calls_it =
            |it: &&Configuration| !webhook::calling(std::slice::from_ref(it), service).is_empty();
        let mut found = Self {
            service: service.into(),
            configurations: all.iter().filter(calls_it).map(Configuration::title).collect(),
            error: fleet.err(),
            rules: totals(&pods),
            pods,
            findings: Vec::new(),
            unchecked: Vec::new(),
        };
        if entries.is_empty() {
            found.unchecked.push(
                "the apiserver's calls, since no webhook configuration names this Service".into(),
            );
        }
        for (port, route) in ports.keys().zip(routes) {
            let of_port = entries
                .iter()
                .filter(|it| it.client_config.service.iter().any(|it| it.port == *port));
            match route {
                Ok(route) => of_port.for_each(|entry| found.judge(&route, entry)),
                Err(why) => found.unchecked.push(format!("the apiserver's calls: {why}")),
            }
        }
        Some(found)
    }

    fn judge(&mut self, route: &Route, entry: &ValidatingWebhook) {
        let Judgement { mut findings, unchecked } = route.judge(entry);
        for RoutedPod { pod, port, .. } in &route.endpoints {
            let proxy = self.pods.iter().find(|it| it.name == *pod);
            let listen = proxy.and_then(|it| it.status.as_ref()?.listen);
            let problem = match proxy {
                None if findings.iter().any(|it| it.check == "proxy-lost") => continue,
                None => format!("calls go to pod {pod}, which has no proxy"),
                Some(_) if listen.is_some_and(|it| it != *port) => {
                    format!("calls to pod {pod} go around its proxy")
                }
                Some(_) => continue,
            };
            let fix = "if no rollout is under way, run `failopen doctor`".into();
            findings.push(Finding { check: "bypassed", problem, fix });
        }
        add_new(&mut self.findings, findings);
        add_new(&mut self.unchecked, unchecked);
    }

    /// Why it is not all well: what a call from the apiserver would meet, or what a proxy finds.
    pub(crate) fn faults(&self) -> Vec<String> {
        let of_pods = self.pods.iter().filter_map(|pod| {
            Some(format!(
                "{}: {}",
                pod.name,
                pod.status.as_ref().map_or(pod.error.clone(), trouble)?
            ))
        });
        let findings = self.findings.iter().map(|it| format!("{}; {}", it.problem, it.fix));
        self.error.iter().cloned().chain(findings).chain(of_pods).collect()
    }
}

fn add_new<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}

/// Why the webhook is not reachable from a proxy.
fn trouble(status: &Status) -> Option<String> {
    if status.webhook_state != "up" {
        return Some(format!("{}: {}", status.webhook_state, status.webhook_reason));
    }
    let failing = status.failing.iter().max_by_key(|it| it.latest)?;
    let reviews = crate::text::counted(failing.reviews, "review");
    let what = if failing.partial {
        "failing in part: no verdict on"
    } else {
        "failing: no verdict on the last"
    };
    Some(format!(
        "{what} {reviews} on {}, since {:.0}: {}",
        failing.path, failing.since, failing.why
    ))
}

/// The rule of this name in each pod that has it.
fn each<'a>(
    pods: &'a [ProxyStatus],
    name: &'a str,
) -> impl Iterator<Item = (&'a str, &'a RuleStatus)> + Clone {
    pods.iter().filter_map(move |pod| {
        Some((pod.name.as_str(), pod.status.as_ref()?.rules.iter().find(|it| it.name == name)?))
    })
}

fn totals(pods: &[ProxyStatus]) -> Vec<RuleTotal> {
    let mut seen = BTreeSet::new();
    let names = pods
        .iter()
        .flat_map(|pod| &pod.status)
        .flat_map(|status| &status.rules)
        .map(|rule| &rule.name);
    let total = |name: &String| {
        let rules = each(pods, name);
        let budgets = rules.clone().filter_map(|(_, rule)| rule.budget);
        let overridden: Vec<&str> =
            rules.clone().filter(|(_, it)| it.overridden.is_some()).map(|(pod, _)| pod).collect();
        let lacking = pods.iter().filter(|pod| {
            pod.status.is_some()
                && !overridden.is_empty()
                && !overridden.contains(&pod.name.as_str())
        });
        RuleTotal {
            name: name.clone(),
            breakers_open: rules
                .clone()
                .filter(|(_, rule)| rule.breaker_open == Some(true))
                .count(),
            allows: budgets.clone().filter_map(|it| it.allows).reduce(usize::saturating_add),
            allows_left: budgets.filter_map(|it| it.allows_left).reduce(usize::saturating_add),
            rechecks_pending: rules.map(|(_, rule)| rule.rechecks_pending).sum(),
            lacking_override: lacking.map(|pod| pod.name.clone()).collect(),
        }
    };
    names.filter(|name| seen.insert(*name)).map(total).collect()
}

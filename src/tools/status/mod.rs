//! The live state of every proxy.

mod table;

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde::Serialize;

pub(crate) use self::table::render;
use super::fleet::Fleet;
use super::webhook::{self, Configuration};
use crate::audit::wire::{Request, RuleStatus, Status};
use crate::cluster::Inventory;

#[derive(Serialize)]
pub(crate) struct Webhook {
    /// `NAMESPACE/NAME`.
    service: String,
    configurations: Vec<String>,
    /// Why its pods are not known.
    error: Option<String>,
    pods: Vec<Pod>,
    /// Over all pods.
    rules: Vec<Rule>,
}

#[derive(Serialize)]
struct Pod {
    name: String,
    /// Why there is no status.
    error: Option<String>,
    #[serde(flatten)]
    status: Option<Status>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rule {
    name: String,
    breakers_open: usize,
    allows: Option<usize>,
    allows_left: Option<usize>,
    rechecks_pending: usize,
    /// If some pod has an override: the pods that have none.
    lacking_override: Vec<String>,
}

/// Of the webhook with this `name`, or of all that have a proxy.
pub(crate) async fn read(cluster: &Inventory, name: Option<&str>) -> Result<Vec<Webhook>, String> {
    let configurations = Configuration::all(cluster).await?;
    let fleets = match name {
        Some(name) => Fleet::of(cluster, &configurations, name)
            .await
            .map(|it| vec![(it.service.clone(), Ok(it))])?,
        None => {
            let services: BTreeSet<_> = configurations
                .iter()
                .flat_map(|it| &it.webhooks)
                .filter_map(webhook::service)
                .collect();
            let fleet =
                async |service: String| (service.clone(), Fleet::behind(cluster, &service).await);
            join_all(services.into_iter().map(fleet)).await
        }
    };
    let read = async |(service, fleet): (String, Result<Fleet, String>)| {
        let mut pods = Vec::new();
        if let Ok(fleet) = &fleet {
            let answers = fleet.ask::<Status>(cluster, &Request::Status).await.into_iter();
            pods.extend(answers.map(|(name, answer)| Pod {
                name,
                error: answer.as_ref().err().cloned(),
                status: answer.ok(),
            }));
        }
        let calls_it = |it: &&Configuration| {
            it.webhooks.iter().any(|it| webhook::service(it).as_ref() == Some(&service))
        };
        let configurations =
            configurations.iter().filter(calls_it).map(Configuration::title).collect();
        Webhook { service, configurations, error: fleet.err(), rules: totals(&pods), pods }
    };
    let fleets = fleets.into_iter().filter(|(_, fleet)| !fleet.as_ref().is_ok_and(Fleet::is_empty));
    let webhooks = join_all(fleets.map(read)).await;
    if webhooks.is_empty() {
        return Err("no webhook in this cluster has a pod with the proxy; `failopen doctor` checks them all".into());
    }
    Ok(webhooks)
}

impl Webhook {
    /// Whether every proxy has answered, and finds its webhook well.
    pub(crate) fn is_well(&self) -> bool {
        self.error.is_none()
            && self
                .pods
                .iter()
                .all(|pod| pod.status.as_ref().is_some_and(|it| trouble(it).is_none()))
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
    pods: &'a [Pod],
    name: &'a str,
) -> impl Iterator<Item = (&'a str, &'a RuleStatus)> + Clone {
    pods.iter().filter_map(move |pod| {
        Some((pod.name.as_str(), pod.status.as_ref()?.rules.iter().find(|it| it.name == name)?))
    })
}

fn totals(pods: &[Pod]) -> Vec<Rule> {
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
        Rule {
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

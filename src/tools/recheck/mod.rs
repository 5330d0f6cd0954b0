//! Puts the objects that are in the cluster now to a webhook, as dry runs. It needs no record of an
//! outage, and no proxy.

mod owners;
mod wanted;

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Interval, MissedTickBehavior, interval};

use self::owners::Owners;
pub(crate) use self::wanted::Wanted;
use super::question::{Asked, Reply, namespace_of};
use super::resources::{self, Resource};
use super::webhook::{self, Configuration, is_called_for};
use crate::cluster::Inventory;
use crate::policy::Labels;

/// Of each kind. The counts are always whole.
const MAX_LISTED: usize = 10_000;
/// After this many in a row with no verdict, the webhook is taken to be down still.
const MAX_FAILURES: usize = 20;

pub(crate) struct Options {
    pub(crate) wanted: Wanted,
    pub(crate) namespace: Option<String>,
    /// Between two reviews.
    pub(crate) gap: Duration,
    /// Who is said to write, unless a report tells.
    pub(crate) user: String,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Findings {
    pub(crate) totals: Totals,
    pub(crate) denied: Vec<Finding>,
    pub(crate) mutated: Vec<Finding>,
    pub(crate) not_checked: Vec<Finding>,
    /// What could not be gone through, and why.
    pub(crate) failures: Vec<String>,
    pub(crate) notes: Vec<String>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Totals {
    pub(crate) listed: u64,
    pub(crate) asked: u64,
    pub(crate) allowed: u64,
    pub(crate) denied: u64,
    pub(crate) mutated: u64,
    pub(crate) not_checked: u64,
    /// Of those asked about: as an update that changes nothing, which some policies pass unseen.
    pub(crate) as_updates: u64,
    /// Changed in the period, but left out by the webhook's operations, selectors or conditions.
    pub(crate) left_out: u64,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub(crate) webhook: String,
    pub(crate) resource: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) owner: Option<String>,
    pub(crate) message: String,
}

struct Run<'a> {
    cluster: &'a Inventory,
    options: &'a Options,
    progress: &'a mut dyn FnMut(&str, Totals),
    findings: Findings,
    covers_a_resource: bool,
    pace: Interval,
    owners: Owners,
    /// The labels of the latest namespace. A list is in the order of its namespaces.
    namespace: (String, Labels),
    failures_in_a_row: usize,
}

/// `progress` is told of each object, with its resource.
pub(crate) async fn run(
    cluster: &Inventory,
    name: &str,
    options: &Options,
    progress: &mut dyn FnMut(&str, Totals),
) -> Result<Findings, String> {
    let configurations = Configuration::all(cluster).await?;
    let webhooks = match webhook::named(&configurations, name) {
        Some(webhooks) => webhooks,
        None => {
            webhook::calling(&configurations, &webhook::resolve(&configurations, name, |_| true)?)
        }
    };
    if webhooks.is_empty() {
        return Err(format!("no webhook calls {name}; `failopen doctor` lists them"));
    }
    if let Some(namespace) = &options.namespace {
        let found = cluster.get::<Value>(&format!("/api/v1/namespaces/{namespace}")).await?;
        found.ok_or(format!("--namespace: there is no namespace {namespace}"))?;
    }
    let mut pace = interval(options.gap);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut run = Run {
        cluster,
        options,
        progress,
        findings: Findings::default(),
        covers_a_resource: false,
        pace,
        owners: Owners::new(),
        namespace: Default::default(),
        failures_in_a_row: 0,
    };
    for webhook in webhooks {
        let done = match Asked::new(webhook, &mut run.findings.notes) {
            Ok(asked) => run.webhook(&asked).await,
            Err(why) => Err(why),
        };
        run.findings.failures.extend(done.err());
    }
    let Findings { failures, notes, .. } = &mut run.findings;
    if !run.covers_a_resource && failures.is_empty() {
        let place = if options.namespace.is_some() { " in a namespace" } else { "" };
        failures.push(format!("the rules of {name} cover the creation or update of no stored object{place}, so there is nothing to recheck"));
    }
    if options.wanted.has_gaps {
        failures.push(
            "the report has gaps, so it may lack objects; --since alone needs no record".into(),
        );
    }
    let not_found = options.wanted.not_found();
    notes.extend((not_found > 0).then(|| format!("For {not_found} of the report's writes, no object was found: it is gone, or this run does not cover it.")));
    Ok(run.findings)
}

impl Findings {
    pub(crate) fn is_clear(&self) -> bool {
        self.totals.denied + self.totals.not_checked == 0 && self.failures.is_empty()
    }
}

impl Run<'_> {
    async fn webhook(&mut self, asked: &Asked<'_>) -> Result<(), String> {
        let Options { wanted, namespace, .. } = self.options;
        self.failures_in_a_row = 0;
        for resource in
            resources::covered(self.cluster, asked.webhook, &mut self.findings.failures).await?
        {
            let is_in_scope = resource.is_namespaced || namespace.is_none();
            self.covers_a_resource |= is_in_scope;
            let mut from = (is_in_scope && wanted.has_any(&resource)).then(String::new);
            while from.is_some() {
                let page = resource.page(self.cluster, namespace.as_deref(), &mut from).await;
                let page = page.map_err(|why| {
                    self.findings.failures.push(format!("{}: {why}", resource.title()))
                });
                for object in page.into_iter().flat_map(|page| page.items).flatten() {
                    self.findings.totals.listed += 1;
                    match serde_json::from_str(object.get()) {
                        Ok(object) => self.object(asked, &resource, object).await?,
                        Err(_) => self.findings.totals.not_checked += 1,
                    }
                    (self.progress)(&resource.title(), self.findings.totals);
                }
            }
        }
        Ok(())
    }

    async fn object(
        &mut self,
        asked: &Asked<'_>,
        resource: &Resource,
        object: Value,
    ) -> Result<(), String> {
        let metadata = object["metadata"].clone();
        let namespace = namespace_of(resource, &metadata);
        let Some(change) = self.options.wanted.change(resource, namespace, &metadata) else {
            return Ok(());
        };
        if !namespace.is_empty() && self.namespace.0 != namespace {
            let found: Option<Value> =
                self.cluster.get(&format!("/api/v1/namespaces/{namespace}")).await?;
            self.namespace = (namespace.into(), labels(&found.unwrap_or_default()["metadata"]));
        }
        let is_called = |operation: &&str| {
            is_called_for(
                asked.webhook,
                &resource.request(operation, namespace),
                &self.namespace.1,
                &labels(&metadata),
            )
        };
        // What it was before is not known, so an object is shown as new wherever the webhook takes that.
        let operations = ["CREATE", "UPDATE"].into_iter().filter(is_called).collect::<Vec<_>>();
        let operation =
            operations.first().filter(|_| change.is_new || operations.contains(&"UPDATE"));
        let user = user_info(change.user.unwrap_or(&self.options.user));
        let Some(review) = operation.and_then(|it| asked.review(resource, it, object, &user))
        else {
            self.findings.totals.left_out += 1;
            return Ok(());
        };

        self.pace.tick().await;
        let reply = asked.ask(self.cluster, &review).await;
        let Findings { totals, denied, mutated, not_checked, .. } = &mut self.findings;
        totals.asked += 1;
        totals.as_updates += u64::from(review.request.operation == "UPDATE");
        self.failures_in_a_row = if matches!(reply, Reply::Unusable(_) | Reply::Unanswered(_)) {
            self.failures_in_a_row + 1
        } else {
            0
        };
        let (count, list, message) = match reply {
            Reply::Allowed => {
                totals.allowed += 1;
                return Ok(());
            }
            Reply::Denied(message) => (&mut totals.denied, denied, message),
            Reply::Mutated(places) => (&mut totals.mutated, mutated, places),
            Reply::Unusable(why) | Reply::Unanswered(why) => {
                (&mut totals.not_checked, not_checked, why)
            }
        };
        *count += 1;
        if list.len() < MAX_LISTED {
            let (webhook, name) = (asked.webhook.name.clone(), review.request.name.to_string());
            let owner = self.owners.top(self.cluster, &metadata).await;
            list.push(Finding {
                webhook,
                resource: resource.title(),
                namespace: namespace.into(),
                name,
                owner,
                message,
            });
        }
        if self.failures_in_a_row < MAX_FAILURES {
            return Ok(());
        }
        Err(format!(
            "{} gave no verdict on {MAX_FAILURES} objects in a row, so the rest were not tried; run this again once it is back",
            asked.webhook.name
        ))
    }
}

fn labels(metadata: &Value) -> Labels {
    serde::Deserialize::deserialize(&metadata["labels"]).unwrap_or_default()
}

/// With the groups that follow from the name.
fn user_info(user: &str) -> Value {
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    let groups = account.into_iter().flat_map(|(namespace, _)| {
        ["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]
    });
    json!({"username": user, "groups": groups.chain(["system:authenticated".into()]).collect::<Vec<String>>()})
}

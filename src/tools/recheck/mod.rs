//! Puts the objects that are in the cluster now to a webhook, as dry runs. It needs no record of an
//! outage, and no proxy.

mod escapes;
mod missed;
mod owners;
pub(crate) mod restart;
pub(crate) mod table;
mod wanted;

use std::collections::HashSet;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Interval, MissedTickBehavior, interval};

use self::escapes::Escape;
use self::missed::Habits;
use self::owners::Owners;
pub(crate) use self::wanted::Wanted;
use super::question::{DryRunReply, Question, namespace_of};
use super::resources::{self, Resource};
use super::webhook::{self, Configuration, has_rule_for, labels_of, selects};
use crate::admission::Review;
use crate::cluster::Inventory;
use crate::policy::Labels;
use crate::text;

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
    /// A change of labels has taken these out of the webhook's reach.
    pub(crate) escaped: Vec<Flagged>,
    pub(crate) denied: Vec<Flagged>,
    pub(crate) mutated: Vec<Flagged>,
    pub(crate) not_checked: Vec<Flagged>,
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
    pub(crate) escaped: u64,
    pub(crate) denied: u64,
    pub(crate) mutated: u64,
    pub(crate) not_checked: u64,
    /// Of those asked about: as an update that changes nothing, which some policies pass unseen.
    pub(crate) as_updates: u64,
    /// Changed in the period, but left out by the webhook's operations, selectors or conditions.
    pub(crate) left_out: u64,
}

#[derive(Serialize)]
pub(crate) struct Flagged {
    pub(crate) webhook: String,
    pub(crate) resource: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// The highest.
    pub(crate) owner: Option<String>,
    #[serde(skip)]
    workload: Option<String>,
    /// The apiserver does not call the webhook for it now.
    #[serde(skip)]
    is_out_of_reach: bool,
    pub(crate) message: String,
}

struct Checker<'a> {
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
    /// These two are of the present webhook.
    habits: Habits,
    escaped_namespaces: HashSet<String>,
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
    let mut run = Checker {
        cluster,
        options,
        progress,
        findings: Findings::default(),
        covers_a_resource: false,
        pace,
        owners: Owners::new(),
        namespace: Default::default(),
        failures_in_a_row: 0,
        habits: Habits::default(),
        escaped_namespaces: HashSet::new(),
    };
    for webhook in webhooks {
        let done = match Question::new(webhook, &mut run.findings.notes) {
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
        self.totals.escaped + self.totals.denied + self.totals.not_checked == 0
            && self.failures.is_empty()
    }
}

impl Checker<'_> {
    async fn webhook(&mut self, asked: &Question<'_>) -> Result<(), String> {
        let Options { wanted, namespace, .. } = self.options;
        (self.failures_in_a_row, self.habits) = Default::default();
        if let Err(why) = self.find_escaped_namespaces(asked).await {
            self.findings.failures.push(format!("whether a namespace has left its reach: {why}"));
        }
        for resource in
            resources::covered(self.cluster, asked.webhook, &mut self.findings.failures).await?
        {
            let is_in_scope = resource.is_namespaced || namespace.is_none();
            self.covers_a_resource |= is_in_scope;
            let has_any = wanted.has_any(&resource) || !self.escaped_namespaces.is_empty();
            let mut from = (is_in_scope && has_any).then(String::new);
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

    async fn find_escaped_namespaces(&mut self, asked: &Question<'_>) -> Result<(), String> {
        self.escaped_namespaces.clear();
        let Options { wanted, namespace, .. } = self.options;
        let [group, version, name, kind] = ["", "v1", "namespaces", "Namespace"].map(String::from);
        let resource = Resource { group, version, name, kind, is_namespaced: false };
        let all: Vec<Value> = match namespace {
            _ if selects_all(&asked.webhook.namespace_selector) => return Ok(()),
            Some(name) => {
                Vec::from_iter(self.cluster.get(&format!("/api/v1/namespaces/{name}")).await?)
            }
            None => self.cluster.list("/api/v1/namespaces").await?,
        };
        for metadata in all.iter().map(|it| &it["metadata"]) {
            let name = namespace_of(&resource, metadata);
            let Some(change) = wanted.change(&resource, name, metadata) else { continue };
            if let Some(Escape { how, .. }) = escapes::find(
                &asked.webhook.namespace_selector,
                metadata,
                wanted.since,
                change.is_new,
            ) {
                self.escaped_namespaces.insert(name.into());
                self.list(asked, &resource, metadata, how, |it| {
                    (&mut it.totals.escaped, &mut it.escaped)
                })
                .await;
            }
        }
        Ok(())
    }

    async fn object(
        &mut self,
        asked: &Question<'_>,
        resource: &Resource,
        object: Value,
    ) -> Result<(), String> {
        let (metadata, webhook, wanted) =
            (object["metadata"].clone(), asked.webhook, &self.options.wanted);
        let namespace = namespace_of(resource, &metadata);
        let change = wanted.change(resource, namespace, &metadata).or_else(|| {
            // No report can list what the webhook was not called for.
            let has_escaped = self.escaped_namespaces.contains(namespace);
            has_escaped.then(|| wanted.unreported(&metadata)).flatten()
        });
        let Some(change) = change else { return Ok(()) };
        if !namespace.is_empty() && self.namespace.0 != namespace {
            let found: Option<Value> =
                self.cluster.get(&format!("/api/v1/namespaces/{namespace}")).await?;
            self.namespace = (namespace.into(), labels_of(&found.unwrap_or_default()["metadata"]));
        }
        let is_in_reach = namespace.is_empty()
            || selects(&webhook.namespace_selector, &self.namespace.1)
            || self.escaped_namespaces.contains(namespace);
        // An object that is created with such a label is never shown to the webhook, outage or none.
        let escape = escapes::find(&webhook.object_selector, &metadata, wanted.since, false);
        // Most objects that lack an opt-in label never had it. One that a report lists did.
        let escape = escape.filter(|escape| {
            is_in_reach && !change.is_new && (change.is_reported || escape.has_opted_out)
        });
        let is_selected = is_in_reach
            && (escape.is_some() || selects(&webhook.object_selector, &labels_of(&metadata)));
        let is_called = |operation: &&str| {
            is_selected && has_rule_for(webhook, &resource.request(operation, namespace))
        };
        // What it was before is not known, so an object is shown as new wherever the webhook takes that.
        let operations = ["CREATE", "UPDATE"].into_iter().filter(is_called).collect::<Vec<_>>();
        let operation =
            if change.is_new || operations.contains(&"UPDATE") { operations.first() } else { None };
        // A new pod would not take its place.
        let has_ended = !metadata["deletionTimestamp"].is_null()
            || (resource.kind == "Pod"
                && matches!(object["status"]["phase"].as_str(), Some("Failed" | "Succeeded")));
        let user = user_info(change.user.unwrap_or(&self.options.user));
        let Some(review) = operation.and_then(|it| asked.review(resource, it, object, &user))
        else {
            self.findings.totals.left_out += 1;
            return Ok(());
        };
        if let Some(Escape { how, .. }) = escape {
            self.list(asked, resource, &metadata, how, |it| {
                (&mut it.totals.escaped, &mut it.escaped)
            })
            .await;
        }

        self.pace.tick().await;
        let reply = asked.ask(self.cluster, &review).await;
        self.findings.totals.asked += 1;
        self.findings.totals.as_updates += u64::from(review.request.operation == "UPDATE");
        let has_failed = matches!(reply, DryRunReply::Unusable(_) | DryRunReply::Unanswered(_));
        self.failures_in_a_row = if has_failed { self.failures_in_a_row + 1 } else { 0 };
        let (message, shelf): (_, Shelf) = match reply {
            DryRunReply::Denied(message) => (message, |it| (&mut it.totals.denied, &mut it.denied)),
            DryRunReply::Unusable(why) | DryRunReply::Unanswered(why) => {
                (why, |it| (&mut it.totals.not_checked, &mut it.not_checked))
            }
            DryRunReply::Mutated(patched)
                if !has_ended && let Some(places) = self.missed(asked, &review, &patched).await =>
            {
                (places, |it| (&mut it.totals.mutated, &mut it.mutated))
            }
            DryRunReply::Allowed | DryRunReply::Mutated(_) => {
                self.findings.totals.allowed += 1;
                return Ok(());
            }
        };
        self.list(asked, resource, &metadata, message, shelf).await;
        if self.failures_in_a_row < MAX_FAILURES {
            return Ok(());
        }
        Err(format!(
            "{} gave no verdict on {MAX_FAILURES} objects in a row, so the rest were not tried; run this again once it is back",
            webhook.name
        ))
    }

    /// The places at which the reviewed object has missed a mutation, if there are any.
    async fn missed(
        &mut self,
        asked: &Question<'_>,
        review: &Review,
        patched: &Value,
    ) -> Option<String> {
        let stored: Value = serde_json::from_slice(&review.objects()?.new.as_ref()?.json).ok()?;
        if self.habits.wants_repeat(&stored, patched) {
            // Long enough for a timestamp in whole seconds to change.
            tokio::time::sleep(Duration::from_millis(1100)).await;
            // A webhook may also stamp the request's uid or user.
            let mut other: Value = serde_json::from_slice(review.body()).ok()?;
            other["request"]["uid"] = format!("{}-again", review.request.uid).into();
            other["request"]["userInfo"]["username"] = "failopen-recheck-again".into();
            let other = Review::read(&other.to_string().into())?;
            if let DryRunReply::Mutated(again) = asked.ask(self.cluster, &other).await {
                self.habits.learn(patched, &again);
            }
        }
        let places = self.habits.missed(&stored, patched);
        (!places.is_empty()).then(|| text::clip(&places.join(", "), 300).into())
    }

    async fn list(
        &mut self,
        asked: &Question<'_>,
        resource: &Resource,
        metadata: &Value,
        message: String,
        shelf: Shelf,
    ) {
        let (count, list) = shelf(&mut self.findings);
        *count += 1;
        if list.len() < MAX_LISTED {
            let owners = self.owners.of(self.cluster, metadata).await;
            let is_out_of_reach =
                self.escaped_namespaces.contains(namespace_of(resource, metadata))
                    || !selects(&asked.webhook.object_selector, &labels_of(metadata));
            list.push(Flagged {
                webhook: asked.webhook.name.clone(),
                resource: resource.title(),
                namespace: namespace_of(resource, metadata).into(),
                name: metadata["name"].as_str().unwrap_or_default().into(),
                owner: owners.last().cloned(),
                workload: owners::workload(&owners),
                is_out_of_reach,
                message,
            });
        }
    }
}

/// One of the lists of findings, and its count.
type Shelf = fn(&mut Findings) -> (&mut u64, &mut Vec<Flagged>);

fn selects_all(selector: &Option<LabelSelector>) -> bool {
    selector.as_ref().is_none_or(|it| *it == LabelSelector::default())
}

/// With the groups that follow from the name.
fn user_info(user: &str) -> Value {
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    let groups = account.into_iter().flat_map(|(namespace, _)| {
        ["system:serviceaccounts".into(), format!("system:serviceaccounts:{namespace}")]
    });
    json!({"username": user, "groups": groups.chain(["system:authenticated".into()]).collect::<Vec<String>>()})
}

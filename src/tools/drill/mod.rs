//! Shows what writes would get in an outage, by dry runs that the proxies answer as if there were one.

mod writes;

use std::time::Duration;

use futures_util::future::join_all;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

pub(crate) use self::writes::Options;
use self::writes::Write;
use super::Error;
use super::fleet::Fleet;
use super::status::WebhookStatus;
use super::webhook::{self, Configuration, has_conditions, is_called_for, labels_of};
use crate::cluster::Inventory;
use crate::text;
use crate::wire::{Drilled, Request};
use crate::words::words;

/// Each write is sent this often, since only some of the apiserver's connections may go around the proxies.
const TRIES: usize = 3;
const MAX_WRITES: usize = 200;
/// The proxies end a drill by themselves after this long.
const MILLIS: u64 = 300_000;

#[derive(Serialize)]
pub(crate) struct Rehearsal {
    pub(crate) writes: Vec<Row>,
    /// Why the drill fails.
    pub(crate) problems: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) write: String,
    /// The cluster cannot recover by itself without it.
    pub(crate) vital: bool,
    pub(crate) rule: Option<String>,
    pub(crate) answer: Answer,
    pub(crate) reason: Option<String>,
    /// What else would refuse it, such as another webhook.
    pub(crate) elsewhere: Option<String>,
}

words!(
    /// From the best to the worst.
    Answer {
        NotCalled = "not called",
        Admitted = "admitted",
        /// The call fails, under `failurePolicy: Ignore`.
        Ignored = "admitted by Ignore",
        /// The call fails, under `failurePolicy: Fail`.
        Fails = "fails",
        Refused = "refused",
        /// Something stopped it before the webhook.
        Unknown = "not reached",
        Bypassed = "went around the proxies",
    }
);

/// What the apiserver said to each try, and last to one that was no part of the drill.
type Replies = Vec<Result<(), String>>;

pub(crate) async fn run(
    cluster: &Inventory,
    name: &str,
    options: &Options,
) -> Result<Rehearsal, Error> {
    let configurations = Configuration::all(cluster).await?;
    let fleet = Fleet::of(cluster, &configurations, name).await?;
    let webhooks = webhook::calling(&configurations, &fleet.service);
    let writes = writes::all(cluster, &fleet.service, &webhooks, options).await?;
    if writes.len() > MAX_WRITES {
        return Err(
            format!("the files have {} objects; give at most {MAX_WRITES}", writes.len()).into()
        );
    }
    let mut secret = [0; 16];
    aws_lc_rs::rand::fill(&mut secret).map_err(|_| "no random numbers")?;
    let token = format!("failopen-drill-{}-", &text::sha256(&secret)[..32]);
    let ask = async |millis| {
        fleet.ask::<Vec<Drilled>>(cluster, &Request::Drill { token: token.clone(), millis }).await
    };
    let (mut problems, mut seen, mut replies) = (Vec::new(), Vec::new(), Vec::new());
    let mut renew = async |millis| {
        for (pod, answer) in ask(millis).await {
            match answer {
                Ok(drilled) => seen.extend(drilled),
                Err(why) => problems.push(format!("the proxy in pod {pod} took no part: {why}")),
            }
        }
        Instant::now()
    };
    let mut renewed = renew(MILLIS).await;
    for (number, write) in writes.iter().enumerate() {
        if renewed.elapsed() > Duration::from_millis(MILLIS / 5) {
            renewed = renew(MILLIS).await;
        }
        let tickets = (0..TRIES).map(|attempt| format!("{token}{:04}", number * TRIES + attempt));
        let managers = Vec::from_iter(tickets.chain(["failopen".into()]));
        replies.push(join_all(managers.iter().map(|manager| write.send(manager))).await);
    }
    renew(0).await;
    problems.sort();
    problems.dedup();

    let mut rows = Vec::new();
    for (number, (write, replies)) in writes.iter().zip(&replies).enumerate() {
        let called = called_for(cluster, write, &webhooks).await?;
        let seen = Vec::from_iter(seen.iter().filter(|it| it.write / TRIES == number));
        let row = Row::of(write, replies, &seen, (&webhooks, &called));
        problems.extend(row.problem(options.files.is_empty()));
        rows.push(row);
    }
    let status = WebhookStatus::read(cluster, &configurations, &fleet.service).await;
    problems.extend(status.into_iter().flat_map(|it| it.findings).map(|it| it.problem));
    Ok(Rehearsal { writes: rows, problems })
}

/// Those that the apiserver calls, unless their `matchConditions` leave the write out.
async fn called_for<'a>(
    cluster: &Inventory,
    write: &Write,
    webhooks: &[&'a ValidatingWebhook],
) -> Result<Vec<&'a ValidatingWebhook>, String> {
    let (request, mut namespace) = (&write.review.request, write.object.clone());
    if !request.namespace.is_empty() && !request.is_for_core("namespaces") {
        let found: Option<Value> =
            cluster.get(&format!("/api/v1/namespaces/{}", request.namespace)).await?;
        namespace = found.unwrap_or_default();
    }
    let [namespace, labels] = [&namespace, &write.object].map(|it| labels_of(&it["metadata"]));
    let is_called = |it: &&ValidatingWebhook| is_called_for(it, request, &namespace, &labels);
    Ok(webhooks.iter().copied().filter(is_called).collect())
}

impl Row {
    fn of(
        write: &Write,
        replies: &Replies,
        seen: &[&Drilled],
        (all, called): (&[&ValidatingWebhook], &[&ValidatingWebhook]),
    ) -> Self {
        let is_ours = |message: &str| {
            all.iter().any(|it| message.contains(&format!("webhook \"{}\"", it.name)))
        };
        let answer_to = |drilled: &Drilled| {
            let mut entries = all.iter().filter(|it| {
                webhook::path(it).trim_end_matches('/') == drilled.path.trim_end_matches('/')
            });
            match drilled.allowed {
                Some(true) => Answer::Admitted,
                Some(false) => Answer::Refused,
                None if entries.all(|it| it.failure_policy.as_deref() == Some("Ignore")) => {
                    Answer::Ignored
                }
                None => Answer::Fails,
            }
        };
        let worst = seen.iter().max_by_key(|it| answer_to(it));
        let went_around = replies[..TRIES].iter().enumerate().any(|(attempt, reply)| {
            let was_seen = seen.iter().any(|it| it.write % TRIES == attempt);
            !was_seen
                && reply.as_ref().map_or_else(
                    |why| is_ours(why),
                    |()| !called.iter().all(|it| has_conditions(it)),
                )
        });
        let elsewhere = replies.iter().filter_map(|it| it.clone().err()).find(|why| !is_ours(why));
        let answer = match worst {
            _ if went_around => Answer::Bypassed,
            Some(worst) => answer_to(worst),
            None if elsewhere.is_some() => Answer::Unknown,
            None => Answer::NotCalled,
        };
        let (rule, reason) =
            worst.map(|it| (it.rule.clone(), it.reason.clone())).unwrap_or_default();
        Self { write: write.title.clone(), vital: write.is_vital, rule, answer, reason, elsewhere }
    }

    fn problem(&self, is_built_in: bool) -> Option<String> {
        let (write, elsewhere) = (&self.write, self.elsewhere.as_deref().unwrap_or_default());
        match self.answer {
            Answer::Bypassed => Some(format!("a call for {write} went around the proxies")),
            Answer::Unknown if self.vital || !is_built_in => {
                Some(format!("{write} could not be tried: {elsewhere}"))
            }
            Answer::Fails | Answer::Refused if self.vital => Some(format!(
                "the cluster could not recover by itself, since an outage would stop {write}; allow `preset: control-plane` and `preset: own`"
            )),
            _ if self.vital && self.elsewhere.is_some() => Some(format!(
                "the cluster could not recover by itself, since something else refuses {write}: {elsewhere}"
            )),
            _ => None,
        }
    }
}

impl Serialize for Answer {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

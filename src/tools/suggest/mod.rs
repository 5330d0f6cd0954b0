//! Turns the traffic that a webhook's proxies have seen into a commented configuration.

mod observed;
mod rules;
mod summary;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use self::observed::Observed;
use self::rules::comment;
use super::Error;
use super::fleet::Fleet;
use super::webhook::{self, Configuration};
use crate::cluster::Inventory;
use crate::config::Config;
use crate::config::document::Source;
use crate::text::{self, counted};
use crate::wire::{Request, TrafficAnswer};

/// With less traffic than this, the tail latency and the peak rate are unreliable.
const MIN_SECONDS: u64 = 300;
const MIN_VERDICTS: u64 = 100;

/// Returns the suggested configuration, and warnings about it and the data behind it.
pub(crate) async fn for_webhook(
    cluster: &Inventory,
    name: &str,
) -> Result<(String, Vec<String>), Error> {
    let configurations = Configuration::all(cluster).await?;
    let fleet = Fleet::of(cluster, &configurations, name).await?;
    let service = fleet.service.clone();
    let (mut answers, mut warnings) = (Vec::<TrafficAnswer>::new(), Vec::new());
    for (pod, answer) in fleet.ask(cluster, &Request::Traffic).await {
        match answer {
            Ok(answer) => answers.push(answer),
            Err(why) => warnings.push(format!("the traffic of pod {pod} is left out: {why}")),
        }
    }
    let Some(text) = answers.first().map(|answer| answer.config.clone()) else {
        return Err(warnings.join("; ").into());
    };
    if answers.iter().any(|answer| answer.config != text) {
        warnings.push("the proxies have different configurations, and this suggestion is based on one of them; run this again in a minute".into());
    }
    let webhooks = configurations.iter().flat_map(|it| &it.webhooks);
    let webhooks: Vec<_> =
        webhooks.filter(|it| webhook::service(it).as_ref() == Some(&service)).collect();
    let mut paths = BTreeMap::new();
    for it in &webhooks {
        let timeout = Duration::from_secs(it.timeout_seconds.unwrap_or(10).unsigned_abs().into());
        let least = paths.entry(webhook::path(it).into()).or_insert(timeout);
        *least = timeout.min(*least);
    }
    let observed = Observed {
        service,
        proxies: answers.len(),
        seconds: answers.iter().map(|answer| answer.traffic.seconds).max().unwrap_or(0),
        omitted: answers.iter().map(|answer| answer.traffic.omitted).sum(),
        flows: answers.into_iter().flat_map(|answer| answer.traffic.flows).collect(),
        paths,
        ignores: webhooks.iter().any(|it| it.failure_policy.as_deref() == Some("Ignore")),
        text,
    };
    Ok((observed.suggestion(&mut warnings)?, warnings))
}

impl Observed {
    fn suggestion(&self, warnings: &mut Vec<String>) -> Result<String, Error> {
        const NAME: &str = "the proxy's configuration";
        let present = Config::parse(NAME, self.text.as_bytes())?.0;
        let mut settings = Source::new(NAME, self.text.as_bytes())?.documents()?.remove(0).value;
        if let Some(settings) = settings.as_object_mut() {
            settings.shift_remove("rules");
        }
        let verdicts = self.sum(|_| true).verdicts();
        if self.seconds < MIN_SECONDS || verdicts < MIN_VERDICTS {
            warnings.push(format!(
                "{} in {} s is little to go by; run this again after a busy hour",
                counted(verdicts, "verdict"),
                self.seconds
            ));
        }
        if self.ignores {
            warnings.push(
                "failurePolicy is Ignore: these rules deny what an outage lets in today, and what they defer is still admitted; set failurePolicy to Fail"
                    .into(),
            );
        }
        let is_kept = |name: &&str| {
            ["heartbeats", "control-plane", "webhook-itself", "on-call", "everything-else"]
                .iter()
                .any(|it| name.starts_with(it))
        };
        let lost: Vec<&str> = present
            .rules
            .iter()
            .map(|rule| rule.name.as_str())
            .filter(|name| !is_kept(name))
            .collect();
        if !lost.is_empty() {
            warnings.push(format!(
                "this leaves out your rules {}; copy over those that you still want",
                text::clip(&lost.join(", "), 300)
            ));
        }
        let rules = rules::propose(self, warnings);

        let mut head = summary::of(self, &present);
        head.extend(
            warnings.iter().flat_map(|warning| [String::new(), format!("Warning: {warning}.")]),
        );
        let settings = serde_saphyr::to_string(&settings)?;
        Ok(format!("{}\n{settings}rules:\n{}", comment("", &head).join("\n"), rules.join("\n")))
    }
}

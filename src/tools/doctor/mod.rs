//! Read-only checks of a cluster's webhooks, with or without the proxy.

mod backend;
mod certificates;
mod checks;
mod examination;
mod member;
mod outage;
mod rollout;
mod rules;
mod spread;
mod standby;

use std::collections::HashMap;

use self::backend::Backend;
pub(crate) use self::examination::Examination;
use super::Error;
pub(crate) use super::route::Finding;
use super::webhook::{self, Configuration};
use crate::cluster::Inventory;

/// Examines the webhooks that these `names` stand for, or all.
pub(crate) async fn examine(
    cluster: &Inventory,
    names: &[String],
) -> Result<Vec<Examination>, Error> {
    let (configurations, mut wanted) = (Configuration::all(cluster).await?, Vec::new());
    for name in names {
        wanted.extend(webhook::named(&configurations, name).ok_or(format!(
            "there is no webhook configuration named {name}; run without names to see all"
        ))?);
    }
    let is_wanted = |it: &&_| names.is_empty() || wanted.iter().any(|one| std::ptr::eq(*one, *it));
    let (mut examinations, mut backends) = (Vec::new(), HashMap::new());
    for configuration in &configurations {
        for webhook in configuration.webhooks.iter().filter(is_wanted) {
            let mut examination = Examination {
                configuration: configuration.title(),
                webhook: webhook.name.clone(),
                ..Examination::default()
            };
            let service = webhook.client_config.service.as_ref();
            let key = service.map(|it| (it.namespace.clone(), it.name.clone(), it.port));
            if let Some((service, key)) =
                service.zip(key.clone()).filter(|(_, key)| !backends.contains_key(key))
            {
                backends.insert(key, Backend::read(cluster, service).await);
            }
            examination.run(
                webhook,
                configuration.is_mutating,
                key.and_then(|key| backends.get(&key)),
            );
            examinations.push(examination);
        }
    }
    Ok(examinations)
}

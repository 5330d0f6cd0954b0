//! Read-only checks of a cluster's webhooks, with or without the proxy.

mod backend;
mod certificates;
mod checks;
mod outage;
mod rollout;
mod rules;
mod standby;

use std::collections::HashMap;

use serde::Serialize;

use self::backend::Backend;
use super::Error;
use super::webhook::Configuration;
use crate::cluster::Inventory;

#[derive(Default, Serialize)]
pub(crate) struct Examination {
    pub(crate) configuration: String,
    pub(crate) webhook: String,
    pub(crate) proxied: bool,
    pub(crate) findings: Vec<Finding>,
    /// Risks that may be deliberate. They do not change the exit code.
    pub(crate) warnings: Vec<Finding>,
    /// What could not be checked, and why.
    pub(crate) unchecked: Vec<String>,
}

#[derive(PartialEq, Serialize)]
pub(crate) struct Finding {
    pub(crate) check: &'static str,
    pub(crate) problem: String,
    pub(crate) fix: String,
}

/// Examines every webhook of the configurations with these `names`, or of all.
pub(crate) async fn examine(
    cluster: &Inventory,
    names: &[String],
) -> Result<Vec<Examination>, Error> {
    let (mut examinations, mut backends, mut unseen) = (Vec::new(), HashMap::new(), names.to_vec());
    for configuration in Configuration::all(cluster).await? {
        if !names.is_empty() && !names.iter().any(|name| configuration.is_named(name)) {
            continue;
        }
        unseen.retain(|name| !configuration.is_named(name));
        for webhook in &configuration.webhooks {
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
    if let Some(name) = unseen.first() {
        return Err(format!(
            "there is no webhook configuration named {name}; run without names to see all"
        )
        .into());
    }
    Ok(examinations)
}

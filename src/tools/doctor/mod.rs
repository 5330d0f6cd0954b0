//! Read-only checks of a cluster's webhooks, with or without the proxy.

mod backend;
mod certificates;
mod checks;
mod pod;
mod pulse;
mod standby;

use std::collections::HashMap;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use self::backend::Backend;
use super::Error;
use crate::cluster::Inventory;

/// Either kind: a mutating webhook has every field of a validating one.
#[derive(Deserialize)]
struct Configuration {
    metadata: ObjectMeta,
    #[serde(default)]
    webhooks: Vec<ValidatingWebhook>,
}

#[derive(Default, Serialize)]
pub(crate) struct Examination {
    pub(crate) configuration: String,
    pub(crate) webhook: String,
    pub(crate) proxied: bool,
    pub(crate) findings: Vec<Finding>,
    /// Risks that may have been chosen. They do not change the exit code.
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
    for kind in ["mutatingwebhookconfiguration", "validatingwebhookconfiguration"] {
        for configuration in cluster
            .list::<Configuration>(&format!("/apis/admissionregistration.k8s.io/v1/{kind}s"))
            .await?
        {
            let name = configuration.metadata.name.unwrap_or_default();
            let full_name = format!("{kind}/{name}");
            let names_it = |given: &String| *given == name || *given == full_name;
            if !names.is_empty() && !names.iter().any(names_it) {
                continue;
            }
            unseen.retain(|given| !names_it(given));
            for webhook in &configuration.webhooks {
                let mut examination = Examination {
                    configuration: full_name.clone(),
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
                    kind.starts_with("mutating"),
                    key.and_then(|key| backends.get(&key)),
                );
                examinations.push(examination);
            }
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

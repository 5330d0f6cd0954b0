//! `failopen doctor`: read-only checks of a cluster's webhooks, with or without the proxy.

mod backend;
mod checks;
mod pod;

use std::collections::HashMap;
use std::path::PathBuf;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use self::backend::Backend;
use super::{Outcome, Output, block_on, io};
use crate::cluster::Inventory;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Default: $KUBECONFIG, then ~/.kube/config, then the pod's service account
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// Only these webhook configurations
    #[arg(value_name = "NAME")]
    configurations: Vec<String>,
}

/// Either kind: a mutating webhook has every field of a validating one.
#[derive(Deserialize)]
struct Configuration {
    metadata: ObjectMeta,
    #[serde(default)]
    webhooks: Vec<ValidatingWebhook>,
}

#[derive(Default, Serialize)]
struct Examination {
    configuration: String,
    webhook: String,
    proxied: bool,
    findings: Vec<Finding>,
    /// What could not be checked, and why.
    unchecked: Vec<String>,
}

#[derive(PartialEq, Serialize)]
struct Finding {
    check: &'static str,
    problem: String,
    fix: String,
}

pub(super) fn run(args: &Args) -> Outcome {
    block_on(async {
        let cluster = Inventory::connect(args.kubeconfig.as_deref(), args.context.clone()).await;
        let cluster = cluster.map_err(|error| {
            format!("no cluster to look at: {error}; name one with --kubeconfig")
        })?;
        let (mut examinations, mut backends, mut unseen) =
            (Vec::new(), HashMap::new(), args.configurations.clone());
        for kind in ["mutatingwebhookconfiguration", "validatingwebhookconfiguration"] {
            for configuration in cluster
                .list::<Configuration>(&format!("/apis/admissionregistration.k8s.io/v1/{kind}s"))
                .await?
            {
                let name = configuration.metadata.name.unwrap_or_default();
                let full_name = format!("{kind}/{name}");
                let names_it = |given: &String| *given == name || *given == full_name;
                if !args.configurations.is_empty() && !args.configurations.iter().any(names_it) {
                    continue;
                }
                unseen.retain(|given| !names_it(given));
                for webhook in &configuration.webhooks {
                    let mut examination = Examination {
                        configuration: full_name.clone(),
                        webhook: webhook.name.clone(),
                        ..Examination::default()
                    };
                    let service = webhook
                        .client_config
                        .service
                        .as_ref()
                        .map(|service| (service.namespace.clone(), service.name.clone()));
                    if let Some(service) =
                        service.as_ref().filter(|service| !backends.contains_key(*service))
                    {
                        backends.insert(
                            service.clone(),
                            Backend::read(&cluster, &service.0, &service.1).await,
                        );
                    }
                    examination.run(
                        webhook,
                        kind.starts_with("mutating"),
                        service.and_then(|service| backends.get(&service)),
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
        match args.output {
            Output::Json => io::print_json(&serde_json::json!({"webhooks": examinations}))?,
            Output::Text => io::print(&render(&examinations))?,
        }
        Ok(examinations.iter().all(|examination| examination.findings.is_empty()))
    })
}

fn render(examinations: &[Examination]) -> String {
    let mut lines = Vec::new();
    for Examination { configuration, webhook, proxied, findings, unchecked } in examinations {
        let state = if findings.is_empty() { "ok  " } else { "FAIL" };
        lines.push(format!(
            "{state} {configuration} {webhook} ({})",
            if *proxied { "behind failopen" } else { "no proxy" }
        ));
        lines.extend(findings.iter().map(|Finding { check, problem, fix }| {
            format!("     {check}: {problem}\n       fix: {fix}")
        }));
        lines.extend(unchecked.iter().map(|why| format!("     not checked: {why}")));
    }
    let findings: usize = examinations.iter().map(|examination| examination.findings.len()).sum();
    lines.push(format!(
        "{}, {}",
        io::counted(examinations.len(), "webhook"),
        io::counted(findings, "finding")
    ));
    lines.join("\n")
}

//! Chooses how to add the sidecar, so that the webhook's owner does not take it out again.

use serde_json::Value;

use super::plan;
use crate::tools::inject::live::{Live, Owner};
use crate::tools::inject::tree::{self, title};
use crate::tools::inject::{Args, is_marked};

/// The version of the MutatingAdmissionPolicy to use, if one is to be used. `served` is the cluster's.
pub(super) fn choose_policy(
    live: &Live,
    args: &Args,
    served: Option<&str>,
) -> Result<Option<String>, String> {
    check(live)?;
    let workloads = || plan::workloads(live);
    if workloads().any(|it| is_marked(it, &live.service)) {
        return Ok(None);
    }
    match (served, workloads().find_map(|it| Some((it, Owner::of(it)?)))) {
        (None, Some((workload, owner))) => Err(format!(
            "{} {owner}, which would take the proxy out again, and this cluster has no MutatingAdmissionPolicy to keep it in. {}",
            title(workload),
            instead(live, args, &owner)
        )),
        _ => Ok(served.map(Into::into)),
    }
}

/// Fails if the proxy was added through an owner, which would undo any change to it.
pub(super) fn check(live: &Live) -> Result<(), String> {
    let holds_the_injection = |it: &&Value| {
        is_marked(it, &live.service)
            && tree::record(it).is_some_and(|record| record["flags"].is_object())
    };
    let mut found = live.objects.iter().filter(holds_the_injection);
    let Some((object, owner)) = found.find_map(|it| Some((it, Owner::of(it)?))) else {
        return Ok(());
    };
    Err(format!(
        "{} {owner}, and the proxy came with it; change or remove it there (docs/inject.md)",
        title(object)
    ))
}

fn instead(live: &Live, args: &Args, owner: &Owner) -> String {
    let config = args.config.as_ref().and_then(|file| std::path::absolute(file).ok());
    let mut flags = vec![
        format!("--image={}", args.image.as_deref().unwrap_or("IMAGE")),
        format!(
            "--config={}",
            config.as_ref().map_or("$PWD/rules.yaml".into(), |it| it.to_string_lossy())
        ),
        format!("--service={}", live.service),
        format!("--namespace={}", live.namespace()),
    ];
    flags.extend(
        args.words()
            .into_iter()
            .filter(|it| !it.starts_with("--service=") && !it.starts_with("--namespace=")),
    );
    // The owner's manifests may lack the webhook configuration, which tells the port.
    let called = live.objects.iter().flat_map(|it| tree::list(&it["webhooks"]));
    let mut called = called.map(|it| &it["clientConfig"]["service"]);
    let is_it = |it: &&Value| {
        format!("{}/{}", tree::text(&it["namespace"]), tree::text(&it["name"])) == live.service
    };
    if let Some(service) = called.find(is_it)
        && !flags.iter().any(|it| it.starts_with("--service-port"))
    {
        flags.push(format!("--service-port={}", service["port"].as_u64().unwrap_or(443)));
    }
    let commands = match owner {
        Owner::Helm(release) => {
            let upgrade = format!(
                "helm upgrade {release} CHART -n {} --reuse-values --post-renderer failopen",
                live.namespace()
            );
            let flags =
                String::from_iter(flags.iter().map(|flag| format!(" --post-renderer-args {flag}")));
            format!(
                "Give Helm the post-renderer, now and at every upgrade:\n\n  # Helm 3\n  {upgrade} --post-renderer-args inject{flags}\n  # Helm 4, after `helm plugin install deploy/helm-plugin`\n  {upgrade}{flags}"
            )
        }
        Owner::Git => format!(
            "Write a Kustomize component, commit it, and list it under `components`:\n\n  kustomize build BASE | failopen inject {} --kustomize failopen -",
            flags.join(" ")
        ),
        Owner::Controller(_) => {
            return "Put the failopen Helm chart in front of the webhook (docs/more.md)".into();
        }
    };
    match config {
        Some(_) => commands,
        None => {
            format!("{commands}\n\nStart rules.yaml with:\n\n{}", live.starter_rules().trim_end())
        }
    }
}

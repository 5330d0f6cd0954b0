//! Decides what an injection is to be, from the flags, the defaults and any earlier injection.

use serde_json::{Value, json};

use super::args::{Args, Job};
use super::names::NAME;
use super::remove::is_marked;
use super::stream::Stream;
use super::tree::{self, WORKLOADS, each_mut, list, pod, title};
use super::{aggregated, assemble, discover, neighbours, ports, starter};
use crate::config::KEY;
use crate::tools::{Error, input};

/// Injects the sidecar, or updates an earlier injection. Returns the lines of the summary.
pub(super) fn sidecar(stream: &mut Stream, args: &Args) -> Result<Vec<String>, Error> {
    let service = discover::service(stream, args)?;
    let reference = discover::reference(&stream.objects[service]);
    let is_ours = |it: &&Value| it["kind"] == "ConfigMap" && is_marked(it, &reference);
    let config_map = stream.objects.iter().find(is_ours).cloned().unwrap_or_default();
    // The ConfigMap may have been edited since, and those rules must not be lost.
    let own = match (&args.config, config_map["data"][KEY].as_str()) {
        (Some(file), _) => Some(input::read(file)?),
        (None, Some(text)) => Some((title(&config_map), text.into())),
        (None, None) => None,
    };
    let mut marked = stream.of_kind(&WORKLOADS);
    marked.retain(|index| is_marked(&stream.objects[*index], &reference));
    let record = |object: &Value| tree::record(object).unwrap_or_default();
    let has_sidecar = |index: &usize| record(&stream.objects[*index])["container"].is_string();
    let Some(workload) = marked.iter().copied().find(has_sidecar) else {
        let earlier = record(&config_map);
        if !earlier["flags"].is_object() {
            return first(stream, service, own, args);
        }
        let mut args = args.merged_over(&earlier["flags"]);
        args.image = args.image.or(earlier["image"].as_str().map(Into::into));
        args.earlier_port = earlier["port"].as_u64().and_then(|port| port.try_into().ok());
        if args.config.is_none() {
            args.earlier_settings = earlier["derived"].clone();
        }
        return assemble::injection(stream, service, own, &args);
    };
    if args.policy.is_some() {
        return Err(format!(
            "{} already has the sidecar; take it out first, with --remove",
            title(&stream.objects[workload])
        )
        .into());
    }

    let (earlier, keeps_image) = (record(&stream.objects[workload]), args.image.is_none());
    let is_done = args.config.is_none()
        && args.job != Job::Install
        && earlier["prepared"] != true
        && args.standby.is_none_or(|count| {
            earlier["flags"]["standby"].as_u64().unwrap_or(0) == u64::from(count)
        });
    let old_image = set_image(&mut stream.objects[workload], None);
    let mut args = args.merged_over(&earlier["flags"]);
    for index in marked {
        args.image = set_image(&mut stream.objects[index], args.image.clone()).or(args.image);
    }
    let workload = &stream.objects[workload];
    let port = ports::number_of(pod(workload), &earlier["portName"]);
    args.earlier_port = port.and_then(|port| port.try_into().ok());
    if is_done {
        let (service, title) = (&stream.objects[service], title(workload));
        if let Ok(target) = discover::target(stream, service, &args) {
            aggregated::check_api_services(stream, service, &target)?;
        }
        return Ok(vec![match old_image.zip(args.image).filter(|(old, new)| old != new) {
            Some((old, new)) => format!("{title}: the image changes from {old} to {new}"),
            None => format!(
                "{title}: already has the sidecar; only --image, --config and --standby change it (or --remove first)"
            ),
        }]);
    } else if own.is_none() {
        let name = assemble::config_map(workload);
        return Err(format!(
            "ConfigMap/{name} is not in the input; add it, or give the rules with --config"
        )
        .into());
    }
    let mut summary = assemble::injection(stream, service, own, &args)?;
    if keeps_image && let Some(image) = args.image {
        summary.push(format!("warning: the image stays {image}; an image older than this command may not start, so name a newer one with --image"));
    }
    Ok(summary)
}

/// A first injection has a standby, unless it cannot.
fn first(
    stream: &mut Stream,
    service: usize,
    mut own: Option<(String, Vec<u8>)>,
    args: &Args,
) -> Result<Vec<String>, Error> {
    if args.job == Job::Install {
        let rules = starter::rules(stream, &stream.objects[service]);
        own.get_or_insert(("the starter rules".into(), rules.into()));
    }
    let args = Args { is_first: true, ..args.clone() };
    if args.standby.is_some() {
        return assemble::injection(stream, service, own, &args);
    }
    let before = stream.objects.clone();
    let target = discover::target(stream, &before[service], &args)?;
    let tried = match neighbours::headless(stream, &before[target.workload]) {
        Some(headless) => Err(format!(
            "the DNS name of {headless} would list its pods; --standby adds it all the same"
        )
        .into()),
        None => assemble::injection(
            stream,
            service,
            own.clone(),
            &Args { standby: Some(2), ..args.clone() },
        ),
    };
    tried.or_else(|why| {
        stream.objects = before;
        let mut summary = assemble::injection(stream, service, own, &args)?;
        summary.push(format!("warning: there is no standby: {why}"));
        Ok(summary)
    })
}

/// Sets the sidecar's image if one is given, and returns the one in force.
fn set_image(workload: &mut Value, image: Option<String>) -> Option<String> {
    let key = if list(&pod(workload)["containers"]).iter().any(|c| c["name"] == NAME) {
        "containers"
    } else {
        "initContainers"
    };
    let sidecar = each_mut(workload, &format!("/spec/template/spec/{key}"))
        .find(|container| container["name"] == NAME)?;
    if let Some(image) = image {
        sidecar["image"] = json!(image);
    }
    sidecar["image"].as_str().map(Into::into)
}

//! Runs one injection: finds the webhook, edits its objects, and adds the new ones.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::edit::Injection;
use super::standby::Standby;
use super::stream::Stream;
use super::tree::{self, WORKLOADS, each_mut, is_same, list, pod, set_mark, title};
use super::{
    Args, NAME, advice, certificate, discover, fingerprint, is_edited, neighbours, policies, ports,
    rbac, remove, settings, sidecar, unfit, verify,
};
use crate::config::{KEY, lint};
use crate::text::counted;
use crate::tools::{Error, input};

/// Injects the sidecar, or updates an earlier injection. Returns the lines of the summary.
pub(super) fn sidecar(stream: &mut Stream, args: &Args) -> Result<Vec<String>, Error> {
    let service = discover::service(stream, args)?;
    let reference = discover::reference(&stream.objects[service]);
    let mut own = args.config.as_deref().map(input::read).transpose()?;
    let mut marked = stream.of_kind(&WORKLOADS);
    marked.retain(|index| remove::is_marked(&stream.objects[*index], &reference));
    let record = |index: &usize| tree::record(&stream.objects[*index]).unwrap_or_default();
    let Some(workload) =
        marked.iter().copied().find(|index| record(index)["container"].is_string())
    else {
        return inject(stream, service, own, args);
    };

    let (earlier, keeps_image) = (record(&workload), args.image.is_none());
    let is_done = own.is_none()
        && earlier["prepared"] != true
        && args.standby.is_none_or(|count| earlier["flags"]["standby"] == count);
    let old_image = set_image(&mut stream.objects[workload], None);
    let mut args = args.merged_over(&earlier["flags"]);
    for index in marked {
        args.image = set_image(&mut stream.objects[index], args.image.clone()).or(args.image);
    }
    let workload = &stream.objects[workload];
    let port = ports::number_of(pod(workload), &earlier["portName"]);
    args.earlier_port = port.and_then(|port| port.try_into().ok());
    if is_done {
        let service = &stream.objects[service];
        let target = discover::target(stream, service, &args);
        target.map_or(Ok(()), |it| unfit::check_api_services(stream, service, &it))?;
    }
    if is_done
        && let Some((old, new)) =
            old_image.zip(args.image.as_ref()).filter(|(old, new)| old != *new)
    {
        return Ok(vec![format!("{}: the image changes from {old} to {new}", title(workload))]);
    } else if is_done {
        return Ok(vec![format!(
            "{}: already has the sidecar; only --image, --config and --standby change it (or --remove first)",
            title(workload)
        )]);
    }
    // The ConfigMap may have been edited since, and those rules must not be lost.
    if own.is_none() {
        let is_it = |it: &&Value| it["kind"] == "ConfigMap" && remove::is_marked(it, &reference);
        let found = stream
            .objects
            .iter()
            .find(is_it)
            .and_then(|it| Some((title(it), it["data"][KEY].as_str()?.into())));
        own = Some(found.ok_or(format!(
            "ConfigMap/{} is not in the input; add it, or give the rules with --config",
            config_map(workload)
        ))?);
    }
    let mut summary = inject(stream, service, own, &args)?;
    if let Some(image) = args.image.filter(|_| keeps_image) {
        summary.push(format!("warning: the image stays {image}; an image older than this command may not start, so name a newer one with --image"));
    }
    Ok(summary)
}

fn config_map(workload: &Value) -> String {
    format!("{}-failopen", tree::name(workload))
}

/// Undoes any earlier injection, then injects. `own` is the name and content of the user's
/// configuration file, if there is one.
fn inject(
    stream: &mut Stream,
    service_index: usize,
    own: Option<(String, Vec<u8>)>,
    args: &Args,
) -> Result<Vec<String>, Error> {
    let (before, reference) =
        (stream.objects.clone(), discover::reference(&stream.objects[service_index]));
    remove::all(stream, Some(&reference))?;
    let service = stream.objects[service_index].clone();
    let target = discover::target(stream, &service, args)?;
    let workload = stream.objects[target.workload].clone();
    unfit::check_api_services(stream, &service, &target)?;
    let certificate = certificate::find(stream, &target, &service, args)?;
    verify::pair(stream, &service, &certificate, args)?;
    let trusted_by: BTreeSet<String> = discover::callers(stream, &service)
        .map(|(of, _)| format!("{}/{}", tree::text(&of["kind"]).to_lowercase(), tree::name(of)))
        .collect();
    let (mut config, text) = settings::for_pod(
        pod(&workload),
        &target,
        own.as_ref(),
        (&certificate, &Vec::from_iter(trusted_by)),
        args,
    )?;
    // Only on the first injection: a proxy that is already running has shown whether the webhook
    // needs a client certificate.
    if tree::mark(&before[target.workload]).is_none() {
        verify::client_certificate(stream, &target, &config, args)?;
    }
    let mismatches = verify::rules(stream, &service, &config)?;
    // Watching the Secret needs RBAC. The webhook already reads that Secret through the API, so
    // this grants the pod little that is new.
    let args = &Args { rbac: args.rbac || certificate.is_read_through_api, ..args.clone() };
    let image = (args.image.as_ref())
        .ok_or("no image is published, so build one (docs/install.md) and name it with --image")?;
    let config_map = config_map(&workload);
    let namespace = discover::namespace_of(stream, &service, &workload, args);
    let namespace = namespace.as_deref();
    // Its RBAC must name the namespace.
    let asks_replicas = !args.no_replicas && namespace.is_some();
    if asks_replicas {
        config.set_own_service(tree::name(&service));
    }

    let mut injection = Injection {
        args,
        service: &reference,
        target: &target,
        config: &config,
        summary: certificate.reasons.clone(),
    };
    let proxy = sidecar::Proxy {
        args,
        image,
        service: tree::name(&service),
        config_map: &config_map,
        certificate: &certificate,
        needs_cpu_limit: sidecar::needs_cpu_limit(pod(&workload), &stream.objects),
    };
    let account = discover::account(stream, &workload).cloned();
    injection.change_workload(&mut stream.objects[target.workload], &proxy, account.as_ref())?;
    injection.change_service(&mut stream.objects[service_index]);
    for policy in discover::network_policies(stream, &workload) {
        injection.extend_policy(&mut stream.objects[policy]);
    }
    let metadata = rbac::metadata(&config_map, tree::namespace(&workload));
    let mut added = vec![
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {KEY: text}}),
    ];
    if args.rbac || asks_replicas {
        let grants = if args.rbac { rbac::grants(&config) } else { rbac::for_replicas(&config) };
        added.extend(rbac::objects(&grants, &config_map, namespace, pod(&workload))?);
    }
    if asks_replicas {
        added.extend(policies::objects(
            stream,
            (&service, &workload),
            (&config_map, target.port),
            None,
        ));
    }

    let mut standby = Vec::new();
    if let Some(replicas) = args.standby {
        neighbours::check(stream, &service, &workload)?;
        let names = (reference.as_str(), tree::name(&service));
        injection.summary.extend(neighbours::exclude_standby(stream, &target, names)?);
        let plan = Standby {
            replicas,
            service: &service,
            workload: &workload,
            port_name: injection.port_name(),
            proxy: &proxy,
            config: config.clone().for_standby(tree::name(&service))?,
        };
        standby = plan.objects(stream, namespace)?;
    }

    let services = stream.of_kind(&["Service"]);
    let needs_two_applies = services.iter().any(|index| {
        let [now, earlier] =
            [&stream.objects, &before].map(|all| list(&all[*index]["spec"]["ports"]));
        let mut moved = now.iter().zip(earlier).filter(|(now, earlier)| now != earlier);
        moved.any(|(port, _)| !ports::has_name(pod(&before[target.workload]), &port["targetPort"]))
    });
    let mut summary = injection.summary;
    summary.extend(mismatches);
    if (args.rbac || asks_replicas) && discover::account_name(pod(&workload)) == "default" {
        summary.push("note: the pod names no ServiceAccount, so the new roles are bound to ServiceAccount/default, and hold for every such pod in the namespace".into());
    }
    if !asks_replicas && !args.no_replicas {
        summary.push("warning: the namespace is not known, so a sidecar cannot ask other replicas, and a rule may answer though one is well; give it with --namespace".into());
    }
    if args.config.is_none() && args.kustomize.is_none() {
        let has_edits = before.iter().any(|it| is_edited(it) && remove::is_marked(it, &reference));
        let risk = if config.rules.is_empty() && !has_edits {
            format!(
                "ConfigMap/{config_map} has no rules, so in an outage failurePolicy decides. Applying it removes any rules that the proxy has now"
            )
        } else {
            format!(
                "edits to ConfigMap/{config_map} are lost at the next helm upgrade or apply of the original manifests"
            )
        };
        summary.push(format!(
            "warning: {risk}. Keep the rules in a file, and pass it with --config every time"
        ));
    }
    let warnings = lint::warnings(&config).into_iter();
    summary.extend(warnings.map(|(field, text)| format!("warning: {field}: {text}")));
    summary.extend(advice::lines(stream, (&service, &workload, &target), &config, args));
    if needs_two_applies && args.prepare {
        services.into_iter().for_each(|index| stream.objects[index] = before[index].clone());
        let mut record = tree::record(&stream.objects[target.workload]).unwrap_or_default();
        record["prepared"] = json!(true);
        set_mark(&mut stream.objects[target.workload], &reference, record);
        standby.retain(|object| before.iter().any(|earlier| is_same(earlier, object)));
        summary.retain(|line| !line.starts_with("Service/"));
        summary.push("note: this leaves the Services as they are. Once it has rolled out, run the same command without --prepare".into());
    } else if needs_two_applies {
        summary.push("warning: the running pods lack a port name that a Service now targets, so they drop out of that Service before the first new pod is ready. To lose no call, first apply the output of this command with --prepare, if you have not done so already".into());
    } else if args.prepare {
        summary.push("note: this change takes only one apply".into());
    }
    let mut lines = Vec::new();
    for mut object in added.into_iter().chain(standby) {
        let mut record = json!({"added": true});
        // The hash detects edits made in the cluster. A Kustomize component needs none, since its
        // configuration is meant to be edited, in its own file.
        if object["kind"] == "ConfigMap" && args.kustomize.is_none() {
            record["sha256"] = json!(fingerprint(&object));
        }
        set_mark(&mut object, &reference, record);
        lines.push(put(stream, object, &before, config.rules.len())?);
    }
    Ok([lines, summary].concat())
}

/// Adds an object to the stream, at its index in `before` if an earlier injection added it. Returns
/// a line for the summary.
fn put(
    stream: &mut Stream,
    object: Value,
    before: &[Value],
    rules: usize,
) -> Result<String, Error> {
    let (title, has_rules) = (title(&object), object["kind"] == "ConfigMap");
    if stream.objects.iter().any(|other| is_same(other, &object)) {
        let rest = if has_rules { ", and pass its content with --config" } else { "" };
        return Err(format!("{title} is already in the input; rename it{rest}").into());
    }
    let (earlier, rules) =
        (before.iter().position(|it| is_same(it, &object)), counted(rules, "rule"));
    match earlier {
        Some(place) => stream.objects[place] = object,
        None => stream.objects.push(object),
    }
    Ok(match (earlier, has_rules) {
        (None, false) => format!("{title}: added"),
        (None, true) => format!("{title}: added, with {rules}"),
        (Some(_), false) => format!("{title}: replaced"),
        (Some(_), true) => format!("{title}: replaced whole; it now has {rules}"),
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

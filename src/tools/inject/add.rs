//! One injection, from the input to the output.

use serde_json::{Value, json};

use super::edit::Injection;
use super::standby::Standby;
use super::stream::Stream;
use super::tree::{self, WORKLOADS, each_mut, list, pod, set_mark, title};
use super::{Args, NAME, advice, discover, neighbours, ports, rbac, remove, settings};
use crate::config::KEY;
use crate::text::counted;
use crate::tools::{Error, input};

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
    let mut args = args.over(&earlier["flags"]);
    for index in marked {
        args.image = set_image(&mut stream.objects[index], args.image.clone()).or(args.image);
    }
    let workload = &stream.objects[workload];
    if is_done {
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
            "ConfigMap/{} is not in the stream; add it, or give the rules with --config",
            config_map(workload)
        ))?);
    }
    let mut summary = inject(stream, service, own, &args)?;
    if let Some(image) = args.image.filter(|_| keeps_image) {
        summary.push(format!("warning: the image stays {image}; if that is older than this command it may not start, so name a new one with --image"));
    }
    Ok(summary)
}

fn config_map(workload: &Value) -> String {
    format!("{}-failopen", tree::name(workload))
}

/// `own` is the user's configuration, and its name.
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
    let certificate = discover::certificate(stream, &target, &service, args)?;
    let (config, text) =
        settings::for_pod(pod(&workload), &target, own.as_ref(), &certificate, args)?;
    let image = (args.image.as_ref())
        .ok_or("no image is published, so build one (docs/install.md) and name it with --image")?;
    let config_map = config_map(&workload);

    let mut injection = Injection {
        args,
        service: &reference,
        target: &target,
        config: &config,
        summary: Vec::new(),
    };
    injection.change_workload(
        &mut stream.objects[target.workload],
        image,
        &config_map,
        &certificate,
    )?;
    injection.change_service(&mut stream.objects[service_index]);
    for policy in discover::network_policies(stream, &workload) {
        injection.extend_policy(&mut stream.objects[policy]);
    }
    let metadata = rbac::metadata(&config_map, tree::namespace(&workload));
    let mut added = vec![
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {KEY: text}}),
    ];
    let called_in = discover::webhooks(stream, &service).find_map(|webhook| {
        webhook["clientConfig"]["service"]["namespace"].as_str().map(String::from)
    });
    let namespace = Some(tree::namespace(&workload)).filter(|name| !name.is_empty());
    let namespace = namespace.or(args.namespace.as_deref()).or(called_in.as_deref());
    if args.rbac {
        added.extend(rbac::objects(
            &rbac::grants(&config),
            &config_map,
            namespace,
            pod(&workload),
        )?);
    }

    let mut standby = Vec::new();
    if let Some(replicas) = args.standby {
        neighbours::check(stream, &service, &workload)?;
        let names = (reference.as_str(), tree::name(&service));
        injection.summary.extend(neighbours::make_room(stream, &target, names)?);
        let plan = Standby {
            replicas,
            service: &service,
            workload: &workload,
            port_name: injection.port_name(),
            image,
            config: config.clone().for_standby(tree::name(&service))?,
            config_map: &config_map,
            certificate: &certificate,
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
        summary.push("warning: the running pods lack a port name that a Service now targets, so they leave it before the first new pod is ready. To lose no call, first apply the output of this command with --prepare, unless you have".into());
    } else if args.prepare {
        summary.push("note: this change takes only one apply".into());
    }
    let mut lines = Vec::new();
    for object in added.into_iter().chain(standby) {
        lines.push(put(stream, object, &reference, &before, config.rules.len())?);
    }
    Ok([lines, summary].concat())
}

fn is_same(a: &Value, b: &Value) -> bool {
    title(a) == title(b) && tree::namespace(a) == tree::namespace(b)
}

/// Adds an object, in the place that it had `before` if it had one. Returns the summary's line.
fn put(
    stream: &mut Stream,
    mut object: Value,
    service: &str,
    before: &[Value],
    rules: usize,
) -> Result<String, Error> {
    set_mark(&mut object, service, json!({"added": true}));
    let (title, has_rules) = (title(&object), object["kind"] == "ConfigMap");
    if stream.objects.iter().any(|other| is_same(other, &object)) {
        let rest = if has_rules { ", and pass its content with --config" } else { "" };
        return Err(format!("{title} is already in the stream; rename it{rest}").into());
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

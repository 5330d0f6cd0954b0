//! Runs one injection: finds the webhook, edits its objects, and adds the new ones.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::args::{Args, Job};
use super::by_policy::Policies;
use super::discover::{self, Target};
use super::edit::Injection;
use super::names::STANDBY_LABEL;
use super::standby::Standby;
use super::stream::Stream;
use super::tree::{self, fingerprint, is_edited, is_same, list, pod, set_mark, title};
use super::{
    advice, aggregated, bridge, callers, certificate, neighbours, policies, ports, rbac, remove,
    settings, sidecar, verify,
};
use crate::config::{Config, KEY, lint};
use crate::text::counted;
use crate::tools::Error;

pub(super) fn config_map(workload: &Value) -> String {
    format!("{}-failopen", tree::name(workload))
}

/// Undoes any earlier injection, then injects. `own` is the name and content of the user's
/// configuration file, if there is one.
pub(super) fn injection(
    stream: &mut Stream,
    service_index: usize,
    own: Option<(String, Vec<u8>)>,
    args: &Args,
) -> Result<Vec<String>, Error> {
    let (before, reference) =
        (stream.objects.clone(), discover::reference(&stream.objects[service_index]));
    remove::all(stream, Some(&reference))?;
    let (plain, service) = (stream.objects.clone(), stream.objects[service_index].clone());
    let target = discover::target(stream, &service, args)?;
    let workload = &plain[target.workload];
    aggregated::check_api_services(stream, &service, &target)?;
    let certificate = certificate::find(stream, &target, &service, args)?;
    verify::pair(stream, &service, &certificate, args)?;
    let trusted_by: BTreeSet<String> = callers::callers(stream, &service)
        .map(|(of, _)| format!("{}/{}", tree::text(&of["kind"]).to_lowercase(), tree::name(of)))
        .collect();
    let (mut config, text, derived) = settings::for_pod(
        pod(workload),
        &target,
        own.as_ref(),
        (&certificate, &Vec::from_iter(trusted_by)),
        args,
    )?;
    // A proxy that is already running has shown whether the webhook needs a client certificate.
    if args.is_first {
        verify::client_certificate(stream, &target, &config, args)?;
    }
    let mismatches = verify::rules(stream, &service, &config)?;
    let namespace = discover::namespace_of(stream, &service, workload, args);
    let namespace = namespace.as_deref();
    // These are saved, so that a later run keeps what the defaults have given.
    let args = &Args {
        watch_secret: certificate.is_watched,
        rbac: args.rbac || (certificate.is_watched && namespace.is_some()),
        ..args.clone()
    };
    let image = (args.image.as_ref())
        .ok_or("no image is published, so build one (docs/install.md) and name it with --image")?;
    let config_map = config_map(workload);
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
        workload,
        certificate: &certificate,
        needs_cpu_limit: sidecar::needs_cpu_limit(pod(workload), &stream.objects),
    };
    let account = discover::account(stream, workload).cloned();
    injection.change_workload(&mut stream.objects[target.workload], &proxy, account.as_ref())?;
    injection.change_service(&mut stream.objects[service_index]);
    for policy in discover::network_policies(stream, workload) {
        injection.extend_policy(&mut stream.objects[policy]);
    }
    let mut added = vec![kept_config_map(&config_map, workload, (text, derived), &config, args)];
    if args.rbac || asks_replicas {
        let grants = if args.rbac { rbac::grants(&config) } else { rbac::for_replicas(&config) };
        added.extend(rbac::objects(&grants, &config_map, namespace, pod(workload))?);
    }
    if asks_replicas {
        let name_and_port = (config_map.as_str(), target.port);
        added.extend(policies::objects(stream, (&service, workload), name_and_port, None));
    }

    // A cluster too old for native sidecars is too old for that policy.
    let can_confine = args.has_validating_policies.unwrap_or(!args.no_native_sidecar);
    let port_name = injection.port_name().to_owned();
    let standby = Standby {
        name: format!("{}-standby", tree::name(workload)),
        labels: json!({STANDBY_LABEL: tree::name(&service)}),
        replicas: args.standby.unwrap_or(0),
        marks: config.upstream.mark_lost.0 && can_confine,
        service: &service,
        workload,
        port_name: &port_name,
        proxy: &proxy,
        config: config.clone().for_standby(tree::name(&service))?,
    };
    let (mut summary, mut standbys) = (injection.summary, Vec::new());
    let fits = neighbours::check(stream, &service, workload);
    if standby.replicas > 0 {
        fits.as_ref().map_err(|why| format!("a standby cannot work here, since {why}; the failopen Helm chart can (docs/more.md)"))?;
        let names = (reference.as_str(), tree::name(&service));
        summary.extend(neighbours::exclude_standby(stream, &target, names)?);
        standbys = standby.objects(stream, namespace)?;
        if config.upstream.mark_lost.0 && !can_confine {
            summary.push("warning: before Kubernetes 1.30 no ValidatingAdmissionPolicy can confine the right to mark pods, so the standby does not get it. A lost node fails calls until Kubernetes notices".into());
        } else if standby.marks && args.has_validating_policies.is_none() {
            summary.push("note: a ValidatingAdmissionPolicy confines the standby's right to mark pods on lost nodes. Before Kubernetes 1.30, set upstream.markLost: false".into());
        }
    }
    match fits.and_then(|()| bridge::check(stream, &before, &target)) {
        _ if args.job != Job::Install => {}
        Ok(()) => {
            let record = json!({"bridge": service["spec"]["ports"][target.service_port]["port"]});
            let mut objects = bridge::objects(&standby, stream, namespace, config.listen.port)?;
            objects.iter_mut().for_each(|it| set_mark(it, &reference, record.clone()));
            standbys.extend(objects);
        }
        Err(why) => summary.push(format!("warning: {why}. So the port is checked only after the rollout, which can lose calls as any of this webhook's can")),
    }

    summary.extend(mismatches);
    if (args.rbac || asks_replicas) && discover::account_name(pod(workload)) == "default" {
        summary.push("note: the pod names no ServiceAccount, so the new roles are bound to ServiceAccount/default, and hold for every such pod in the namespace".into());
    }
    if !asks_replicas && !args.no_replicas {
        summary.push("warning: the namespace is not known, so a sidecar cannot ask other replicas, and a rule may answer though one is well; give it with --namespace".into());
    }
    if args.config.is_none() && matches!(args.job, Job::Print | Job::Prepare) {
        let has_edits = before.iter().any(|it| is_edited(it) && remove::is_marked(it, &reference));
        summary.push(advice::keep_the_rules(&config_map, has_edits || !config.rules.is_empty()));
    }
    let warnings = lint::warnings(&config).into_iter();
    summary.extend(warnings.map(|(field, text)| format!("warning: {field}: {text}")));
    summary.extend(advice::lines(stream, (&service, workload, &target), &config, args));

    if let Some(version) = &args.policy {
        let namespace =
            namespace.ok_or("a policy must name the namespace; give it with --namespace")?;
        let (before, after, secret) = (&plain, &stream.objects, &certificate.secret);
        let policies = Policies {
            version,
            namespace,
            before,
            after,
            target: &target,
            config: &config,
            secret,
        };
        added.extend(policies.objects());
        leave_to_policies(stream, plain.clone(), args, &mut summary);
    } else if args.job != Job::Install
        && order_applies(stream, &before, (&target, &reference), args, &mut summary)
    {
        standbys.retain(|object| before.iter().any(|earlier| is_same(earlier, object)));
    }
    let mut lines = Vec::new();
    for mut object in added.into_iter().chain(standbys) {
        let mut record = json!({"added": true});
        json_patch::merge(&mut record, &tree::record(&object).unwrap_or(json!({})));
        set_mark(&mut object, &reference, record);
        lines.push(put(stream, object, &before, config.rules.len())?);
    }
    Ok([lines, summary].concat())
}

/// It outlasts an upgrade that drops the proxy, so that `doctor` and `status` can tell.
fn kept_config_map(
    name: &str,
    workload: &Value,
    (text, derived): (String, Value),
    config: &Config,
    args: &Args,
) -> Value {
    let mut metadata = rbac::metadata(name, tree::namespace(workload));
    metadata["annotations"] = json!({
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    let mut object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {KEY: text}});
    let mut record = json!({});
    // The hash detects edits made in the cluster. A Kustomize component needs none, since its
    // configuration is meant to be edited, in its own file.
    if !matches!(args.job, Job::Kustomize(_)) {
        record["sha256"] = json!(fingerprint(&object));
    }
    // The workload is not changed, so it has no mark to hold these.
    if args.policy.is_some() {
        let earlier = json!({"flags": args.given_flags(), "image": args.image, "port": config.listen.port, "derived": derived});
        json_patch::merge(&mut record, &earlier);
    }
    set_mark(&mut object, "", record);
    object
}

/// Takes back the changes that the policies will make. `install` changes a Service and the like
/// itself, since a policy acts only at the next write.
fn leave_to_policies(
    stream: &mut Stream,
    plain: Vec<Value>,
    args: &Args,
    summary: &mut Vec<String>,
) {
    let (mut workloads, mut others) = (Vec::new(), Vec::new());
    for (object, plain) in stream.objects.iter_mut().zip(plain).filter(|(it, plain)| *it != plain) {
        let title = title(object);
        if tree::is_workload(object) {
            let lines = summary.iter_mut().filter(|line| line.starts_with(&format!("{title}:")));
            lines.for_each(|line| line.insert_str(0, "new pods of "));
            workloads.push(title);
        } else if args.job == Job::Install {
            continue;
        } else {
            others.push(title);
        }
        *object = plain;
    }
    if args.job != Job::Install {
        let then = match others.join(" ") {
            others if others.is_empty() => others,
            others => format!(
                ", wait for that, and then run `kubectl annotate {others} --overwrite failopen/touched=1`"
            ),
        };
        summary.push(format!("note: a policy acts at the next write. Once these are applied, run `kubectl rollout restart {}`{then}", workloads.join(" ")));
    }
}

/// Says whether the change takes two applies. Returns true if it has been cut down to the first.
fn order_applies(
    stream: &mut Stream,
    before: &[Value],
    (target, reference): (&Target, &str),
    args: &Args,
    summary: &mut Vec<String>,
) -> bool {
    let services = stream.of_kind(&["Service"]);
    let needs_two = services.iter().any(|index| {
        let [now, earlier] =
            [&stream.objects, before].map(|all| list(&all[*index]["spec"]["ports"]));
        let mut moved = now.iter().zip(earlier).filter(|(now, earlier)| now != earlier);
        moved.any(|(port, _)| !ports::has_name(pod(&before[target.workload]), &port["targetPort"]))
    });
    let prepares = args.job == Job::Prepare;
    if needs_two && prepares {
        services.into_iter().for_each(|index| stream.objects[index] = before[index].clone());
        let mut record = tree::record(&stream.objects[target.workload]).unwrap_or_default();
        record["prepared"] = json!(true);
        set_mark(&mut stream.objects[target.workload], reference, record);
        summary.retain(|line| !line.starts_with("Service/"));
        summary.push("note: this leaves the Services as they are. Once it has rolled out, run the same command without --prepare".into());
    } else if needs_two {
        summary.push("warning: the running pods lack a port name that a Service now targets, so they drop out of that Service before the first new pod is ready. To lose no call, first apply the output of this command with --prepare, if you have not done so already".into());
    } else if prepares {
        summary.push("note: this change takes only one apply".into());
    }
    needs_two && prepares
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

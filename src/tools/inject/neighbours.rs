//! A standby's pods carry the webhook's labels, so other Services, PodDisruptionBudgets,
//! PodMonitors and scheduling rules would select them too. This edits those objects to exclude the
//! standby.

use serde_json::{Value, json};

use super::discover::Target;
use super::names::STANDBY_LABEL;
use super::ports;
use super::stream::Stream;
use super::tree::{
    self, WORKLOADS, list, pod, push, remove_items, selects, target_port, text, title,
};
use crate::config;

/// Fails, with the reason, if the webhook behind `service` cannot have a standby.
pub(super) fn check(stream: &Stream, service: &Value, workload: &Value) -> Result<(), String> {
    let governs = |other: &Value| {
        other["kind"] == "Service"
            && other["metadata"]["name"] == workload["spec"]["serviceName"]
            && other["spec"]["clusterIP"] == "None"
            && selects(other, workload)
    };
    let why = if pod(workload)["hostNetwork"] == true {
        format!(
            "{} uses hostNetwork, so the apiserver may have no route to other pods",
            title(workload)
        )
    } else if service["spec"]["publishNotReadyAddresses"] == true {
        format!(
            "{} has publishNotReadyAddresses, which hides whether a pod is ready",
            title(service)
        )
    } else if let Some(peers) = stream.objects.iter().find(|other| governs(other)) {
        format!(
            "{} would list the standby's pods among the peers of {}",
            title(peers),
            title(workload)
        )
    } else {
        return Ok(());
    };
    Err(why)
}

/// A headless Service that selects the workload's pods. Its DNS name would list a standby's too.
pub(super) fn headless(stream: &Stream, workload: &Value) -> Option<String> {
    let is_it = |it: &&Value| {
        it["kind"] == "Service" && it["spec"]["clusterIP"] == "None" && selects(it, workload)
    };
    stream.objects.iter().find(is_it).map(title)
}

/// Excludes the standby's pods from other objects that select the webhook's. `service` is the
/// `namespace/name` of the webhook's Service, and `name` its name. Returns a line for each change.
pub(super) fn exclude_standby(
    stream: &mut Stream,
    target: &Target,
    (service, name): (&str, &str),
) -> Result<Vec<String>, String> {
    let (workload, mut summary) = (stream.objects[target.workload].clone(), Vec::new());
    let workloads = stream.of_kind(&WORKLOADS);
    for index in stream.of_kind(&["Service"]) {
        if selects(&stream.objects[index], &workload) {
            retarget(stream, index, (target, &workloads), service, &mut summary)?;
        }
    }
    let labels = tree::pod_labels(&workload);
    for object in &mut stream.objects {
        let is_in_namespace =
            tree::same_namespace(tree::namespace(object), tree::namespace(&workload));
        let scrapes_proxies = list(&object["spec"]["podMetricsEndpoints"])
            .iter()
            .any(|it| it["port"] == "failopen-admin");
        let may_select =
            if object["kind"] == "PodMonitor" { !scrapes_proxies } else { is_in_namespace };
        let mut pointers = selectors(object);
        pointers.retain(|pointer| {
            let selector = object.pointer(pointer).and_then(config::selector);
            may_select && selector.is_some_and(|selector| selector.matches(Some(&labels)))
        });
        for pointer in &pointers {
            if let Some(selector) = object.pointer_mut(pointer) {
                let others = json!({"key": STANDBY_LABEL, "operator": "NotIn", "values": [name]});
                push(selector, "matchExpressions", others);
            }
        }
        if !pointers.is_empty() {
            let is_workload = tree::is_workload(object);
            let what = if is_workload { "its affinity and spread rules leave" } else { "leaves" };
            summary.push(format!("{}: {what} out the standby's pods", title(object)));
        }
    }
    Ok(summary)
}

/// Removes the standby exclusions from `object`'s selectors, for each Service name that `is_wanted`
/// accepts. Returns whether anything changed.
pub(super) fn restore(object: &mut Value, is_wanted: impl Fn(&str) -> bool) -> bool {
    let mut changed = false;
    for pointer in selectors(object) {
        if let Some(selector) = object.pointer_mut(&pointer) {
            let before = selector.clone();
            remove_items(selector, "matchExpressions", |test| {
                test["key"] == STANDBY_LABEL
                    && test["operator"] == "NotIn"
                    && is_wanted(text(&test["values"][0]))
            });
            changed |= *selector != before;
        }
    }
    changed
}

/// JSON Pointers to the selectors in `object` that count pods or scrape them.
fn selectors(object: &Value) -> Vec<String> {
    let mut pointers = Vec::new();
    let mut each = |path: &str, selector: &str| {
        let path = format!("/spec/template/spec/{path}");
        let count = object.pointer(&path).map_or(0, |terms| list(terms).len());
        pointers.extend((0..count).map(|index| format!("{path}/{index}/{selector}")));
    };
    match text(&object["kind"]) {
        "PodDisruptionBudget" | "PodMonitor" => pointers.push("/spec/selector".into()),
        kind if WORKLOADS.contains(&kind) => {
            each("topologySpreadConstraints", "labelSelector");
            for affinity in ["affinity/podAffinity", "affinity/podAntiAffinity"] {
                let terms = |how| format!("{affinity}/{how}DuringSchedulingIgnoredDuringExecution");
                each(&terms("required"), "labelSelector");
                each(&terms("preferred"), "podAffinityTerm/labelSelector");
            }
        }
        _ => {}
    }
    pointers.retain(|pointer| object.pointer(pointer).is_some_and(Value::is_object));
    pointers
}

/// Makes a Service target its other ports by name. A numeric `targetPort` would also send traffic
/// to the standby's pods, where nothing listens on it.
fn retarget(
    stream: &mut Stream,
    index: usize,
    (target, workloads): (&Target, &[usize]),
    reference: &str,
    summary: &mut Vec<String>,
) -> Result<(), String> {
    let service = stream.objects[index].clone();
    let (title, mut records) = (title(&service), Vec::new());
    for (place, port) in list(&service["spec"]["ports"]).iter().enumerate() {
        let protocol = ports::protocol(port);
        let is_webhook = |number: &u64| (*number, protocol) == (target.port.into(), "TCP");
        let Some(number) = target_port(port).as_u64().filter(|it| !is_webhook(it)) else {
            continue;
        };
        let workload = &mut stream.objects[target.workload];
        let name = match ports::name_of(pod(workload), number, protocol) {
            Some(name) => name.to_owned(),
            None => {
                let name = format!("{}-{number}", protocol.to_lowercase());
                let pod = tree::slot(workload, &["spec", "template", "spec"]);
                let named = ports::name(pod, number, protocol, &name);
                tree::extend_mark(workload, reference, "namedPorts", vec![named]);
                name
            }
        };
        let mut others = workloads.iter().map(|it| &stream.objects[*it]);
        if let Some(other) = others.find(|other| {
            selects(&service, other) && ports::name_of(pod(other), number, protocol) != Some(&name)
        }) {
            return Err(format!(
                "{title} targets port {number} by number, which would lead to the standby, and also selects {}; give the port one name in both workloads",
                tree::title(other)
            ));
        }
        tree::set_or_remove(
            &mut stream.objects[index]["spec"]["ports"][place],
            "targetPort",
            &json!(name),
        );
        records.push(
            json!({"port": port["port"], "protocol": protocol, "targetPort": port["targetPort"], "to": name}),
        );
        summary.push(format!(
            "{title}: port {} now targets the name {name}, which the standby's pods lack",
            port["port"]
        ));
    }
    if !records.is_empty() {
        if tree::record(&service).is_some_and(|record| record["service"] != reference) {
            return Err(format!(
                "{title} was changed for another webhook; make it target its ports by name"
            ));
        }
        tree::extend_mark(&mut stream.objects[index], reference, "otherPorts", records);
    }
    if service["spec"]["clusterIP"] == "None" {
        summary.push(format!(
            "{title}: warning: it is headless, so its DNS name will list the standby's pods too"
        ));
    }
    Ok(())
}

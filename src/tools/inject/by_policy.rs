//! Has the apiserver make an injection's changes, so that they outlast the owner's upgrades.
//!
//! Each object that the injection changed gets a MutatingAdmissionPolicy, and a workload's is for its
//! pods. A policy never fails a write: a pod that it no longer fits is created as it is.

use serde_json::{Value, json};

use super::cel::{self, Location, Mutation};
use super::discover::{self, Target};
use super::names::{NAME, STANDBY_LABEL};
use super::ports;
use super::tree::{self, each_mut, list, pod, push, text};
use crate::config::Config;

pub(crate) const KINDS: [&str; 2] = ["MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"];

/// The sidecar works without these parts of a pod's change, so each is made by itself.
const OPTIONAL: [&str; 4] = ["/metadata", "/spec/affinity", "/spec/topology", "/spec/termination"];

pub(super) struct Policies<'a> {
    pub(super) version: &'a str,
    pub(super) namespace: &'a str,
    /// The objects without the injection, and with it.
    pub(super) before: &'a [Value],
    pub(super) after: &'a [Value],
    pub(super) target: &'a Target,
    pub(super) config: &'a Config,
    pub(super) secret: &'a str,
}

impl Policies<'_> {
    pub(super) fn objects(&self) -> Vec<Value> {
        self.changed().flat_map(|(index, old, new)| self.for_object(index, old, new)).collect()
    }

    fn changed(&self) -> impl Iterator<Item = (usize, &Value, &Value)> {
        let pairs = self.before.iter().zip(self.after).enumerate();
        pairs.filter(|(_, (old, new))| old != new).map(|(index, (old, new))| (index, old, new))
    }

    fn for_object(&self, index: usize, old: &Value, new: &Value) -> [Value; 2] {
        let (kind, name) = (text(&old["kind"]).to_lowercase(), tree::name(old));
        let namespace = Some(tree::namespace(old)).filter(|it| !it.is_empty());
        let namespace = namespace.unwrap_or(self.namespace);
        let mut spec = json!({
            "failurePolicy": "Ignore", "reinvocationPolicy": "Never",
            "matchConstraints": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}},
        });
        let (rule, mutations) = if tree::is_workload(old) {
            let mut selector = old["spec"]["selector"].clone();
            let not_standby = json!({"key": STANDBY_LABEL, "operator": "DoesNotExist"});
            push(&mut selector, "matchExpressions", not_standby);
            spec["matchConstraints"]["objectSelector"] = selector;
            let rule = json!({"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]});
            (rule, self.for_pods(index, old, new))
        } else {
            let (group, version) = tree::group_and_version(old);
            let rule = json!({
                "operations": ["CREATE", "UPDATE"], "apiGroups": [group], "apiVersions": [version],
                "resources": [tree::resource(old)], "resourceNames": [name],
            });
            let differences = cel::differences(&with_targets(old), &with_targets(new));
            // Pods with other labels would get neither the sidecar nor the port names.
            let labels = if kind == "service" { old["spec"]["selector"].as_object() } else { None };
            let selects = |(key, value)| {
                Location::root().at("spec").at("selector").at(String::as_str(key)).is(value)
            };
            let guarded = |(_, mut mutation): (_, Mutation)| {
                mutation.conditions.extend(labels.into_iter().flatten().map(selects));
                mutation
            };
            (rule, differences.into_iter().map(guarded).collect())
        };
        spec["matchConstraints"]["resourceRules"] = json!([rule]);
        spec["mutations"] = mutations.iter().map(Mutation::to_json).collect();
        let (name, api_version) = (
            format!("failopen.{namespace}.{kind}.{name}"),
            format!("admissionregistration.k8s.io/{}", self.version),
        );
        [(KINDS[0], spec), (KINDS[1], json!({"policyName": name}))].map(|(kind, spec)| {
            json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
        })
    }

    fn for_pods(&self, index: usize, old: &Value, new: &Value) -> Vec<Mutation> {
        let [from, to] = [old, new].map(|it| &it["spec"]["template"]);
        let (mut sidecar, mut mutations) = (Mutation::default(), Vec::new());
        for (path, mutation) in cel::differences(from, to) {
            match OPTIONAL.iter().any(|it| path.starts_with(it)) {
                true => mutations.push(mutation),
                false => sidecar.join(mutation),
            }
        }
        if index == self.target.workload {
            self.require_the_same_webhook(&mut sidecar, pod(old));
            mutations.insert(0, sidecar);
            mutations.extend(self.port_names());
        }
        mutations
    }

    /// If any of this changes, the proxy might never turn ready, and would keep the pod from serving.
    fn require_the_same_webhook(&self, sidecar: &mut Mutation, pod: &Value) {
        let (spec, was) = (Location::root().at("spec"), &pod["containers"][self.target.container]);
        let container = sidecar.entry(&spec.at("containers"), self.target.container, was);
        let (listen, admin) = (self.config.listen.port, self.config.admin.port);
        let has_our_port =
            format!("e.?ports.orValue([]).exists(p, p.containerPort in [{listen}, {admin}])");
        let conditions = &mut sidecar.conditions;
        conditions.extend([
            format!("!{}", spec.at("initContainers").has(&format!("e.name == '{NAME}'"))),
            format!(
                "!{}",
                spec.at("containers").has(&format!("e.name == '{NAME}' || {has_our_port}"))
            ),
            spec.at("serviceAccountName").is(&json!(discover::account_name(pod))),
            format!(
                "{}.orValue(false) == {}",
                spec.at("hostNetwork").value,
                pod["hostNetwork"] == true
            ),
        ]);
        let (port, probe) = (self.target.port.to_string(), &was["readinessProbe"]);
        for key in ["command", "args"] {
            let names_one =
                |word: &&Value| text(word).contains(&port) || text(word).contains(self.secret);
            let words = list(&was[key]).iter().filter(names_one);
            conditions.extend(words.map(|word| container.at(key).has(&format!("e == {word}"))));
        }
        if list(&pod["volumes"]).iter().any(|it| it["secret"]["secretName"] == self.secret) {
            let is_it = format!("e.?secret.?secretName.orValue('') == {}", json!(self.secret));
            conditions.push(spec.at("volumes").has(&is_it));
        }
        let is_probed =
            |name: &Value| ["httpGet", "tcpSocket"].iter().any(|it| probe[it]["port"] == *name);
        for port in list(&was["ports"]) {
            let (number, name) = (&port["containerPort"], json!(text(&port["name"])));
            if *number == self.target.port || is_probed(&name) {
                let is_it = format!("e.containerPort == {number} && e.?name.orValue('') == {name}");
                conditions.push(container.at("ports").has(&is_it));
            }
        }
        let copied: &[&str] =
            if self.config.upstream.readiness.is_some() { &["httpGet", "tcpSocket"] } else { &[] };
        for &kind in copied {
            let keys =
                ["port", "path", "scheme"].into_iter().filter(|key| !probe[kind][key].is_null());
            conditions.extend(
                keys.map(|key| {
                    container.at("readinessProbe").at(kind).at(key).is(&probe[kind][key])
                }),
            );
        }
    }

    /// A Service now targets these names in place of numbers. A pod that has not got the sidecar gets
    /// the names all the same, or it would be left out.
    fn port_names(&self) -> Vec<Mutation> {
        let mut mutations = Vec::new();
        for (_, old, new) in self.changed().filter(|(_, old, _)| old["kind"] == "Service") {
            let ports = list(&old["spec"]["ports"]).iter().zip(list(&new["spec"]["ports"]));
            for (old, new) in ports.filter(|(old, new)| old != new) {
                let (mut mutation, name) = (Mutation::default(), &new["targetPort"]);
                let containers = Location::root().at("spec").at("containers");
                let has_it =
                    format!("e.?ports.orValue([]).exists(p, p.?name.orValue('') == {name})");
                mutation.conditions.push(format!("!{}", containers.has(&has_it)));
                let first = mutation.entry(&containers, 0, &Value::Null);
                let port = json!({"name": name, "containerPort": tree::target_port(old), "protocol": ports::protocol(old)});
                mutation.add(&first.at("ports"), "ports", &json!([port]));
                mutations.push(mutation);
            }
        }
        mutations
    }
}

/// As the policy will see a Service: with each `targetPort` filled in.
fn with_targets(object: &Value) -> Value {
    let mut object = object.clone();
    for port in each_mut(&mut object, "/spec/ports").filter(|port| port.is_object()) {
        port["targetPort"] = tree::target_port(port).clone();
    }
    object
}

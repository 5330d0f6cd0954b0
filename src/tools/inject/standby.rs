//! The objects of a standby. `deploy/standby` must say the same; a test compares them.
//!
//! Its pods have all the labels of the webhook's, so that each NetworkPolicy that lets the
//! apiserver call the webhook, and each exemption from a webhook or a mesh, holds for them too.

use serde_json::{Value, json};

use super::names::STANDBY_LABEL;
use super::rbac::{self, metadata};
use super::stream::Stream;
use super::tree::{self, pod, push, set_or_remove, slot};
use super::{discover, listen, marking, policies, sidecar};
use crate::cluster::pods::STANDBY_HOSTNAME;
use crate::config::Config;
use crate::tools::Error;

pub(super) struct Standby<'a> {
    /// That of its objects.
    pub(super) name: String,
    /// Those that only its pods have.
    pub(super) labels: Value,
    pub(super) replicas: u8,
    /// It may mark pods on lost nodes.
    pub(super) marks: bool,
    pub(super) service: &'a Value,
    /// The webhook's workload, before the injection.
    pub(super) workload: &'a Value,
    /// The port name that the Service targets.
    pub(super) port_name: &'a str,
    pub(super) proxy: &'a sidecar::Proxy<'a>,
    /// The configuration as it applies with `serve --standby`.
    pub(super) config: Config,
}

impl Standby<'_> {
    /// The standby's objects, in the order in which to apply them. `namespace` is needed for RBAC.
    pub(super) fn objects(
        &self,
        stream: &Stream,
        namespace: Option<&str>,
    ) -> Result<Vec<Value>, Error> {
        let (mut deployment, theirs) =
            (self.deployment(), discover::account(stream, self.workload));
        for secret in
            self.proxy.missing_pull_secrets(&pod(self.workload)["imagePullSecrets"], theirs)
        {
            push(slot(&mut deployment, &["spec", "template", "spec"]), "imagePullSecrets", secret);
        }
        let mut account = self.object("v1", "ServiceAccount", Value::Null);
        if let Some(theirs) = theirs {
            set_or_remove(&mut account, "imagePullSecrets", &theirs["imagePullSecrets"]);
        }
        let (mut objects, mut grants) = (vec![account], rbac::grants(&self.config));
        if self.marks
            && let Some(namespace) = namespace
        {
            objects.extend(marking::confinement(namespace, &self.name, self.service));
            grants.extend(marking::grants());
        }
        objects.extend(rbac::objects(&grants, &self.name, namespace, pod(&deployment))?);
        objects.extend(policies::objects(
            stream,
            (self.service, self.workload),
            (&self.name, self.config.listen.port),
            Some(self.selector()),
        ));
        let budget = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": self.selector()});
        objects.extend([self.object("policy/v1", "PodDisruptionBudget", budget), deployment]);
        Ok(objects)
    }

    fn selector(&self) -> Value {
        json!({"matchLabels": self.labels})
    }

    fn object(&self, api_version: &str, kind: &str, spec: Value) -> Value {
        let metadata = metadata(&self.name, tree::namespace(self.workload));
        let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        set_or_remove(&mut object, "spec", &spec);
        object
    }

    fn deployment(&self) -> Value {
        let theirs = &self.workload["spec"]["template"]["metadata"];
        let mut metadata = json!({"labels": theirs["labels"]});
        json_patch::merge(&mut metadata["labels"], &self.labels);
        for (key, value) in theirs["annotations"].as_object().into_iter().flatten() {
            if ["istio.io/", "linkerd.io/", "consul.hashicorp.com/", "kuma.io/"]
                .iter()
                .any(|mesh| key.contains(mesh))
            {
                *slot(&mut metadata, &["annotations", key]) = value.clone();
            }
        }
        let spec = json!({
            "replicas": self.replicas,
            "strategy": {"rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
            "selector": self.selector(),
            "template": {"metadata": metadata, "spec": self.pod()},
        });
        self.object("apps/v1", "Deployment", spec)
    }

    fn pod(&self) -> Value {
        let (config, theirs, service) =
            (&self.config, pod(self.workload), tree::name(self.service));
        let mut container = self.proxy.container(config, false, theirs);
        push(&mut container, "args", json!("--standby"));
        push(&mut container, "args", json!(service));
        push(
            &mut container,
            "ports",
            json!({"name": self.port_name, "containerPort": config.listen.port}),
        );
        container["readinessProbe"]["periodSeconds"] = json!(1);
        let spread = ["topology.kubernetes.io/zone", "kubernetes.io/hostname"].map(|key| {
            json!({
                "topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway",
                "matchLabelKeys": ["pod-template-hash"], "labelSelector": self.selector(),
            })
        });
        let mut pod = json!({
            "hostname": STANDBY_HOSTNAME,
            "subdomain": service,
            "serviceAccountName": self.name,
            "terminationGracePeriodSeconds": sidecar::grace_period(config),
            "topologySpreadConstraints": spread,
            "containers": [container],
            "volumes": self.proxy.volumes(config),
        });
        for key in [
            "tolerations",
            "nodeSelector",
            "imagePullSecrets",
            "priorityClassName",
            "securityContext",
        ] {
            set_or_remove(&mut pod, key, &theirs[key]);
        }
        // So that what takes the webhook's pods down leaves a standby.
        let not_standby = json!([{"key": STANDBY_LABEL, "operator": "DoesNotExist"}]);
        let webhooks = json!({"matchLabels": self.service["spec"]["selector"], "matchExpressions": not_standby});
        let apart = [("kubernetes.io/hostname", 100), ("topology.kubernetes.io/zone", 50)].map(|(key, weight)| {
            json!({"weight": weight, "podAffinityTerm": {"topologyKey": key, "labelSelector": webhooks}})
        });
        pod["affinity"] =
            json!({"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}});
        set_or_remove(&mut pod["affinity"], "nodeAffinity", &theirs["affinity"]["nodeAffinity"]);
        listen::permit(&mut pod, config.listen.port);
        pod
    }
}

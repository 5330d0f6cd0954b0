//! The sidecar's changes to the webhook's workload, Service and NetworkPolicies.

use serde_json::{Value, json};

use super::args::Args;
use super::discover::Target;
use super::names::{DIRECT_PORT, NAME};
use super::tree::{self, each_mut, list, pod, push, set_mark, slot, text, title};
use super::{listen, mesh, rbac, sidecar};
use crate::config::Config;
use crate::tools::Error;

pub(super) struct Injection<'a> {
    pub(super) args: &'a Args,
    pub(super) service: &'a str,
    pub(super) target: &'a Target,
    pub(super) config: &'a Config,
    pub(super) summary: Vec<String>,
}

impl Injection<'_> {
    /// The port name that the Service targets. It resolves to the webhook in old pods and to the
    /// proxy in new ones.
    pub(super) fn port_name(&self) -> &str {
        self.target.port_name.as_deref().unwrap_or(NAME)
    }

    pub(super) fn change_workload(
        &mut self,
        workload: &mut Value,
        proxy: &sidecar::Proxy,
        account: Option<&Value>,
    ) -> Result<(), Error> {
        let (title, config, native) = (title(workload), self.config, !self.args.no_native_sidecar);
        if ["containers", "initContainers"]
            .iter()
            .flat_map(|key| list(&pod(workload)[key]))
            .any(|c| c["name"] == NAME)
        {
            return Err(format!("{title} already has a container named {NAME}, and a pod takes one proxy. If that proxy serves another webhook in the pod, put the chart in front of this one (the failopen Helm chart, docs/more.md); otherwise remove that container first").into());
        }
        let exempted = mesh::exempt(
            slot(workload, &["spec", "template"]),
            self.target.port,
            config.listen.port,
        );
        let pod = slot(workload, &["spec", "template", "spec"]);
        let webhook = &mut pod["containers"][self.target.container];
        let (container, hook) =
            (text(&webhook["name"]).to_owned(), webhook["lifecycle"]["preStop"].clone());
        let mut record = json!({"container": container, "portName": self.port_name(), "flags": self.args.given_flags()});
        let mut changes = vec![format!(
            "added the {} on port {} (admin {}), with the pair from Secret/{}",
            if native { "native sidecar" } else { "container" },
            config.listen.port,
            config.admin.port,
            config.tls.secret.as_ref().map_or(&proxy.certificate.secret, |secret| &secret.name),
        )];

        // Before Kubernetes 1.33, a Service cannot resolve a port name that a native sidecar
        // declares. So the proxy's port is declared on the webhook's container, which works because
        // a pod's containers share one network namespace.
        tree::rename_port(webhook, self.port_name(), DIRECT_PORT);
        push(
            webhook,
            "ports",
            json!({"name": self.port_name(), "containerPort": config.listen.port}),
        );
        changes.push(format!(
            "the port name {} now leads to the proxy; the webhook stays on {}",
            self.port_name(),
            self.target.port
        ));

        if hook.is_null() || self.args.replace_prestop {
            *slot(webhook, &["lifecycle", "preStop"]) =
                json!({"httpGet": {"path": "/drained", "port": config.admin.port}});
            changes.push(format!(
                "container {container} waits for the drain in its preStop hook{}",
                if hook.is_null() { "" } else { ", replacing its own" }
            ));
            record["preStop"] = hook;
        } else if self.args.keep_prestop {
            changes.push(format!("warning: container {container} keeps its preStop hook, which must last {} or calls can be lost", config.shutdown.timeout));
        } else {
            return Err(format!("container {container} of {title} has a preStop hook; choose --replace-prestop if it only sleeps, and otherwise --keep-prestop").into());
        }

        let (grace, needed) =
            (pod["terminationGracePeriodSeconds"].clone(), sidecar::grace_period(config));
        if grace.as_u64().unwrap_or(30) < needed {
            pod["terminationGracePeriodSeconds"] = json!(needed);
            changes.push(format!("raised the grace period to {needed} s"));
            record["grace"] = grace;
        }
        let had_context = !pod["securityContext"].is_null();
        if let Some(sysctl) = listen::permit(pod, config.listen.port) {
            changes.push(format!(
                "set the sysctl {}, which is a safe one, for that port",
                text(&sysctl["name"])
            ));
            record["sysctl"] = json!({"added": sysctl, "hadContext": had_context});
        }
        for (key, entries) in [
            ("meshPorts", exempted),
            ("pullSecrets", proxy.missing_pull_secrets(&pod["imagePullSecrets"], account)),
        ] {
            if !entries.is_empty() {
                record[key] = entries.into();
            }
        }
        for entry in list(&record["meshPorts"]) {
            changes.push(format!(
                "{} now lists port {} too",
                text(&entry["key"]),
                config.listen.port
            ));
        }
        list(&record["pullSecrets"])
            .iter()
            .for_each(|it| push(pod, "imagePullSecrets", it.clone()));
        let (mut sidecar, mut volumes) =
            (proxy.container(config, native, pod), proxy.volumes(config));
        let key = "automountServiceAccountToken";
        let has_token = pod[key].as_bool().or(account.and_then(|it| it[key].as_bool()));
        // Under a policy, a later version of the pod may mount none.
        let may_lack_token = has_token == Some(false) || self.args.policy.is_some();
        if may_lack_token && !rbac::grants(config).is_empty() {
            let [volume, mount] = sidecar::token();
            volumes.push(volume);
            push(&mut sidecar, "volumeMounts", mount);
            changes.push("the proxy gets an API token of its own".into());
        }
        push(pod, if native { "initContainers" } else { "containers" }, sidecar);
        volumes.into_iter().for_each(|volume| push(pod, "volumes", volume));
        set_mark(workload, self.service, record);
        self.summary.extend(changes.iter().map(|change| format!("{title}: {change}")));
        Ok(())
    }

    pub(super) fn change_service(&mut self, service: &mut Value) {
        let (title, port_name) = (title(service), self.port_name().to_owned());
        let port = &mut service["spec"]["ports"][self.target.service_port];
        if port["targetPort"] == port_name {
            return self.summary.push(format!(
                "{title}: unchanged; its port name leads to old and new pods alike"
            ));
        }
        let record =
            json!({"port": port["port"], "targetPort": port["targetPort"], "to": port_name});
        port["targetPort"] = json!(port_name);
        set_mark(service, self.service, record);
        self.summary.push(match self.target.port_name {
            Some(_) => format!("{title}: now targets the port name {port_name}, which old and new pods both have"),
            None => format!("{title}: now targets the port name {port_name}; the running pods give port {} no name", self.target.port),
        });
    }

    /// Adds the proxy's port to each ingress rule that admits the webhook's port by number. A rule
    /// that uses the port's name needs no change, since the name moves to the proxy.
    pub(super) fn extend_policy(&mut self, policy: &mut Value) {
        let (listen, mut extended) = (self.config.listen.port, false);
        let admits = |rule: &Value, port: u16| {
            list(&rule["ports"])
                .iter()
                .filter(|entry| matches!(text(&entry["protocol"]), "" | "TCP"))
                .any(|entry| {
                    entry["port"].as_u64().is_some_and(|first| {
                        (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&port.into())
                    })
                })
        };
        for rule in each_mut(policy, "/spec/ingress")
            .filter(|rule| admits(rule, self.target.port) && !admits(rule, listen))
        {
            push(rule, "ports", json!({"protocol": "TCP", "port": listen}));
            extended = true;
        }
        if extended {
            set_mark(policy, self.service, json!({"port": listen}));
            self.summary.push(format!("{}: also admits port {listen}", title(policy)));
        }
    }
}

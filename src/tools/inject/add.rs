//! Adds the sidecar, and changes what must change around it.

use serde_json::{Value, json};

use super::discover::{self, Certificate, Target};
use super::stream::Stream;
use super::tree::{self, WORKLOADS, each_mut, list, pod, push, set_mark, slot, text, title};
use super::{Args, DIRECT_PORT, NAME, rbac, remove, settings, sidecar};
use crate::config::{Config, KEY};
use crate::text::counted;
use crate::tools::Error;

/// For the webhook's own shutdown, which starts when the drain ends.
const GRACE_AFTER_DRAIN: u64 = 10;

struct Injection<'a> {
    args: &'a Args,
    service: String,
    target: Target,
    config: Config,
    summary: Vec<String>,
}

pub(super) fn sidecar(stream: &mut Stream, args: &Args) -> Result<Vec<String>, Error> {
    let service_index = discover::service(stream, args)?;
    let reference = discover::reference(&stream.objects[service_index]);
    let injected: Vec<usize> = stream
        .of_kind(&WORKLOADS)
        .into_iter()
        .filter(|index| remove::is_marked(&stream.objects[*index], &reference))
        .collect();
    let mut args = args.clone();
    if let Some(workload) = injected.first().map(|index| &mut stream.objects[*index]) {
        args = args.over(&tree::record(workload).unwrap_or_default()["flags"]);
        args.image = set_image(workload, args.image);
        // The ConfigMap may have been edited since, and those rules must not be lost.
        if args.config.is_none() {
            return Ok(vec![format!(
                "{}: already has the sidecar; only --image and --config change it (or --remove first)",
                title(workload)
            )]);
        }
    }
    let (args, before) = (&args, stream.objects.clone());
    remove::all(stream, Some(&reference))?;

    let service = stream.objects[service_index].clone();
    let target = discover::target(stream, &service, args)?;
    let workload = stream.objects[target.workload].clone();
    let certificate = discover::certificate(stream, &target, &service, args)?;
    let (config, config_text) = settings::for_pod(pod(&workload), target.port, &certificate, args)?;
    let image = args
        .image
        .as_ref()
        .ok_or("no image is published, so build one (docs/install.md) and name it with --image")?;
    let config_map = format!("{}-failopen", tree::name(&workload));

    let mut injection = Injection { args, service: reference, target, config, summary: Vec::new() };
    injection.change_workload(
        &mut stream.objects[injection.target.workload],
        image,
        &config_map,
        &certificate,
    )?;
    injection.change_service(&mut stream.objects[service_index]);
    for policy in discover::network_policies(stream, &workload) {
        injection.extend_policy(&mut stream.objects[policy]);
    }
    let mut added = vec![
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": rbac::metadata(&config_map, tree::namespace(&workload)), "data": {KEY: config_text}}),
    ];
    let called_in = discover::webhooks(stream, &service)
        .find_map(|webhook| webhook["clientConfig"]["service"]["namespace"].as_str());
    let namespace = Some(tree::namespace(&workload))
        .filter(|name| !name.is_empty())
        .or(args.namespace.as_deref())
        .or(called_in);
    let grants = rbac::grants(&injection.config);
    if args.rbac {
        added.extend(rbac::objects(&grants, &config_map, namespace, pod(&workload))?);
    }
    injection.advise(stream, &service, &workload, !grants.is_empty());
    for mut object in added {
        set_mark(&mut object, &injection.service, json!({"added": true}));
        let same = |other: &Value| {
            title(other) == title(&object) && tree::namespace(other) == tree::namespace(&object)
        };
        if stream.objects.iter().any(same) {
            return Err(format!(
                "{} is already in the stream; rename it, and pass its content with --config",
                title(&object)
            )
            .into());
        }
        let earlier = before.iter().position(same);
        let rules = counted(injection.config.rules.len(), "rule");
        let done = match (earlier, object["kind"] == "ConfigMap") {
            (None, false) => "added".into(),
            (None, true) => format!("added, with {rules}"),
            (Some(_), false) => "replaced".into(),
            (Some(_), true) => format!("replaced whole; it now has {rules}"),
        };
        injection.summary.insert(0, format!("{}: {done}", title(&object)));
        match earlier {
            Some(place) => stream.objects[place] = object,
            None => stream.objects.push(object),
        }
    }
    Ok(injection.summary)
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

impl Injection<'_> {
    /// The name that leads to the webhook in old pods and to the proxy in new ones.
    fn port_name(&self) -> &str {
        self.target.port_name.as_deref().unwrap_or(NAME)
    }

    fn change_workload(
        &mut self,
        workload: &mut Value,
        image: &str,
        config_map: &str,
        certificate: &Certificate,
    ) -> Result<(), Error> {
        let (title, config, native) = (title(workload), &self.config, !self.args.no_native_sidecar);
        if ["containers", "initContainers"]
            .iter()
            .flat_map(|key| list(&pod(workload)[key]))
            .any(|c| c["name"] == NAME)
        {
            return Err(format!("{title} already has a container named {NAME} that is not for this Service; remove it first").into());
        }
        let pod = slot(workload, &["spec", "template", "spec"]);
        let webhook = &mut pod["containers"][self.target.container];
        let (container, hook) =
            (text(&webhook["name"]).to_owned(), webhook["lifecycle"]["preStop"].clone());
        let mut record = json!({"container": container, "portName": self.port_name(), "flags": self.args.choices()});
        let mut changes = vec![format!(
            "added the {} on port {} (admin {}), with the pair from Secret/{}",
            if native { "native sidecar" } else { "container" },
            config.listen.port,
            config.admin.port,
            config.tls.secret.as_ref().map_or(&certificate.secret, |secret| &secret.name),
        )];

        // Before 1.33 a Service does not find a port name on a native sidecar, so the name stays on
        // this container. A pod's containers share their ports.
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
            return Err(format!("container {container} of {title} has a preStop hook; choose --replace-prestop (right for a sleep) or --keep-prestop").into());
        }

        let (grace, needed) = (
            pod["terminationGracePeriodSeconds"].clone(),
            config.shutdown.timeout.0.as_secs() + GRACE_AFTER_DRAIN,
        );
        if grace.as_u64().unwrap_or(30) < needed {
            pod["terminationGracePeriodSeconds"] = json!(needed);
            changes.push(format!("raised the grace period to {needed} s"));
            record["grace"] = grace;
        }
        let sidecar = sidecar::container(config, image, native, pod);
        push(pod, if native { "initContainers" } else { "containers" }, sidecar);
        sidecar::volumes(config, config_map, certificate)
            .into_iter()
            .for_each(|volume| push(pod, "volumes", volume));
        set_mark(workload, &self.service, record);
        self.summary.extend(changes.iter().map(|change| format!("{title}: {change}")));
        Ok(())
    }

    fn change_service(&mut self, service: &mut Value) {
        let (title, port_name) = (title(service), self.port_name().to_owned());
        let port = &mut service["spec"]["ports"][self.target.service_port];
        if port["targetPort"] == port_name {
            return self.summary.push(format!(
                "{title}: unchanged; its port name leads to old and new pods alike"
            ));
        }
        let record = json!({"port": port["port"], "targetPort": port["targetPort"]});
        port["targetPort"] = json!(port_name);
        set_mark(service, &self.service, record);
        self.summary.push(match self.target.port_name {
            Some(_) => format!("{title}: now targets the port name {port_name}, which old and new pods both have"),
            None => format!(
                "{title}: warning: the running pods give port {} no name, so they leave the Service before the first new pod is ready. \
                 To lose no call, first roll out a name for that port, then inject",
                self.target.port
            ),
        });
    }

    /// Whoever may reach the webhook's port by number may reach the proxy's. A name follows by itself.
    fn extend_policy(&mut self, policy: &mut Value) {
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
            set_mark(policy, &self.service, json!({"port": listen}));
            self.summary.push(format!("{}: also admits port {listen}", title(policy)));
        }
    }

    fn advise(&mut self, stream: &Stream, service: &Value, workload: &Value, needs_api: bool) {
        let (pod, (listen, admin)) =
            (pod(workload), (self.config.listen.port, self.config.admin.port));
        let ignoring = discover::webhooks(stream, service)
            .filter(|webhook| webhook["failurePolicy"] == "Ignore");
        let ignoring =
            ignoring.map(|webhook| text(&webhook["name"])).collect::<Vec<_>>().join(", ");
        let others = self.target.others.join(", ");
        let advice = [
            (!ignoring.is_empty(), format!("warning: failurePolicy is Ignore for {ignoring}, which admits whatever the proxy defers; set Fail and write rules")),
            (!others.is_empty(), format!("warning: the Service also selects {others}, whose pods get no proxy")),
            (needs_api && !self.args.rbac, "warning: the configuration reads the API; add --rbac unless the pod may already".into()),
            (needs_api && pod["automountServiceAccountToken"] == false, "warning: the configuration reads the API, but automountServiceAccountToken is false".into()),
            (pod["hostNetwork"] == true, format!("warning: with hostNetwork, ports {listen} and {admin} must be free on each node, and any process there can start a drain")),
            (true, format!("note: a firewall between the control plane and the nodes must admit port {listen}")),
        ];
        self.summary
            .extend(advice.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| line));
    }
}

//! The checks on one webhook. Each finding says how to fix it.

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook as Webhook;
use k8s_openapi::api::core::v1::LifecycleHandler;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::backend::Backend;
use super::examination::Examination;
use super::member::{Member, Proxy};
use crate::admission::Review;
use crate::config::Config;
use crate::tools::pod::{Container, containers};
use crate::tools::route::Finding;
use crate::tools::webhook::{has_conditions, is_called_for};

impl Examination {
    /// There is no `backend` for a webhook that is called by URL.
    pub(super) fn run(
        &mut self,
        webhook: &Webhook,
        mutating: bool,
        backend: Option<&Result<Backend, String>>,
    ) {
        let ignores = webhook.failure_policy.as_deref() == Some("Ignore");
        if ignores {
            let problem = "failurePolicy is Ignore, so a call that fails or is deferred admits the request silently";
            self.add_finding(
                "failure-policy",
                problem,
                "set failurePolicy: Fail, and allow only what a failopen rule names",
            );
        }
        let backend = match backend {
            None => {
                return self
                    .unchecked
                    .push("it is called by URL, so its pods and certificate are not known".into());
            }
            Some(Err(error)) => return self.unchecked.push(error.clone()),
            Some(Ok(backend)) => backend,
        };
        let judgement = backend.route.judge(webhook);
        self.findings.extend(judgement.findings);
        self.unchecked.extend(judgement.unchecked);
        let Some(target) = backend.route.target() else { return };
        self.check_certificate(webhook, &backend.certificates);
        self.check_rollout(&backend.rollout);
        self.check_outage_coverage(
            &backend.members,
            &backend.unready_proxies,
            backend.neighbours.as_ref(),
        );
        for pod in backend.route.pods.iter().filter(|pod| pod.status.is_on_a_lost_node()) {
            let problem = format!(
                "pod {} is out of the Service, since its node is lost",
                pod.metadata.name.as_deref().unwrap_or_default()
            );
            self.add_finding(
                "lost-node",
                problem,
                "bring the node back, or delete it so that the pod is replaced",
            );
        }
        match &backend.only_place {
            Ok(None) => {}
            Ok(Some(place)) => self.warn(
                "one-place",
                &format!("every pod behind the Service is in {place}, so its loss would leave nothing to answer"),
                "spread them, or restart the standby once there is room for it elsewhere",
            ),
            Err(why) => self.unchecked.push(format!("whether one node or zone has all of its pods: {why}")),
        }
        self.check_webhook_answers(&backend.failures, backend.probe.as_ref());
        for member in &backend.members {
            if !ignores {
                self.check_own_pods(webhook, backend, member);
            }
            let Some(proxy) = &member.proxy else {
                self.check_heartbeats(webhook, None);
                continue;
            };
            self.proxied = true;
            if proxy.is_edited {
                self.warn(
                    "edited-config",
                    "the proxy's ConfigMap was edited in the cluster, and the next `helm upgrade` or apply of inject's output will undo that",
                    "save its config.yaml to a file, and pass that to inject with --config",
                );
            }
            match &proxy.config {
                Err(why) => self.unchecked.push(format!("the proxy's configuration: {why}")),
                Ok(Err(problem)) => self.add_finding(
                    "config",
                    problem,
                    "fix the configuration: running proxies keep the last valid one, but a new pod will not start",
                ),
                Ok(Ok(config)) => {
                    self.check_route(backend, member, config, &target);
                    self.check_shutdown(member, proxy, config);
                    self.check_rules(webhook, mutating, config);
                }
            }
        }
    }

    pub(super) fn warn(&mut self, check: &'static str, problem: &str, fix: &str) {
        let warning = Finding { check, problem: problem.into(), fix: fix.into() };
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub(super) fn add_finding(
        &mut self,
        check: &'static str,
        problem: impl Into<String>,
        fix: impl Into<String>,
    ) {
        let finding = Finding { check, problem: problem.into(), fix: fix.into() };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    fn check_own_pods(&mut self, webhook: &Webhook, backend: &Backend, member: &Member) {
        let creation = Review::of_write("", "CREATE", "/pods", &backend.route.name);
        if !is_called_for(webhook, &creation.request, &backend.namespace_labels, &member.labels) {
            return;
        }
        if has_conditions(webhook) {
            return self
                .unchecked
                .push("whether it gates its own pods, which is up to its matchConditions".into());
        }
        let problem = format!(
            "the webhook must admit the pods behind Service {}, so once none is ready none can be created",
            backend.route.name
        );
        self.add_finding(
            "own-pods",
            problem,
            "exclude those pods with the webhook's namespaceSelector or objectSelector",
        );
    }

    fn check_route(
        &mut self,
        backend: &Backend,
        member: &Member,
        config: &Config,
        target: &IntOrString,
    ) {
        let ports =
            || containers(&member.spec).flat_map(|container| container.ports.iter().flatten());
        let reached = match target {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => ports()
                .find(|port| port.name.as_ref() == Some(name))
                .map(|port| port.container_port),
        };
        if reached != Some(config.listen.port.into()) {
            let reached = reached.map_or("no port".into(), |number| format!("port {number}"));
            let problem = format!(
                "Service {} leads to {reached}, but the proxy listens on {}",
                backend.route.name, config.listen.port
            );
            self.add_finding(
                "bypassed",
                problem,
                "point its targetPort at the name of the proxy's port; `failopen inject` does this",
            );
        }
    }

    fn check_shutdown(&mut self, member: &Member, proxy: &Proxy, config: &Config) {
        let (admin, timeout) = (config.admin.port, config.shutdown.timeout);
        let hook = |container: &Container| {
            container.lifecycle.clone().and_then(|lifecycle| lifecycle.pre_stop).unwrap_or_default()
        };
        let drains = hook(&proxy.container)
            .exec
            .and_then(|exec| exec.command)
            .is_some_and(|command| command.contains(&"drain".into()));
        if proxy.container.restart_policy.is_some() && !drains {
            let fix =
                format!("give it the preStop hook `failopen drain --admin 127.0.0.1:{admin}`");
            self.add_finding(
                "hooks",
                "the native sidecar does not start its drain until the webhook has exited",
                fix,
            );
        }
        let outlasts = |hook: LifecycleHandler| {
            hook.http_get.is_some_and(|get| {
                get.path.as_deref() == Some("/drained")
                    && get.port == IntOrString::Int(admin.into())
            }) || hook.sleep.is_some_and(|sleep| sleep.seconds >= timeout.0.as_secs() as i64)
        };
        if config.upstream.is_local() && !member.spec.containers.iter().map(hook).any(outlasts) {
            let fix = format!(
                "give its container the preStop hook httpGet: {{path: /drained, port: {admin}}}, with the port as a number"
            );
            self.add_finding(
                "hooks",
                "the webhook does not wait for the drain, so a rollout loses calls",
                fix,
            );
        }
        let grace = member.spec.termination_grace_period_seconds.unwrap_or(30);
        if grace <= timeout.0.as_secs() as i64 {
            let fix = format!("set terminationGracePeriodSeconds: {}", timeout.0.as_secs() + 10);
            self.add_finding(
                "grace-period",
                format!(
                    "the grace period of {grace} s does not outlast shutdown.timeout ({timeout})"
                ),
                fix,
            );
        }
    }
}

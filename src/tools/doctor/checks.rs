//! The checks on one webhook. Each finding says how to fix it.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhook as Webhook;
use k8s_openapi::api::core::v1::LifecycleHandler;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;

use super::backend::{Backend, Member, Proxy, containers};
use super::pod::Container;
use super::{Examination, Finding};
use crate::cluster::caller;
use crate::config::value::Span;
use crate::config::{self, Config};
use crate::policy::{Labels, deadline};

const EXPIRES_SOON: Duration = Duration::from_secs(7 * 24 * 3600);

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
            let problem = "failurePolicy is Ignore, so a call that fails or is deferred admits the request without a word";
            self.find(
                "failure-policy",
                problem,
                "set failurePolicy: Fail, and open only what a failopen rule names",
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
        let Some(target) = self.check_service(webhook, backend) else { return };
        self.check_certificate(webhook, backend);
        self.check_cover(backend);
        for member in &backend.members {
            if !ignores {
                self.check_own_pods(webhook, backend, member);
            }
            let Some(proxy) = &member.proxy else { continue };
            self.proxied = true;
            match &proxy.config {
                Err(why) => self.unchecked.push(format!("the proxy's configuration: {why}")),
                Ok(Err(problem)) => self.find(
                    "config",
                    problem,
                    "fix it: running proxies keep the last good one, but a new pod will not start",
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
        self.warnings.push(Finding { check, problem: problem.into(), fix: fix.into() });
    }

    pub(super) fn find(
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

    /// Returns the Service's `targetPort`.
    fn check_service(&mut self, webhook: &Webhook, backend: &Backend) -> Option<IntOrString> {
        let (name, port) =
            (&backend.name, webhook.client_config.service.as_ref()?.port.unwrap_or(443));
        let Some(spec) = backend.service.as_ref().and_then(|service| service.spec.as_ref()) else {
            self.find(
                "service",
                format!("Service {name} does not exist"),
                "install the webhook, or delete this configuration if it is left over",
            );
            return None;
        };
        if spec.external_name.is_some() {
            self.unchecked.push(format!(
                "Service {name} is an ExternalName, so its pods and certificate are not known"
            ));
            return None;
        }
        let Some(found) = spec.ports.iter().flatten().find(|found| found.port == port) else {
            self.find(
                "service",
                format!("Service {name} has no port {port}"),
                "make clientConfig.service.port one of the Service's ports",
            );
            return None;
        };
        if backend.ready == backend.ready_standbys {
            let but =
                if backend.ready > 0 { " but standbys, so only the rules answer" } else { "" };
            self.find(
                "endpoints",
                format!("Service {name} has no ready endpoints{but}"),
                "check its selector, and why its pods are absent or unready (kubectl describe pod)",
            );
        }
        Some(found.target_port.clone().unwrap_or(IntOrString::Int(port)))
    }

    fn check_certificate(&mut self, webhook: &Webhook, backend: &Backend) {
        let caller = caller(&webhook.client_config);
        if caller.trust.is_none() {
            self.find(
                "ca-bundle",
                "the caBundle is empty or is not PEM",
                "put the CA's certificate in it, or check the controller that injects it",
            );
        }
        let (Some(name), certificates) = (&caller.name, &backend.certificates) else { return };
        let best = certificates.iter().flatten().max_by_key(|(_, chain)| chain.names(name));
        let Some((secret, chain)) = best else {
            let why = certificates
                .as_ref()
                .err()
                .map_or("its pods mount no Secret with one", String::as_str);
            return self.unchecked.push(format!("the certificate: {why}"));
        };
        let (name_text, now) = (name.to_str(), Timestamp::now());
        if !chain.names(name) {
            self.find(
                "certificate-name",
                format!("the certificate in Secret {secret} is not for {name_text}"),
                format!("issue one with the subjectAltName DNS:{name_text}"),
            );
        }
        if chain.expires < now + EXPIRES_SOON {
            let verb = if chain.expires < now { "expired" } else { "expires" };
            self.find(
                "certificate-expiry",
                format!("the certificate in Secret {secret} {verb} at {}", chain.expires),
                "renew it, and check why that has not happened by itself",
            );
        }
        if chain.expires >= now && caller.trust.is_some_and(|trust| !trust.accepts(chain)) {
            let fix =
                "put the CA that signed it into the caBundle; tls.trustedBy bridges such a change";
            self.find(
                "ca-bundle",
                format!("the caBundle does not trust the certificate in Secret {secret}"),
                fix,
            );
        }
    }

    fn check_own_pods(&mut self, webhook: &Webhook, backend: &Backend, member: &Member) {
        let has = |list: &Option<Vec<String>>, wanted: &[&str]| {
            list.iter().flatten().any(|entry| entry == "*" || wanted.contains(&entry.as_str()))
        };
        let takes_pods = webhook.rules.iter().flatten().any(|rule| {
            has(&rule.operations, &["CREATE"])
                && has(&rule.api_groups, &[""])
                && has(&rule.api_versions, &["v1"])
                && has(&rule.resources, &["pods", "pods/*", "*/*"])
                && rule.scope.as_deref() != Some("Cluster")
        });
        if !(takes_pods
            && selects(&webhook.namespace_selector, &backend.namespace_labels)
            && selects(&webhook.object_selector, &member.labels))
        {
            return;
        }
        if webhook.match_conditions.iter().flatten().next().is_some() {
            return self
                .unchecked
                .push("whether it gates its own pods, which is up to its matchConditions".into());
        }
        let problem = format!(
            "it must admit the pods behind Service {}, so once none is ready none can be created",
            backend.name
        );
        self.find(
            "own-pods",
            problem,
            "leave them out with the webhook's namespaceSelector or objectSelector",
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
                backend.name, config.listen.port
            );
            self.find(
                "bypassed",
                problem,
                "point its targetPort at the name of the proxy's port; `failopen inject` does",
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
            self.find(
                "hooks",
                "the native sidecar does not start its drain until the webhook has gone",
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
            self.find(
                "hooks",
                "the webhook does not wait for the drain, so a rollout loses calls",
                fix,
            );
        }
        let grace = member.spec.termination_grace_period_seconds.unwrap_or(30);
        if grace <= timeout.0.as_secs() as i64 {
            let fix = format!("set terminationGracePeriodSeconds: {}", timeout.0.as_secs() + 10);
            self.find(
                "grace-period",
                format!(
                    "the grace period of {grace} s does not outlast shutdown.timeout ({timeout})"
                ),
                fix,
            );
        }
    }

    fn check_rules(&mut self, webhook: &Webhook, mutating: bool, config: &Config) {
        let path = webhook
            .client_config
            .service
            .as_ref()
            .and_then(|service| service.path.as_deref())
            .unwrap_or_default();
        let path = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or("/");
        let seconds = webhook.timeout_seconds.unwrap_or(10).unsigned_abs();
        let usable = deadline::usable(Duration::from_secs(seconds.into()));
        for rule in config.rules.iter().filter(|rule| !rule.shadow && rule.matcher.takes_path(path))
        {
            let name = &rule.name;
            if let Some(timeout) =
                rule.timeout().filter(|timeout| *timeout > usable && rule.fallback.can_allow())
            {
                let problem = format!(
                    "rule {name} waits {}, but timeoutSeconds: {seconds} leaves {}, so a hang is `callerDeadline` and not `timeout`",
                    Span(timeout),
                    Span(usable)
                );
                let fix = format!(
                    "lower the rule's timeout to {}, or raise timeoutSeconds to {}",
                    Span(usable),
                    deadline::seconds_needed(timeout)
                );
                self.find("rule-timeout", problem, fix);
            }
            if rule.fallback.mutate().is_some() && !mutating {
                let problem = format!(
                    "rule {name} adds a patch on {path}, which fails the call of a validating webhook"
                );
                self.find(
                    "mutate-on-validating",
                    problem,
                    "narrow its match.paths to the mutating webhook's path",
                );
            }
        }
    }
}

fn selects(selector: &Option<LabelSelector>, labels: &Labels) -> bool {
    config::selector(&json!(selector)).is_none_or(|selector| selector.matches(Some(labels)))
}

//! Warnings about rules that are valid but risky or unreachable.

use std::time::Duration;

use super::settings::Config;
use crate::policy::{Action, Cause, Earlier, HEARTBEATS, Matcher, Rule, Taken, deadline};

/// kubectl takes these, but reviews have only plurals. A custom resource's plural can be any word,
/// so only common built-in resources are listed.
const SINGULARS: &str = "clusterrole clusterrolebinding configmap cronjob daemonset deployment event \
    ingress job lease namespace networkpolicy node persistentvolume persistentvolumeclaim pod \
    replicaset role rolebinding secret service serviceaccount statefulset";

pub(crate) fn is_singular(resource: &str) -> bool {
    SINGULARS.split(' ').any(|it| it == resource)
}

/// Each warning's field and text.
pub(crate) fn warnings(config: &Config) -> Vec<(String, String)> {
    let (mut found, mut earlier) = (Vec::new(), Earlier::default());
    for (index, rule) in config.rules.iter().enumerate() {
        let mut warn = |key: &str, text: &str| {
            found.push((format!("rules[{index}].{key}"), format!("rule `{}` {text}", rule.name)));
        };
        if let Some(earlier) = earlier.covering(&rule.matcher) {
            warn(
                "name",
                &format!(
                    "is unreachable: `{earlier}` matches everything that it does; move it above that rule"
                ),
            );
        } else if earlier.is_excepted(&rule.except, &rule.matcher) {
            warn("except", "is unreachable: `except` excludes everything that it matches");
        }
        let mut lasting = Vec::from_iter(
            rule.matcher
                .lasting_parts()
                .filter(|(_, part)| earlier.leave(part, &rule.except))
                .map(|it| it.0),
        );
        lasting.dedup();
        if !rule.shadow && rule.fallback.action() == Action::Allow && !lasting.is_empty() {
            let text = format!(
                "admits writes to {}, whose effect outlasts the outage; name the `resources` that it is for, or deny these in an earlier rule",
                lasting.join(", ")
            );
            warn("match", &text);
        }
        if !rule.shadow && rule.except.is_empty() {
            earlier.add(&rule.matcher, rule.name.as_str());
        }
        for (key, matchers) in
            [("match.resources", std::slice::from_ref(&rule.matcher)), ("except", &rule.except)]
        {
            let resources = matchers.iter().flat_map(|it| &it.resources).map(|it| &it.resource);
            for name in resources.filter(|name| is_singular(name)) {
                warn(
                    key,
                    &format!(
                        "names `{name}`, which matches no built-in resource; write the plural (see `kubectl api-resources`)"
                    ),
                );
            }
        }
        if !rule.shadow {
            risks(rule, &mut warn);
        }
    }
    found.extend(refused_heartbeats(&config.rules));
    let wide = wide_matchers(&config.rules).into_iter();
    found.extend(wide.map(|(field, text)| (field, format!("{text}; {NARROW}"))));
    if config.limits.buffer_bytes < config.limits.body_bytes {
        let text = "is less than `bodyBytes`, so the largest reviews never fit; raise it";
        found.push(("limits.bufferBytes".into(), text.into()));
    }
    found
}

/// The configuration does not say which resources each webhook path receives. So this warns only
/// about rules that match heartbeats on every path, and `doctor` checks the rest.
fn refused_heartbeats(rules: &[Rule]) -> Option<(String, String)> {
    let refused = HEARTBEATS.iter().filter_map(|heartbeat| {
        let (action, index) = heartbeat.under(rules, "/");
        (action != Taken::Allow).then_some((index?, heartbeat.what))
    });
    let refused: Vec<(usize, &str)> = refused.collect();
    let index = refused.first()?.0;
    let what: Vec<&str> = refused.iter().filter(|it| it.0 == index).map(|it| it.1).collect();
    let text = format!(
        "rule `{}` would not admit {} in an outage, which takes the cluster down if the webhook sees them; {KEEP_HEARTBEATS}",
        rules[index].name,
        what.join(" or "),
    );
    Some((format!("rules[{index}].name"), text))
}

pub(crate) const KEEP_HEARTBEATS: &str = "start the rules with {name: control-plane, match: {preset: control-plane}, timeout: 1s, fallback: allow}";
pub(crate) const NARROW: &str =
    "add `scope: Namespaced` to the rule's match, or name its `resources`";

/// Rules that can admit more than they appear to: the field at fault, and a warning for it.
pub(crate) fn wide_matchers(rules: &[Rule]) -> Vec<(String, String)> {
    const CLUSTER: &str = "cluster-scoped objects such as ClusterRoleBindings, for which a `namespaceSelector` always holds";
    const THEMSELVES: &str =
        "changes to its Namespaces themselves, such as to a label that exempts one from a policy";
    let (mut found, mut earlier) = (Vec::new(), Earlier::default());
    for (index, rule) in rules.iter().enumerate().filter(|(_, rule)| !rule.shadow) {
        let opens = rule.fallback.can_allow() || !rule.waive.is_empty();
        let is_reached = |part: &Matcher| earlier.leave(part, &rule.except);
        for (key, part, what) in [
            ("namespaceSelector", rule.matcher.cluster_scoped_part(), CLUSTER),
            ("namespaces", rule.matcher.namespace_objects_part(), THEMSELVES),
        ] {
            if opens && part.as_ref().is_some_and(is_reached) {
                found.push((
                    format!("rules[{index}].match.{key}"),
                    format!("rule `{}` also opens {what}", rule.name),
                ));
            }
        }
        if rule.except.is_empty() {
            earlier.add(&rule.matcher, ());
        }
    }
    found
}

fn risks(rule: &Rule, warn: &mut impl FnMut(&str, &str)) {
    let fallback = &rule.fallback;
    if fallback.action() == Action::Allow && fallback.budget().is_none() {
        let mut unbudgeted =
            |what: &str| warn("fallback", &format!("{what}; add a `budget` or narrow it"));
        if rule.matcher.is_universal() {
            unbudgeted("allows everything without a budget");
        } else if rule.matcher.depends_on_tenant_input() {
            unbudgeted("allows without a budget and rests only on what a tenant controls");
        }
    }
    for (cause, risk) in [
        (Cause::CallerDeadline, "any user can provoke with `kubectl --request-timeout`"),
        (Cause::Overloaded, "any user can provoke with a flood"),
        (Cause::BadPatch, "a user can provoke with an object that the patch does not fit"),
        (Cause::InternalError, "some webhooks use for ordinary denials"),
    ] {
        if fallback.can_allow() && fallback.causes.contains(&cause) {
            let is_no_outage = matches!(cause, Cause::CallerDeadline | Cause::Overloaded);
            let text = match is_no_outage && fallback.confirm {
                true => format!(
                    "names `{cause}`, which is no outage, so it allows only with `confirm: false`; that is a cause which {risk}"
                ),
                false => format!("allows on `{cause}`, which {risk}"),
            };
            warn("fallback.causes", &text);
        }
    }
    if fallback.can_allow()
        && let Some(timeout) = rule.timeout()
        && timeout > deadline::usable(deadline::DEFAULT)
    {
        let needed = deadline::seconds_needed(timeout);
        let advice = if timeout > deadline::usable(Duration::from_secs(30)) {
            "has a timeout longer than any apiserver waits, so a hang never has the cause `timeout`; lower it"
                .into()
        } else {
            format!(
                "has a timeout that needs `timeoutSeconds: {needed}` or more on the webhook (the default is 10)"
            )
        };
        warn("timeout", &advice);
    }
    for (index, waiver) in rule.waive.iter().enumerate() {
        if waiver.message.is_open_ended() {
            warn(
                &format!("waive[{index}].message"),
                "has a waiver with `.*` or `.+`, which can also match a second violation in the same message; match a narrower class, such as `[a-z0-9-]+`",
            );
        }
    }
}

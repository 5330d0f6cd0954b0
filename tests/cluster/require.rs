//! `fallback.require`, beside the apiserver's own CEL and its Pod Security admission.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::api::*;
use crate::expressions;
use crate::support::*;

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

/// A site whose webhook is down, for a resource that takes any content.
async fn site_for(
    name: &'static str,
    kind: &str,
    rules: &str,
) -> (Site, impl AsyncFn(Value, Value) -> Reply) {
    let site = Site::new(name, rules).await;
    define(name, kind, json!({"strategy": "None"}));
    let path = format!("/apis/example.com/v1/namespaces/{name}/{name}?dryRun=All");
    let kind = kind.to_owned();
    let create = async move |labels: Value, spec: Value| {
        let object = json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "o", "labels": labels}, "spec": spec});
        call("POST", &path, object).await
    };
    eventually("the resource", async || create(json!({}), json!({})).await.status == 201).await;
    let marked = json!({"matchExpressions": [{"key": "rule", "operator": "Exists"}]});
    site.register(
        "Validating",
        json!({"rules": [rule("example.com", name)], "objectSelector": marked}),
    )
    .await;
    site.webhook.script(|_| Act::Send(http(500, "", "")));
    (site, create)
}

/// False if the apiserver refuses the expression, which its type checker does to some.
async fn add_policy(name: &str, expression: &str) -> bool {
    let constraints = json!({"resourceRules": [rule("example.com", "samples")], "objectSelector": {"matchLabels": {"policy": name}}});
    let spec = json!({"matchConstraints": constraints, "validations": [{"expression": expression, "message": "it is unmet"}]});
    let policy = json!({"metadata": {"name": name, "labels": {"test": "require"}}, "spec": spec});
    let binding = json!({"metadata": policy["metadata"], "spec": {"policyName": name, "validationActions": ["Deny"]}});
    call("POST", &format!("{ADMISSION}/validatingadmissionpolicies"), policy).await.status == 201
        && call("POST", &format!("{ADMISSION}/validatingadmissionpolicybindings"), binding)
            .await
            .status
            == 201
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expression_gives_what_it_gives_in_a_validating_admission_policy_or_is_in_doubt() {
    let (site, create) = site_for("samples", "Sample", "").await;
    let (mut rng, mut counts) =
        (fastrand::Rng::with_seed(setting("SEED", 1)), BTreeMap::<_, usize>::new());
    let result = |reply: Reply| match reply.status {
        201 => "true",
        _ if message(&reply).contains("it is unmet") => "false",
        _ => "error",
    };
    for round in 0..setting("ROUNDS", if full() { 20 } else { 1 }) {
        let mut policies = Vec::new();
        while policies.len() < 100 {
            let (name, expression) =
                (format!("p{round}-{}", policies.len()), expressions::expression(&mut rng));
            if add_policy(&name, &expression).await {
                policies.push((name, expression));
            }
        }
        let rules = policies.iter().map(|(name, expression)| {
            let fallback = json!({"action": "allow", "require": [{"expression": expression, "message": "it is unmet"}]});
            json!({"name": name, "match": {"objectSelector": {"matchLabels": {"rule": name}}}, "timeout": "5s", "fallback": fallback})
        });
        site.proxy.configure(&format!("rules: {}", Value::from_iter(rules))).await;
        let last = format!("last-{round}");
        assert!(add_policy(&last, "false").await);
        eventually("the policies", async || {
            result(create(json!({"policy": last}), json!({})).await) == "false"
        })
        .await;

        for (name, expression) in &policies {
            let pair = async |spec: Value| {
                let [theirs, ours] =
                    ["policy", "rule"].map(|key| create(json!({key: name}), spec.clone()));
                let (theirs, ours) = (result(theirs.await), result(ours.await));
                if ours != theirs {
                    println!("{ours} where the policy gives {theirs}: {expression} on {spec}");
                }
                (theirs, ours)
            };
            for outcome in join_all([(); 5].map(|()| pair(expressions::spec(&mut rng)))).await {
                *counts.entry(outcome).or_default() += 1;
            }
        }
        for kind in ["policybindings", "policies"] {
            must(
                "DELETE",
                &format!("{ADMISSION}/validatingadmission{kind}?labelSelector=test=require"),
                Value::Null,
            )
            .await;
        }
    }
    println!("figure: results of (the policy, require): {counts:?}");
    assert!(counts.keys().all(|(theirs, ours)| theirs == ours || *ours == "error"));
    assert!(counts[&("true", "true")] >= 100 && counts[&("false", "false")] >= 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_triple_loop_over_three_megabytes_is_refused_in_time_and_within_the_memory_limit() {
    let each = |name| format!("object.spec.items.all({name}, ");
    let expression = format!("{}{}{}a == b || b != c)))", each("a"), each("b"), each("c"));
    let rules = format!(
        "rules: [{{name: r, timeout: 5s, fallback: {{action: allow, require: [{{expression: '{expression}'}}]}}}}]"
    );
    let (site, create) = site_for("giants", "Giant", &rules).await;
    let create = async |items: Value| create(json!({"rule": "r"}), json!({"items": items})).await;
    let (long, many) =
        (json!(vec!["a".repeat(1000); 2990]), json!(vec![json!({"k": "a".repeat(90)}); 30_000]));
    let replies =
        join_all([long.clone(), many.clone(), long, many, json!([1, 1])].map(create)).await;
    assert_eq!(
        replies.iter().map(|reply| reply.status).collect::<Vec<_>>(),
        [503, 503, 503, 503, 201]
    );

    // The proxy's own refusals, which the caller waited for.
    let records = site.proxy.until_events("fallback", 5).await;
    let refused = |why: &str| {
        records.iter().filter(|it| it["reason"].as_str().is_some_and(|it| it.contains(why))).count()
    };
    assert_eq!(
        (
            refused("too many steps"),
            refused("too many, or nested"),
            site.proxy.events("abandoned").len()
        ),
        (2, 2, 0)
    );
    let (peak, slowest) = (
        site.proxy.memory("VmHWM") >> 10,
        records.iter().filter_map(|it| it["elapsedMs"].as_u64()).max(),
    );
    println!(
        "figure: four 3 MB objects under a triple loop: the slowest took {slowest:?} ms, the peak was {peak} MiB"
    );
    assert!(peak < 256);
}

/// Changes to a pod, each of which breaks a control of the baseline or comes close.
fn variations() -> Vec<Value> {
    let confinement = [
        json!({"seccompProfile": {"type": "Unconfined"}}),
        json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "a"}}),
        json!({"appArmorProfile": {"type": "Unconfined"}}),
        json!({"appArmorProfile": {"type": "RuntimeDefault"}}),
        json!({"seLinuxOptions": {"type": "spc_t"}}),
        json!({"seLinuxOptions": {"type": "container_engine_t", "level": "s0"}}),
        json!({"seLinuxOptions": {"user": "u"}}),
        json!({"seLinuxOptions": {"role": "r"}}),
        json!({"windowsOptions": {"hostProcess": false}}),
        json!({"runAsUser": 0}),
    ];
    let contexts = [
        json!({"privileged": true}),
        json!({"privileged": false}),
        json!({"procMount": "Unmasked"}),
        json!({"procMount": "Default"}),
        json!({"capabilities": {"add": ["CHOWN", "NET_RAW"]}}),
        json!({"capabilities": {"add": ["chown"]}}),
        json!({"capabilities": {"add": ["CHOWN", "SYS_CHROOT"], "drop": ["ALL"]}}),
    ];
    let mut containers: Vec<Value> =
        contexts.iter().chain(&confinement).map(|it| json!({"securityContext": it})).collect();
    containers.extend([
        json!({"ports": [{"containerPort": 1, "hostPort": 1}]}),
        json!({"ports": [{"containerPort": 1}]}),
    ]);
    for handler in [
        json!({"httpGet": {"port": 1, "host": "a"}}),
        json!({"tcpSocket": {"port": 1, "host": "a"}}),
        json!({"httpGet": {"port": 1}}),
    ] {
        containers.extend(
            ["livenessProbe", "readinessProbe", "startupProbe"].map(|key| json!({key: handler})),
        );
        containers.extend(["postStart", "preStop"].map(|key| json!({"lifecycle": {key: handler}})));
    }
    let mut specs = vec![
        json!({}),
        json!({"hostNetwork": true}),
        json!({"hostPID": true}),
        json!({"hostIPC": true}),
        json!({"hostNetwork": true, "securityContext": {"windowsOptions": {"hostProcess": true}}}),
        json!({"volumes": [{"name": "a", "emptyDir": {}}, {"name": "b", "hostPath": {"path": "/"}}]}),
        json!({"volumes": [{"name": "a", "emptyDir": {}}]}),
    ];
    specs.extend(
        ["kernel.msgmax", "net.ipv4.tcp_rmem"]
            .map(|name| json!({"securityContext": {"sysctls": [{"name": name, "value": "1"}]}})),
    );
    specs.extend(confinement.map(|context| json!({"securityContext": context})));
    for changes in containers {
        let own_users = changes["securityContext"]["procMount"].is_string().then_some(false);
        let container = merged(json!({"name": "second", "image": "none"}), &changes);
        specs.push(json!({"hostUsers": own_users, "containers": [{"name": "app", "image": "none"}, container]}));
        specs.push(json!({"hostUsers": own_users, "initContainers": [merged(container, &json!({"restartPolicy": "Always"}))]}));
    }
    let profiles = ["unconfined", "runtime/default", "localhost/a"];
    let annotated = profiles.map(|it| json!({"metadata": {"annotations": {"container.apparmor.security.beta.kubernetes.io/app": it}}}));
    specs.into_iter().map(|spec| json!({"spec": spec})).chain(annotated).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_baseline_recipe_agrees_with_pod_security_admission() {
    namespace("enforced", json!({"pod-security.kubernetes.io/enforce": "baseline"})).await;
    let site = Site::new("team-a", "").await;
    site.follow_recipe("baseline").await;
    let rules = [
        rule("", "pods"),
        rule("", "pods/ephemeralcontainers"),
        rule("", "podtemplates"),
        rule("apps", "*"),
        rule("batch", "*"),
    ];
    let dry_runs = json!([{"name": "dry", "expression": "request.dryRun"}]);
    site.register("Validating", json!({"rules": rules, "matchConditions": dry_runs})).await;
    site.webhook.refuse().await;
    let is_admitted = async |method: &str, path: String, body: Value| {
        let reply = call(method, &format!("{path}?dryRun=All"), body.clone()).await;
        let is_refused =
            ["violates PodSecurity", "] is false"].iter().any(|it| message(&reply).contains(it));
        assert!(reply.status < 300 || is_refused, "{body}: {}", reply.json);
        !is_refused
    };
    let pods = |namespace: &str| format!("/api/v1/namespaces/{namespace}/pods");
    let plain = json!({"metadata": {"name": "p", "labels": {"a": "b"}}, "spec": {"containers": [{"name": "app", "image": "none"}]}});

    let agrees = async |(index, changes): (usize, Value)| {
        let pod = merged(plain.clone(), &changes);
        let expected = is_admitted("POST", pods("enforced"), pod.clone()).await;
        assert_eq!(is_admitted("POST", pods("team-a"), pod.clone()).await, expected, "{changes}");
        let workload = json!({"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": pod}});
        let job = json!({"spec": {"template": merged(pod.clone(), &json!({"spec": {"restartPolicy": "Never"}}))}});
        let (group, resource, body) = match index % 7 {
            0 => ("api/v1", "podtemplates", json!({"template": pod})),
            1 => ("apis/batch/v1", "jobs", job),
            2 => (
                "apis/batch/v1",
                "cronjobs",
                json!({"spec": {"schedule": "@daily", "jobTemplate": job}}),
            ),
            n => (
                "apis/apps/v1",
                ["deployments", "replicasets", "statefulsets", "daemonsets"][n - 3],
                workload,
            ),
        };
        let body = merged(body, &json!({"metadata": {"name": "w"}}));
        let path = format!("/{group}/namespaces/team-a/{resource}");
        assert_eq!(is_admitted("POST", path, body).await, expected, "{resource} {changes}");
        expected
    };
    let verdicts = join_all(variations().into_iter().enumerate().map(agrees)).await;
    let admitted = verdicts.iter().filter(|it| **it).count();
    println!("figure: of {} pods and as many workloads, both admit {admitted}", verdicts.len());
    assert!(admitted >= 30 && verdicts.len() - admitted >= 45);

    for namespace in ["enforced", "team-a"] {
        must(
            "POST",
            &pods(namespace),
            merged(plain.clone(), &json!({"spec": {"schedulingGates": [{"name": "never"}]}})),
        )
        .await;
        for privileged in [true, false] {
            let added = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "none", "securityContext": {"privileged": privileged}}]}});
            assert_eq!(
                is_admitted("PATCH", pods(namespace) + "/p/ephemeralcontainers", added).await,
                !privileged
            );
        }
    }
}

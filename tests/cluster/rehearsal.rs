//! The drill, the incident and the repair, as the manual has them.

use std::fs;

use futures_util::future::join_all;
use regex::Regex;
use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;
use crate::wildcard::sleeper;

/// The file under this heading of the manual.
fn manual(heading: &str) -> String {
    let page = read("docs/rules.md");
    let file = page
        .split_once(heading)
        .unwrap()
        .1
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("yaml\n")
        .unwrap();
    assert!(file.lines().count() < 40);
    file.into()
}

fn try_kubectl(words: &str, input: &str) -> Ran {
    run("kubectl", &Vec::from_iter(words.split_whitespace()), input)
}

/// Twenty kinds, in a namespace where a rule admits some of them.
fn twenty_writes() -> Vec<Value> {
    let container = |image| json!([{"name": "c", "image": image}]);
    let labels = json!({"app": "a"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": container("a"), "schedulerName": "none"}});
    let workload =
        json!({"spec": {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}});
    let job = merged(
        json!({"template": template, "suspend": true}),
        &json!({"template": {"spec": {"restartPolicy": "Never"}}}),
    );
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
    let kinds = [
        (
            "v1",
            "Pod",
            "good",
            json!({"spec": {"containers": container("registry.corp/a"), "schedulerName": "none"}}),
        ),
        ("v1", "Pod", "bad", json!({"spec": {"containers": container("other/a")}})),
        ("v1", "ConfigMap", "new", json!({})),
        ("v1", "ConfigMap", "old", json!({"data": {"k": "changed"}})),
        ("v1", "Secret", "a", json!({})),
        ("v1", "ServiceAccount", "a", json!({})),
        ("v1", "Service", "a", json!({"spec": {"ports": [{"port": 1}]}})),
        ("v1", "LimitRange", "a", json!({"spec": {"limits": []}})),
        (
            "v1",
            "PersistentVolumeClaim",
            "a",
            json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}}}),
        ),
        ("v1", "Namespace", "made-in-a-hang", json!({})),
        ("apps/v1", "Deployment", "a", workload.clone()),
        ("apps/v1", "StatefulSet", "a", workload.clone()),
        ("apps/v1", "ReplicaSet", "a", workload),
        ("batch/v1", "Job", "a", json!({"spec": job})),
        (
            "batch/v1",
            "CronJob",
            "a",
            json!({"spec": {"schedule": "@yearly", "jobTemplate": {"spec": job}}}),
        ),
        ("networking.k8s.io/v1", "NetworkPolicy", "a", json!({"spec": {"podSelector": {}}})),
        ("policy/v1", "PodDisruptionBudget", "a", json!({"spec": {"maxUnavailable": 1}})),
        ("coordination.k8s.io/v1", "Lease", "a", json!({})),
        ("rbac.authorization.k8s.io/v1", "RoleBinding", "a", json!({"roleRef": role})),
        ("example.com/v1", "Policy", "a", json!({})),
    ];
    let object = |(version, kind, name, rest): (&str, &str, &str, Value)| {
        merged(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}), &rest)
    };
    kinds.map(object).into()
}

#[tokio::test(flavor = "multi_thread")]
async fn wildcard_a_drill_foretells_a_hang_in_which_on_call_can_work_and_an_override_opens_only_what_it_names()
 {
    for name in ["open", "shut"] {
        namespace(name, json!({})).await;
    }
    kubectl(
        "create clusterrolebinding rehearsal --clusterrole=cluster-admin --user=tenant --group=sre",
        "",
    );
    define("policies", "Policy", Value::Null);
    create("open", "old").await;
    apply(&sleeper("shut", "sleeper"));
    let nowhere = r#""nodeSelector":{"none":"none"},"containers""#;
    apply(
        &sleeper("shut", "agent")
            .replace("Deployment", "DaemonSet")
            .replace(r#""containers""#, nowhere),
    );
    let rules = manual("## For a policy engine").replace(
        "  - name: everything-else",
        "  - {name: some, match: {namespaces: open, resources: [configmaps, jobs, leases]}, timeout: 2s, fallback: {action: allow, budget: {allows: 4, per: 1h}}}
  - {name: pods, match: {namespaces: open, resources: pods}, timeout: 2s, fallback: {action: allow, require: {expression: \"object.spec.containers.all(c, c.image.startsWith('registry.corp/'))\"}}}
  - {name: deferred, match: {resources: services}, timeout: 2s}
  - name: everything-else",
    );
    let mut site = Installation::new("rehearsed", 1).await;
    site.edit("PodDisruptionBudget", |it| {
        it["spec"]["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into()
    });
    site.install(&site.injected("--standby=1", &rules)).await;
    site.settle("webhook-standby").await;
    site.take_every_write().await;
    eventually("verdicts", async || {
        create("shut", &format!("deny-{}", fastrand::u32(..))).await.status == 403
    })
    .await;

    let (load, file) = (writers("shut"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, String::from_iter(twenty_writes().iter().map(|it| format!("---\n{it}\n"))))
        .unwrap();
    let table = site.command("drill", "").ok();
    assert_eq!([table.matches(" admitted ").count(), table.matches(" refused ").count()], [6, 2]);
    assert!(site.command("drill --as=oncall --as-group=sre", "").ok().contains("on-call"));
    let path = file.path().to_str().unwrap();
    let foretold =
        failopen(&["drill", "rehearsed", path, "-n=open", "--as=tenant", "-o=json"], "").json();
    // Neither the secret of a drill that has ended nor a made-up one does anything.
    let used = Regex::new(r"failopen-drill-\w{32}-\d{4}")
        .unwrap()
        .find(&audit_log("open"))
        .unwrap()
        .as_str()
        .to_owned();
    for manager in [used, format!("failopen-drill-{}-0000", "0".repeat(32))] {
        let path = format!("{}?dryRun=All&fieldManager={manager}", config_maps("open"));
        assert_eq!(call("POST", &path, json!({"metadata": {"name": "deny"}})).await.status, 403);
    }
    load.finish().await.report("real writes during drills").assert_all_ok();

    let hang = async || {
        for pod in site.pods("webhook").await {
            set_fault(&pod, "hang").await;
        }
        eventually("the outage", async || {
            create("shut", &format!("n{}", fastrand::u32(..))).await.status == 503
        })
        .await;
    };
    hang().await;
    let write = async |object: Value| {
        let ran = tokio::task::spawn_blocking(move || {
            try_kubectl(
                "--as=tenant -n open apply --server-side --force-conflicts -f -",
                &object.to_string(),
            )
        });
        let Ran { code, err, .. } = ran.await.unwrap();
        let rule = Regex::new(r#"failopen: rule "([\w-]+)""#)
            .unwrap()
            .captures(&err)
            .map(|it| it[1].to_owned());
        let answer = if code == Some(0) {
            "admitted"
        } else if err.contains("denied the request") {
            "refused"
        } else {
            "fails"
        };
        json!([answer, rule.unwrap_or("deferred".into())])
    };
    let foretold = Vec::from_iter(
        foretold["writes"].as_array().unwrap().iter().map(|it| json!([it["answer"], it["rule"]])),
    );
    assert_eq!(join_all(twenty_writes().into_iter().map(write)).await, foretold);
    assert_eq!(
        ["admitted", "refused", "fails"]
            .map(|answer| foretold.iter().filter(|it| it[0] == answer).count()),
        [5, 14, 1]
    );

    let gets_in = |words: &str| {
        try_kubectl(
            &format!("--as=tenant {words}"),
            r#"{"apiVersion": "example.com/v1", "kind": "Policy", "metadata": {"name": "p"}}"#,
        )
        .code
            == Some(0)
    };
    let opening = "override --rule=everything-else --action=allow --for=5m --reason=r";
    site.command(opening, "").ok();
    assert!(gets_in("-n shut create configmap any"));
    for lasting in [
        "label namespace shut exempt=yes",
        "-n shut create rolebinding b --clusterrole=view --user=u",
        "-n shut create secret generic s",
        "-n shut create -f -",
        "-n rehearsed create configmap policy",
    ] {
        assert!(!gets_in(lasting), "{lasting}");
    }
    site.command(&format!("{opening} --namespaces=shut --resources=secrets"), "").ok();
    site.command(&format!("{opening} --namespaces=shtu"), "").fails_with("no namespace shtu");
    let narrowed = [
        "-n shut create secret generic s",
        "-n shut create configmap other",
        "-n open create secret generic s",
    ];
    assert_eq!(narrowed.map(gets_in), [true, false, false]);
    assert!(
        site.command(&opening.replace("everything-else", "namespace-labels"), "")
            .out
            .contains("is locked")
    );
    site.command("override --clear", "").ok();

    let on_call = |words: &str| drop(kubectl(&format!("--as=oncall --as-group=sre {words}"), ""));
    on_call("-n shut exec deployment/sleeper -- true");
    on_call("drain minicluster --pod-selector=app=sleeper --timeout=60s");
    on_call("uncordon minicluster");
    on_call("-n shut rollout restart deployment/sleeper daemonset/agent");
    try_kubectl("--as=oncall --as-group=sre -n shut set image deployment/sleeper app=other", "")
        .fails_with("refused");
    assert!(
        !gets_in("-n shut scale deployment/sleeper --replicas=2")
            && !gets_in("-n rehearsed run p --image=none")
    );
    assert_eq!(kubectl("-n shut get pods -o name", ""), "");
    on_call("-n rehearsed rollout restart deployment/webhook");
    site.settle("webhook").await;
    site.until_verdicts().await;
    hang().await;
    on_call("-n rehearsed scale deployment/webhook --replicas=0");
    eventually("no pods", async || site.pods("webhook").await.is_empty()).await;
    on_call("-n rehearsed scale deployment/webhook --replicas=1");
    site.settle("webhook").await;
    site.until_verdicts().await;

    site.command("install", "rules: [{name: all, fallback: deny}]").ok();
    let refused = site.command("drill", "");
    assert!(refused.code == Some(1) && refused.out.contains("would stop a node's lease"));
    site.kubectl(r#"patch service webhook --type=json -p [{"op":"add","path":"/spec/ports/0/targetPort","value":9443}]"#);
    eventually("a way around", async || {
        site.command("drill", "").out.contains("go around its proxy")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn after_an_injectors_outage_recheck_restarts_what_it_can_and_then_finds_nothing() {
    let mut site = Installation::new("injector", 1).await;
    let exempt = json!({"matchLabels": null, "matchExpressions": [
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["injected", "escaped"]},
        {"key": "exempt", "operator": "DoesNotExist"},
    ]});
    let pods = merged(rule("", "pods"), &json!({"operations": ["CREATE"]}));
    let bare = |namespace, name| {
        kubectl(
            &format!(
                r#"-n {namespace} run {name} --image=none --overrides={{"spec":{{"schedulerName":"none"}}}}"#
            ),
            "",
        )
    };
    namespace("injected", json!({})).await;
    namespace("escaped", json!({"exempt": "yes"})).await;
    bare("injected", "bare");
    bare("escaped", "deny-hidden");
    site.edit("ValidatingWebhookConfiguration", |it| {
        it["kind"] = "MutatingWebhookConfiguration".into();
        let config = json!({"service": {"path": "/mutate"}});
        let changes = json!({"clientConfig": config, "rules": [pods], "namespaceSelector": exempt, "matchConditions": null});
        json_patch::merge(&mut it["webhooks"][0], &changes);
    });
    apply(&site.injected("", &manual("## For an injector")));
    site.settle("webhook").await;
    let tried = || try_kubectl("-n injected run p --image=none --dry-run=server -o yaml", "").out;
    eventually("the mutation", async || tried().contains("example.com/mutated")).await;
    let webhook = site.pods("webhook").await.remove(0);
    set_fault(&webhook, "hang").await;
    for name in ["one", "two", "deny"] {
        apply(&sleeper("injected", name));
    }
    kubectl("-n injected wait deployments --all --for=condition=Available --timeout=120s", "");
    set_fault(&webhook, "none").await;
    eventually("the recovery", async || tried().contains("example.com/mutated")).await;

    let recheck = |flags: &str| {
        failopen(
            &Vec::from_iter(format!("recheck injector --since=1h {flags}").split_whitespace()),
            "",
        )
    };
    let plan = recheck("--restart").out;
    println!("{plan}");
    for line in [
        "given the label exempt=yes",
        "pods/deny-hidden in escaped",
        "rollout restart Deployment/one",
        "Pod/bare in injected (1 pod), since it has no owner",
    ] {
        assert!(plan.contains(line), "{line}");
    }
    assert!(!plan.contains("restart Deployment/deny"));
    assert_eq!(recheck("--restart --yes").out.matches("Restarted").count(), 2);
    assert_eq!(
        kubectl("-n injected get pods -l example.com/mutated -o name", "").lines().count(),
        2
    );
    kubectl("-n injected delete pod/bare deployment/deny --cascade=foreground", "");
    assert!(
        recheck("-n injected")
            .ok()
            .contains("Denied: 0. Would be mutated: 0. Not checked: 0. Allowed: 2.")
    );
    kubectl("delete mutatingwebhookconfiguration injector", "");
    kubectl("-n injected delete deployments --all", "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_incident_pages_commands_work_on_a_helm_release_with_two_configurations() {
    let (site, home) = (Installation::new("paged", 1).await, tempfile::tempdir().unwrap());
    namespace("paged-shop", json!({"checked": "paged"})).await;
    let mut objects =
        documents(&site.injected("", "rules: [{name: rest, timeout: 1s, fallback: deny}]"));
    let first = objects.iter().find(|it| it["kind"] == "ValidatingWebhookConfiguration").unwrap();
    let second =
        first.to_string().replace("Validating", "Mutating").replace("/validate", "/mutate");
    objects.push(serde_json::from_str(&second).unwrap());
    fs::create_dir(home.path().join("templates")).unwrap();
    fs::write(home.path().join("Chart.yaml"), "apiVersion: v2\nname: chart\nversion: 1.0.0")
        .unwrap();
    let chart = String::from_iter(objects.iter().map(|it| format!("---\n{it:#}\n")));
    fs::write(
        home.path().join("templates/all.yaml"),
        chart.replace(r#""timeoutSeconds": 5"#, r#""timeoutSeconds": {{ .Values.seconds }}"#),
    )
    .unwrap();
    let shell = |script: &str| {
        let start = format!(
            "cd '{}'; mkdir -p bin; ln -sf '{}' bin/failopen; PATH=$PWD/bin:$PATH; echo bin >.helmignore",
            home.path().display(),
            binary().display()
        );
        run("bash", &["-eo", "pipefail", "-c", &format!("{start}\n{script}")], "")
    };
    shell("helm4 install hook . -n paged --set seconds=5").ok();
    site.settle("webhook").await;
    site.until_verdicts().await;

    let page = read("docs/incident.md")
        .replace("NAMESPACE", "paged")
        .replace("SERVICE", "webhook")
        .replace("WEBHOOK", "paged")
        .replace("RULE", "rest")
        .replace("shop", "paged-shop");
    let steps = Vec::from_iter(
        Regex::new("(?s)```sh\n(.*?)```").unwrap().captures_iter(&page).map(|it| it[1].to_owned()),
    );
    let [save, open, list, switch_off, afterwards] = &steps[..] else { panic!("{steps:?}") };
    let (pod, status) = (site.pods("webhook").await.remove(0), async |namespace| {
        create(namespace, &format!("deny-{}", fastrand::u32(..))).await.status
    });
    set_fault(&pod, "hang").await;
    eventually("the outage", async || status("paged").await == 503).await;
    shell(&format!("{save}{open}")).ok();
    assert!(status("paged-shop").await == 201 && status("paged").await == 503);
    shell(&format!("{list}{switch_off}")).ok();
    eventually("the webhook to be off", async || status("paged").await == 201).await;
    shell("helm4 upgrade hook . -n paged --set seconds=6").ok();
    assert_eq!(status("paged").await, 201);
    set_fault(&pod, "none").await;
    eventually("the outage to end", async || site.command("status", "").code == Some(0)).await;
    let found = shell(afterwards);
    assert!(
        found.out.contains("Admitted without the webhook")
            && found.out.contains("names may not start"),
        "{}{}",
        found.out,
        found.err
    );
    site.until_verdicts().await;
    shell("helm4 upgrade hook . -n paged --set seconds=7; helm4 uninstall hook -n paged").ok();
}

//! Four incidents, each first as it happened and then with its recipe from `deploy/recipes`.

use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

fn deployment(name: &str, replicas: u32) -> Value {
    let container = json!({"name": "app", "image": "busybox:local", "command": ["sleep", "3600"]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
    json!({"metadata": {"name": name}, "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}})
}

/// The warning, the audit annotations, the log record and the count.
async fn assert_four_traces(site: &Site, reply: &Reply, name: &str, action: &str, says: &str) {
    assert!(
        warnings(reply).contains("failopen: rule") && warnings(reply).contains(says),
        "{reply:?}"
    );
    assert_eq!(audit_annotations(site.name, name).await["w.example.com/failopen-action"], action);
    eventually("the record", async || {
        site.proxy
            .events("fallback")
            .iter()
            .any(|record| record["action"] == action && record["name"] == name)
    })
    .await;
    assert!(site.proxy.metric("fallbacks_total", &[&format!(r#"action="{action}""#)]).await >= 1.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn fragile_fields_are_frozen_and_scaling_goes_on() {
    let site = Site::new("fragile", "").await;
    define("databases", "Database", json!({"strategy": "None"}));
    let path = "/apis/example.com/v1/namespaces/fragile/databases";
    let database = json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "db"}, "spec": {"size": 3, "nodeSelector": {"disk": "ssd"}}});
    eventually("the resource", async || call("POST", path, database.clone()).await.status == 201)
        .await;
    site.register("Validating", json!({"rules": [rule("example.com", "databases")]})).await;
    site.webhook.refuse().await;
    let change =
        async |spec: Value| call("PATCH", &format!("{path}/db"), json!({"spec": spec})).await;
    assert_eq!(
        change(json!({"size": 4})).await.status,
        500,
        "without the rule, nothing goes through"
    );

    site.follow_recipe("fragile-fields").await;
    assert_eq!(change(json!({"size": 5})).await.json["spec"]["size"], 5);
    for field in ["nodeSelector", "podTemplateSpec", "tolerations"] {
        let refused = change(json!({field: {"disk": "none"}})).await;
        assert!(
            refused.status == 503
                && message(&refused).contains(&format!("refused a change to /spec/{field}")),
            "{refused:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn new_pods_get_the_patch_that_their_sibling_got() {
    let site = Site::new("pods", "").await;
    let inject = |seen: &Seen| {
        // As real injectors do, it repeats the random name of the token's volume.
        let mounts = &seen.request()["object"]["spec"]["containers"][0]["volumeMounts"];
        let sidecar = json!({"name": "injected", "image": "busybox:local", "command": ["sleep", "3600"], "volumeMounts": mounts});
        seen.patch(json!([{"op": "add", "path": "/spec/containers/-", "value": sidecar}]))
    };
    let creates = merged(rule("", "pods"), &json!({"operations": ["CREATE"]}));
    site.register("Mutating", json!({"rules": [creates], "timeoutSeconds": 3, "clientConfig": {"service": {"path": "/mutate-v1-pod"}}})).await;
    let path = "/apis/apps/v1/namespaces/pods/deployments";
    let pods = async |app: &str| {
        get(&format!("/api/v1/namespaces/pods/pods?labelSelector=app={app}")).await["items"]
            .as_array()
            .unwrap()
            .clone()
    };

    site.webhook.script(|_| HANG);
    must("POST", path, deployment("stuck", 1)).await;
    eventually("the failure", async || {
        get(&format!("{path}/stuck")).await["status"].to_string().contains("failed calling webhook")
    })
    .await;
    assert!(pods("stuck").await.is_empty(), "without the rule, no pod can be created");
    must("DELETE", &format!("{path}/stuck"), Value::Null).await;

    site.follow_recipe("pod-injection").await;
    site.webhook.script(inject);
    must("POST", path, deployment("web", 2)).await;
    eventually("two pods", async || pods("web").await.len() == 2).await;
    let siblings: Vec<_> = site
        .webhook
        .seen()
        .into_iter()
        .filter(|seen| seen.request()["object"]["metadata"]["labels"]["app"] == "web")
        .collect();
    let varied: Vec<String> = json_patch::diff(siblings[0].request(), siblings[1].request())
        .iter()
        .map(|op| op.path().to_string())
        .collect();
    println!(
        "figure: siblings differ in {varied:?}; their user has {}",
        siblings[0].request()["userInfo"]["extra"]
    );

    site.webhook.script(|_| HANG);
    must("PATCH", &format!("{path}/web/scale"), json!({"spec": {"replicas": 20}})).await;
    let is_running = |pod: &&Value| {
        pod["status"]["containerStatuses"]
            .as_array()
            .is_some_and(|all| all.len() == 2 && all.iter().all(|c| c["ready"] == true))
    };
    for running in [5, 12, 20] {
        eventually("pods with the injected container", async || {
            pods("web").await.iter().filter(is_running).count() >= running
        })
        .await;
    }
    assert_eq!(site.proxy.metric("fallbacks_total", &["remembered"]).await, 18.0);

    must("PATCH", &format!("{path}/web"), json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}, "minReadySeconds": 500, "template": {"metadata": {"labels": {"v": "2"}}}}})).await;
    eventually("a pod of the new template", async || !pods("web,v=2").await.is_empty()).await;
    let changed = &pods("web,v=2").await[0];
    assert_eq!(
        (
            changed["spec"]["containers"].as_array().unwrap().len(),
            &changed["metadata"]["labels"]["example.com/unchecked"]
        ),
        (1, &json!("true"))
    );
    must("DELETE", &format!("{path}/web"), Value::Null).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fallbacks_patch_survives_reinvocation_and_a_validators_answer_is_remembered() {
    let patch = "patch: [{op: add, path: /spec/containers/-, value: {name: extra, image: none}}]";
    let rules = format!(
        "rules: [{{name: mark, match: {{paths: /mutate}}, timeout: 5s, fallback: {{action: allow, mutate: {{annotations: {{a.b/c: d}}, {patch}}}}}}}, \
         {{name: known, timeout: 5s, fallback: {{action: deny, remember: 1h}}}}]"
    );
    let site = Site::new("twice", &rules).await;
    let entry = |name: &str, path: &str| json!({"name": name, "rules": [rule("", "pods")], "reinvocationPolicy": "IfNeeded", "clientConfig": {"service": {"path": path}}});
    register(
        "Mutating",
        site.name,
        vec![
            site.entry(entry("a.example.com", "/mutate")),
            site.direct_entry(entry("b.example.com", "/later")),
        ],
    )
    .await;
    site.register("Validating", json!({"rules": [rule("", "pods")]})).await;
    let create = async |image: &str| {
        let pod = json!({"metadata": {"generateName": "p-"}, "spec": {"containers": [{"name": "app", "image": image}]}});
        call("POST", "/api/v1/namespaces/twice/pods?dryRun=All", pod).await
    };
    for validator_works in [true, false] {
        site.webhook.script(move |seen| match seen.path() {
            "/later" => seen.patch(
                json!([{"op": "add", "path": "/metadata/labels", "value": {"later": "yes"}}]),
            ),
            "/validate" if validator_works => seen.allow(),
            _ => Act::Send(http(500, "", "")),
        });
        let pod = create("one").await.json;
        assert_eq!(
            (
                pod["spec"]["containers"].as_array().map(Vec::len),
                &pod["metadata"]["annotations"]["a.b/c"]
            ),
            (Some(2), &json!("d")),
            "{pod}"
        );
    }
    let records = site.proxy.until_events("fallback", 5).await;
    assert_eq!(records.iter().filter(|it| it["path"] == "/mutate").count(), 4);
    assert_eq!(create("another").await.status, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiver_lets_one_denial_through_where_ignore_does_not() {
    const STRICT: &str = r#"spec.template.spec.restartPolicy: Unsupported value: "OnFailure""#;
    let site = Site::new("batch", "").await;
    site.webhook.script(|seen| {
        seen.deny(&if seen.name() == "two" {
            format!("{STRICT}, and it is privileged")
        } else {
            STRICT.into()
        })
    });
    site.register("Validating", json!({"failurePolicy": "Ignore", "rules": [merged(rule("batch", "jobs"), &json!({"operations": ["CREATE"]}))]})).await;
    let create = async |name: &str| {
        let pod =
            json!({"restartPolicy": "OnFailure", "containers": [{"name": "c", "image": "none"}]});
        call(
            "POST",
            "/apis/batch/v1/namespaces/batch/jobs?dryRun=All",
            json!({"metadata": {"name": name}, "spec": {"template": {"spec": pod}}}),
        )
        .await
    };
    assert_eq!(create("before").await.status, 403);

    site.follow_recipe("waiver").await;
    let waived = create("one").await;
    assert_eq!((waived.status, create("two").await.status), (201, 403));
    assert_four_traces(&site, &waived, "one", "waive", STRICT).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn protected_fields_come_out_as_the_user_sent_them() {
    let site = Site::new("protect", "").await;
    site.webhook.script(|seen| {
        let spec = merged(
            seen.request()["object"]["spec"].clone(),
            &json!({"paused": true, "strategy": null, "minReadySeconds": 7}),
        );
        seen.patch(json!([{"op": "replace", "path": "/spec", "value": spec}]))
    });
    site.register("Mutating", json!({"rules": [rule("apps", "deployments")]})).await;
    let create = async |name: &str| {
        let deployment =
            merged(deployment(name, 0), &json!({"spec": {"strategy": {"type": "Recreate"}}}));
        let reply =
            call("POST", "/apis/apps/v1/namespaces/protect/deployments?dryRun=All", deployment)
                .await;
        (
            json!([
                reply.json["spec"]["paused"],
                reply.json["spec"]["strategy"]["type"],
                reply.json["spec"]["minReadySeconds"]
            ]),
            reply,
        )
    };
    assert_eq!(create("before").await.0, json!([true, "RollingUpdate", 7]));

    site.follow_recipe("protect").await;
    let (fields, reply) = create("after").await;
    assert_eq!(fields, json!([null, "Recreate", 7]));
    assert_four_traces(
        &site,
        &reply,
        "after",
        "protect",
        "held back the webhook's patch to /spec/paused, /spec/strategy",
    )
    .await;
}

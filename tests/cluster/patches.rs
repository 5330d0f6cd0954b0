//! Compares what the proxy makes of patches, its own and the webhook's, with what the apiserver does.

use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

/// One to three operations on `/spec`, in and out of RFC 6902.
fn generated_patch(random: &mut fastrand::Rng) -> Value {
    const PATHS: [&str; 20] = [
        "/spec/map/a",
        "/spec/map/a",
        "/spec/map/absent",
        "/spec/map/a/b",
        "/spec/map/x~1y",
        "/spec/map/~",
        "/spec/map/",
        "/spec/absent/a",
        "/spec/list",
        "/spec/list/0",
        "/spec/list/-1",
        "/spec/list/-2",
        "/spec/list/-3",
        "/spec/list/-",
        "/spec/list/2",
        "/spec/list/3",
        "/spec/list/+1",
        "/spec/list/-1/k",
        "x/spec/list/00/k",
        "spec",
    ];
    let operations = (0..random.choice([1, 1, 2, 3]).unwrap()).map(|_| {
        let op =
            random.choice(["add", "add", "replace", "replace", "remove", "move", "copy", "test"]);
        let mut operation =
            json!({"op": op, "path": random.choice(PATHS), "from": random.choice(PATHS)});
        if let Some(value) = random
            .choice([None, Some(json!(null)), Some(json!(1)), Some(json!({"k": 2}))])
            .flatten()
        {
            operation["value"] = value;
        }
        operation
    });
    operations.collect()
}

/// The patch is in the object, and each route is a webhook of its own.
#[tokio::test(flavor = "multi_thread")]
async fn a_patch_means_to_the_proxy_what_it_means_to_the_apiserver() {
    const ROUTES: [&str; 3] = ["direct", "named", "protect"];
    let rules = "rules: [{name: named, match: {paths: /named}, timeout: 25s, fallback: {action: allow, causes: badPatch}}, \
                 {name: protect, protect: /kept}]";
    let site = Site::new("patches", rules).await;
    define("samples", "Sample", json!({"strategy": "None"}));
    site.webhook.script(|seen| {
        let patch = seen.request()["object"]["patch"].as_str().unwrap();
        let mut patch: Vec<Value> = serde_json::from_str(patch).unwrap();
        // So that `protect` has to write the patch anew from the object that it computed.
        patch.push(json!({"op": "add", "path": "/kept", "value": "the webhook's"}));
        seen.patch(patch.into())
    });
    let entries = ROUTES.map(|route| {
        let changes = json!({
            "name": format!("{route}.example.com"), "objectSelector": {"matchLabels": {"by": route}}, "timeoutSeconds": 30,
            "clientConfig": {"service": {"path": format!("/{route}")}}, "rules": [rule("example.com", "samples")],
        });
        if route == "direct" { site.direct_entry(changes) } else { site.entry(changes) }
    });
    register("Mutating", site.name, entries.into()).await;

    let spec = json!({"map": {"a": 1, "x/y": 1}, "list": [{"k": 1}, {"k": 2}]});
    let mut random = fastrand::Rng::with_seed(setting("SEED", 1));
    let (count, mut applied) = (setting("PATCHES", 400), 0);
    for _ in 0..count {
        let patch = generated_patch(&mut random);
        let [direct, named, protect] = ROUTES.map(async |route| {
            let object = json!({
                "apiVersion": "example.com/v1", "kind": "Sample", "metadata": {"name": "s", "labels": {"by": route}},
                "spec": spec, "kept": "the user's", "patch": patch.to_string(),
            });
            let path = "/apis/example.com/v1/namespaces/patches/samples?dryRun=All";
            API.0.caller().send(request("POST", path, &object)).await
        });
        let (direct, named, protect) = tokio::join!(direct, named, protect);
        // The apiserver's patch library panics on a few of these, and the connection is dropped.
        let Ok(direct) = direct else {
            assert!(protect.is_err(), "{patch}");
            continue;
        };
        let (named, protect) = (named.unwrap(), protect.unwrap());
        let applies = direct.status == 201;
        applied += u64::from(applies);
        assert_eq!(
            (named.status, &named.json["spec"], warnings(&named).contains("(badPatch)")),
            (201, if applies { &direct.json["spec"] } else { &spec }, !applies),
            "{patch}: {}",
            message(&direct)
        );
        assert_eq!(
            (protect.status, &protect.json["spec"], protect.json["kept"].as_str()),
            (direct.status, &direct.json["spec"], applies.then_some("the user's")),
            "{patch}: {}",
            message(&protect)
        );
        assert!(!message(&protect).contains("failed calling"), "{patch}");
    }
    println!("figure: {count} generated patches, of which {applied} apply; no difference");
    assert!((count / 10..count * 9 / 10).contains(&applied));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mark_is_left_out_wherever_the_apiserver_would_refuse_it() {
    let rules = "rules: [{name: all, match: {paths: /validate}, timeout: 25s, fallback: {action: allow, mutate: {labels: {unchecked: 'true'}, annotations: {why: outage}}}}]";
    let site = Site::new("marks", rules).await;
    site.webhook.refuse().await;
    let wildcard = json!({
        "matchConditions": [{"name": "ours", "expression": "request.userInfo.username == 'marker'"}], "namespaceSelector": null,
        "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}],
    });
    site.register("Mutating", wildcard).await;
    let (core, authorization) = ("/api/v1/namespaces/marks", "/apis/authorization.k8s.io/v1");
    let access = json!({"spec": {"user": "u", "resourceAttributes": {"namespace": "marks", "verb": "get", "resource": "pods"}}});
    let pod = |name: &str| json!({"metadata": {"name": name}, "spec": {"schedulerName": "none", "containers": [{"name": "c", "image": "none"}]}});
    let binding = |name: &str| json!({"metadata": {"name": name}, "target": {"name": "absent"}});
    for (method, path, body, is_marked) in [
        ("POST", format!("{core}/configmaps"), json!({"metadata": {"name": "c"}}), true),
        ("POST", format!("{authorization}/selfsubjectaccessreviews"), access.clone(), false),
        ("POST", format!("{authorization}/subjectaccessreviews"), access.clone(), false),
        (
            "POST",
            format!("{authorization}/namespaces/marks/localsubjectaccessreviews"),
            access,
            false,
        ),
        (
            "POST",
            format!("{authorization}/selfsubjectrulesreviews"),
            json!({"spec": {"namespace": "marks"}}),
            false,
        ),
        (
            "POST",
            "/apis/authentication.k8s.io/v1/tokenreviews".into(),
            json!({"spec": {"token": "t"}}),
            false,
        ),
        ("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews".into(), json!({}), false),
        ("POST", format!("{core}/serviceaccounts/default/token"), json!({"spec": {}}), false),
        ("POST", format!("{core}/pods"), pod("p"), true),
        ("POST", format!("{core}/pods"), pod("q"), true),
        ("PATCH", format!("{core}/pods/p/status"), json!({"status": {"message": "m"}}), true),
        ("POST", format!("{core}/pods/p/binding?dryRun=All"), binding("p"), false),
        ("POST", format!("{core}/bindings?dryRun=All"), binding("q"), false),
        (
            "POST",
            format!("{core}/pods/q/eviction"),
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "q"}}),
            false,
        ),
        ("DELETE", format!("{core}/configmaps/c"), Value::Null, false),
    ] {
        let mut request = request(method, &path, &body);
        request.headers_mut().insert("impersonate-user", "marker".parse().unwrap());
        request.headers_mut().insert("impersonate-group", "system:masters".parse().unwrap());
        let reply = API.0.caller().send(request).await.unwrap();
        assert!(reply.status < 300, "{path}: {}", message(&reply));
        assert_eq!(reply.json["metadata"]["labels"]["unchecked"] == "true", is_marked, "{path}");
    }
    register("Mutating", site.name, Vec::new()).await;
}

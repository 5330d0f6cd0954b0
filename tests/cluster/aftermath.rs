//! What got in during an outage is found afterwards, though every pod that saw it is gone.

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// One that is never scheduled.
fn pod(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "a"}}, "spec": {"schedulingGates": [{"name": "never"}], "containers": [{"name": "app", "image": image}]}})
}

/// OPA on the pods and ConfigMaps of the namespace `NAME-tenant`.
async fn install(name: &str, with_proxy: bool) -> (Installation, String) {
    let (mut site, tenant) = (Installation::new(name, 1).await, format!("{name}-tenant"));
    namespace(&tenant, json!({})).await;
    site.use_opa().await;
    site.add_probes();
    site.edit("ValidatingWebhookConfiguration", |it| {
        let changes = json!({
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods", "configmaps"]}],
            "matchConditions": [{"name": "own", "expression": "request.name != 'kube-root-ca.crt'"}],
            "namespaceSelector": {"matchLabels": {"checked": null, "kubernetes.io/metadata.name": tenant}},
            "failurePolicy": if with_proxy { "Fail" } else { "Ignore" }, "timeoutSeconds": if with_proxy { 5 } else { 1 },
        });
        json_patch::merge(&mut it["webhooks"][0], &changes);
    });
    let rules = "record: {events: true}\nrules: [{name: r, timeout: 1s, fallback: {action: allow, recheck: true}}]";
    apply(&if with_proxy {
        site.injected("--standby=1 --rbac", rules)
    } else {
        site.manifests.clone()
    });
    recover(&site, &tenant, with_proxy).await;
    (site, tenant)
}

async fn recover(site: &Installation, tenant: &str, with_proxy: bool) {
    for deployment in ["webhook", "webhook-standby"].into_iter().take(1 + usize::from(with_proxy)) {
        site.settle(deployment).await;
        site.until_ready(deployment, 1).await;
    }
    let (path, mut in_a_row) = (config_maps(tenant) + "?dryRun=All", 0);
    eventually("verdicts", async || {
        let is_denied =
            call("POST", &path, json!({"metadata": {"name": "deny"}})).await.status == 403;
        in_a_row = if is_denied { in_a_row + 1 } else { 0 };
        sleep(ms(200)).await;
        in_a_row == 10
    })
    .await;
}

/// 500 writes while the webhook hangs, of which 7 break its policy. One more is rejected.
async fn outage(site: &Installation, tenant: &str) {
    let (webhooks, pods) =
        (site.pods("webhook").await, format!("/api/v1/namespaces/{tenant}/pods"));
    let hold = async {
        loop {
            signal(&webhooks, "STOP");
            sleep(ms(300)).await;
        }
    };
    let writes = async {
        for (name, image, replicas) in [("bad", "forbidden", 3), ("good", "fine", 2)] {
            let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": "a"}}, "template": pod(image)});
            must(
                "POST",
                &format!("/apis/apps/v1/namespaces/{tenant}/deployments"),
                json!({"metadata": {"name": name}, "spec": spec}),
            )
            .await;
        }
        let write = async |n: usize| match n {
            0..2 => {
                call(
                    "POST",
                    &pods,
                    merged(
                        pod("forbidden"),
                        &json!({"metadata": {"name": format!("bare-{n}"), "labels": null}}),
                    ),
                )
                .await
            }
            2..4 => create(tenant, &format!("deny-{n}")).await,
            _ => create(tenant, &format!("fine-{n}")).await,
        };
        // Over 25 at once, so the apiserver opens new connections.
        let mut replies: Vec<_> =
            stream::iter(0..495).map(write).buffer_unordered(100).collect().await;
        replies.retain(|reply| reply.status != 201);
        assert!(replies.is_empty(), "{replies:?}");
        assert_eq!(write(9).await.status, 409);
        eventually("the Deployments' pods", async || {
            get(&pods).await["items"].as_array().unwrap().len() == 7
        })
        .await;
    };
    tokio::select! { biased; () = hold => {}, () = writes => {} }
}

fn assert_finds_the_seven(name: &str, flags: &[&str], input: &str) {
    let ran = failopen(&[&["recheck", name, "-o", "json", "--rate", "500"], flags].concat(), input);
    let findings = ran.json();
    let brief = |it: &Value| {
        let name = if it["owner"].is_null() { &it["name"] } else { &it["owner"] };
        format!("{} {name}: {}", it["resource"], it["message"]).replace('"', "")
    };
    let (by_name, by_image) = ("names may not start with deny", "this image is forbidden");
    let mut expected =
        vec![format!("configmaps deny-2: {by_name}"), format!("configmaps deny-3: {by_name}")];
    expected.extend(
        ["Deployment/bad", "Deployment/bad", "Deployment/bad", "bare-0", "bare-1"]
            .map(|it| format!("pods {it}: {by_image}")),
    );
    assert_eq!(
        findings["denied"].as_array().unwrap().iter().map(brief).collect::<Vec<_>>(),
        expected
    );
    assert_eq!(
        (ran.code, &findings["totals"]["allowed"], &findings["failures"]),
        (Some(1), &json!(493), &json!([]))
    );
}

fn assert_counts_the_500(logs: &str) -> String {
    let report = failopen(&["report", "-o", "json"], logs);
    assert_eq!(
        ["admitted", "rejectedLater"].map(|key| report.json()["totals"][key].clone()),
        [500, 1]
    );
    report.ok()
}

#[tokio::test(flavor = "multi_thread")]
async fn recheck_and_the_audit_log_find_what_got_in_after_every_pod_is_deleted() {
    let (site, tenant) = install("lost", true).await;
    let connections = site.force_connections();
    outage(&site, &tenant).await;
    eventually("the Event", async || {
        kubectl(&format!("-n {tenant} describe pod bare-0"), "")
            .contains("CREATE of pods bare-0 was admitted without the webhook's check")
    })
    .await;
    signal(&site.pods("webhook").await, "STOP");
    let during = failopen(
        &["recheck", "lost", "--since", "1h", "--rate", "1", "--report", "-"],
        r#"{"denied": [{"operation": "CREATE", "resource": "pods", "namespace": "lost-tenant", "name": "bare-0"}], "mutated": [], "neverRechecked": [], "leftToFailurePolicy": []}"#,
    );
    assert!(
        during.code == Some(1)
            && during.out.contains("Not checked: 1")
            && during.out.contains(r#"rule "r" answered"#),
        "{}",
        during.out
    );
    let logs = || site.kubectl("logs -l app=webhook -c failopen --tail=-1 --prefix");
    assert_counts_the_500(&(logs() + &audit_log(&tenant)));

    site.kubectl("delete pods --all --force --grace-period=0");
    recover(&site, &tenant, true).await;
    connections.finish().await;
    assert_finds_the_seven("lost", &["--since", "1h"], "");
    assert_finds_the_seven(
        "lost/webhook",
        &["--report", "-"],
        &assert_counts_the_500(&audit_log(&tenant)),
    );
    let of_new_pods = failopen(&["report", "--strict", "--since", "1h"], &logs());
    println!("{}", of_new_pods.out);
    assert!(
        of_new_pods.code == Some(1) && of_new_pods.out.contains("no log here covers this time")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn recheck_finds_the_same_after_an_outage_under_ignore_with_no_proxy() {
    let (site, tenant) = install("ignored", false).await;
    outage(&site, &tenant).await;
    site.kubectl("delete pods --all --force --grace-period=0");
    recover(&site, &tenant, false).await;
    assert_counts_the_500(&audit_log(&tenant));
    assert_finds_the_seven("ignored", &["--since", "1h"], "");
    if !full() {
        return;
    }
    let peak = || {
        let script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=sys.stderr); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
        let command = [
            "-c",
            script,
            &binary().display().to_string(),
            "recheck",
            "ignored",
            "--since=1h",
            "--rate=1000",
            // Other tests store objects of megabytes.
            "--namespace",
            &tenant,
        ];
        let ran = run("python3", &command, "");
        (
            ran.err.lines().find(|line| line.starts_with("Listed")).unwrap().to_owned(),
            ran.ok().trim().parse::<u64>().unwrap(),
        )
    };
    let few = peak();
    stream::iter(0..10_000)
        .for_each_concurrent(20, async |n| {
            assert_eq!(create(&tenant, &format!("more-{n}")).await.status, 201)
        })
        .await;
    let many = peak();
    println!("figure: the peak KiB of recheck: {few:?}, {many:?}");
    assert!(many.1 < few.1 * 5 / 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn recheck_names_a_missed_mutation_where_a_dry_run_through_the_apiserver_cannot() {
    let mut site = Installation::new("unmutated", 1).await;
    site.edit("ValidatingWebhookConfiguration", |it| {
        it["kind"] = "MutatingWebhookConfiguration".into();
        it["webhooks"][0]["clientConfig"]["service"]["path"] = "/mutate".into();
        it["webhooks"][0]["rules"][0]["resources"] = json!(["configmaps", "secrets"]);
        let by_group =
            json!({"name": "admins", "expression": "'system:masters' in request.userInfo.groups"});
        it["webhooks"][0]["matchConditions"].as_array_mut().unwrap().push(by_group);
    });
    assert_eq!(create("unmutated", "missed-1").await.status, 201);
    must(
        "POST",
        &site.core("secrets"),
        json!({"metadata": {"name": "deny-1"}, "stringData": {"k": "v"}}),
    )
    .await;
    site.install(&site.manifests).await;
    assert_eq!(create("unmutated", "checked-1").await.status, 201);
    let shown = failopen(&["recheck", "unmutated", "--since=1h", "-n=unmutated"], "").out;
    println!("{shown}");
    assert!(shown.contains("Denied: 1. Would be mutated: 1. Not checked: 0. Allowed: 1."));
    assert!(
        shown.contains("missed-1")
            && shown.contains("/metadata/labels")
            && shown.contains("(withheld")
    );
    assert_eq!(
        call(
            "POST",
            &site.core("configmaps?dryRun=All"),
            json!({"metadata": {"name": "missed-1"}})
        )
        .await
        .status,
        409
    );
    assert!(
        shown.contains("matchCondition admins") && shown.contains("leave out 2 changed objects")
    );

    // None of these may pass for an all-clear.
    let recheck =
        |flags: &[&str], input: &str| failopen(&[&["recheck", "unmutated"], flags].concat(), input);
    recheck(&["--since=1h", "-n", "typo"], "").fails_with("no namespace typo");
    recheck(&["--since=2999-01-01T00:00:00Z"], "").fails_with("in the future");
    let of_no_log = recheck(&["--report=-"], &failopen(&["report", "-o", "json"], "").ok());
    assert!(of_no_log.code == Some(1) && of_no_log.out.contains("the report has gaps"));
    for (resource, flags) in
        [("pods/exec", &["--since=1h"][..]), ("namespaces", &["--since=1h", "-n=unmutated"])]
    {
        let only =
            json!([{"op": "add", "path": "/webhooks/0/rules/0/resources", "value": [resource]}]);
        must("PATCH", &site.configuration().replace("validating", "mutating"), only).await;
        let ran = recheck(flags, "");
        assert!(ran.code == Some(1) && ran.out.contains("nothing to recheck"), "{resource}");
    }
    kubectl("delete mutatingwebhookconfiguration unmutated", "");
}

#[tokio::test(flavor = "multi_thread")]
async fn recheck_counts_a_waived_denial_as_a_denial() {
    let site = Installation::new("waived", 1).await;
    let rules = "rules: [{name: r, waive: [{message: 'deny-2: .*', until: 2099-12-31}]}]";
    site.install(&site.injected("", rules)).await;
    assert_eq!(create("waived", "deny-2").await.status, 201);
    let ran = failopen(&["recheck", "waived", "--since", "1h"], "");
    assert!(ran.code == Some(1) && ran.out.contains("Denied: 1."), "{}", ran.out);
    assert!(ran.out.contains(r#"rule "r" waives this denial"#), "{}", ran.out);
}

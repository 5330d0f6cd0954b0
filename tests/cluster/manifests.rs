//! What `deploy/` ships and what `inject` writes, before the real tools.

use serde_json::json;

use crate::api::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn the_example_installs_as_documented() {
    kubectl("apply -k deploy/example", "");
    run(project("deploy/example/make-certificate"), &[], "").ok();
    kubectl("-n failopen-demo rollout status deployment/webhook --timeout=180s", "");
    namespace("shop", json!({"failopen-demo": "checked"})).await;
    eventually("a verdict", async || create("shop", "deny-me").await.status == 403).await;
    kubectl("-n failopen-demo rollout status deployment/failopen-standby --timeout=180s", "");
    assert!(
        failopen(&["doctor", "failopen-demo"], "").ok().ends_with(")\n1 webhook, 0 findings\n")
    );
    kubectl("-n failopen-demo scale deployment/webhook --replicas=0", "");
    let pods = async || kubectl("-n failopen-demo get pods -o name", "").lines().count();
    eventually("only the standby to be left", async || pods().await == 2).await;
    let admitted = async || {
        warnings(&create("shop", &format!("deny-{}", fastrand::u32(..))).await)
            .contains(r#"rule "shop""#)
    };
    eventually("a fallback", admitted).await;
    let logs = kubectl(
        "-n failopen-demo logs -l app=webhook -c failopen --tail=-1 --prefix --timestamps",
        "",
    );
    assert!(failopen(&["report"], &logs).ok().contains("Never rechecked ("));
    kubectl("delete -k deploy/example --wait=false", "");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_apiserver_accepts_each_injected_shape_and_reads_it_as_the_original() {
    namespace("ops", json!({})).await;
    let dry_run = |manifests: &str| {
        let is_known =
            |text: &&str| !text.contains("cert-manager.io/v1") && !text.contains("coreos.com/v1");
        let manifests = manifests.replace("namespace: policy", "namespace: ops");
        let known: Vec<&str> = manifests.split("---\n").filter(is_known).collect();
        kubectl(
            "-n ops apply --dry-run=server --validate=strict -o jsonpath={..spec} -f -",
            &known.join("---\n"),
        )
    };
    for (file, flags) in SHAPES {
        let command = format!("inject --image failopen:local {flags} {file}");
        let injected = failopen(&command.split_whitespace().collect::<Vec<_>>(), "").ok();
        assert!(dry_run(&injected).contains("failopen-config"));
        let without_addresses = |specs: String| {
            regex::Regex::new(r"10\.96\.[0-9.]+").unwrap().replace_all(&specs, "").into_owned()
        };
        let removed = failopen(&["inject", "--remove", "-"], &injected).ok();
        assert_eq!(without_addresses(dry_run(&removed)), without_addresses(dry_run(&read(file))));
    }
}

#[test]
fn the_chart_takes_the_released_values() {
    let words = "template deploy/chart -f tests/released/values.yaml \
        --set image=kept,tlsSecret=pair,webhook.url=https://webhook.policy.svc,webhook.caSecret=ca";
    for helm in ["helm3", "helm4"] {
        let rendered = run(helm, &words.split_whitespace().collect::<Vec<_>>(), "").ok();
        failopen(&["check", "--strict", "-"], &rendered).ok();
    }
}

#[test]
fn it_is_a_post_renderer_for_helm_3_and_4() {
    let home = tempfile::tempdir().unwrap();
    let script = format!(
        "cd '{}'; mkdir -p chart/templates bin; ln -s '{}' bin/failopen; cp '{}' chart/templates
         printf 'apiVersion: v2\\nname: chart\\nversion: 1.0.0\\n' >chart/Chart.yaml
         export PATH=$PWD/bin:$PATH HELM_DATA_HOME=$PWD/data HELM_CACHE_HOME=$PWD/cache
         helm3 template chart --post-renderer failopen --post-renderer-args inject --post-renderer-args --image=three --post-renderer-args --standby
         helm4 plugin install '{}' >&2
         helm4 template chart --post-renderer failopen --post-renderer-args --image=four --post-renderer-args --standby",
        home.path().display(),
        binary().display(),
        project("deploy/example/webhook.yaml"),
        project("deploy/helm-plugin"),
    );
    let rendered = run("sh", &["-ec", &script], "").ok();
    assert!(rendered.contains("image: three") && rendered.contains("image: four"), "{rendered}");
    assert_eq!(rendered.matches("kind: ConfigMap").count(), 2);
    assert!(rendered.contains("name: webhook-standby"), "{rendered}");
}

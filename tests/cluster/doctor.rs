//! `failopen doctor` finds each planted fault, and nothing else.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

fn findings() -> Vec<String> {
    let ran = failopen(&["doctor", "--output", "json", "doctor"], "");
    let webhook = ran.json()["webhooks"][0].take();
    let mut checks: Vec<String> = webhook["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["check"].as_str().unwrap().into())
        .collect();
    assert_eq!(ran.code, Some((!checks.is_empty()).into()));
    checks.sort();
    checks
}

#[tokio::test(flavor = "multi_thread")]
async fn it_finds_each_planted_fault_and_nothing_on_a_healthy_installation() {
    let site = Installation::new("doctor", 1).await;
    for manifests in [site.manifests.clone(), site.injected("", ALLOWING)] {
        site.install(&manifests).await;
        let report = failopen(&["doctor", "doctor"], "").ok();
        assert!(report.ends_with("\n1 webhook, 0 findings\n") && !report.contains("not checked"));
        assert_eq!(report.contains("warning: no-standby"), manifests != site.manifests, "{report}");
    }

    let (other, key) = (Ca::new(), rcgen::KeyPair::generate().unwrap());
    for (leaf, expected) in [
        (other.issue("webhook.doctor.svc"), "ca-bundle"),
        (site.ca.issue("webhook.elsewhere.svc"), "certificate-name"),
        (site.ca.issue_with("webhook.doctor.svc", &key, 2001), "certificate-expiry"),
    ] {
        site.store("webhook-server-cert", &site.ca, &leaf).await;
        assert_eq!(findings(), [expected]);
    }
    site.issue(&site.ca).await;

    let (configuration, service, config_map) = (
        site.configuration(),
        site.core("services/webhook"),
        site.core("configmaps/webhook-failopen"),
    );
    let rules = |rules: &str| {
        json!(format!("version: 1\nupstream: {{url: 'https://127.0.0.1:9443'}}\n{rules}"))
    };
    let own_pods = merged(
        get(&configuration).await["webhooks"][0].take(),
        &json!({"matchConditions": null, "rules": [rule("", "pods")]}),
    );
    for (object, pointer, value, expected) in [
        (&configuration, "/webhooks/0/timeoutSeconds", json!(3), "rule-timeout"),
        (&configuration, "/webhooks/0/failurePolicy", json!("Ignore"), "failure-policy"),
        (&configuration, "/webhooks/0/clientConfig/service/name", json!("absent"), "service"),
        (&configuration, "/webhooks/0", own_pods, "own-pods"),
        (&service, "/spec/ports/0/targetPort", json!(9443), "bypassed"),
        (&service, "/spec/selector/app", json!("absent"), "endpoints"),
        (
            &config_map,
            "/data/config.yaml",
            rules(
                "rules: [{name: r, match: {paths: /validate}, timeout: 1s, fallback: {action: allow, mutate: {labels: {a: b}}}}]",
            ),
            "mutate-on-validating",
        ),
        (&config_map, "/data/config.yaml", rules("shutdown: {timeout: 45s}"), "grace-period"),
        (&config_map, "/data/config.yaml", rules("rulez: []"), "config"),
    ] {
        let healthy = get(object).await.pointer(pointer).unwrap().clone();
        let set = async |value: Value| {
            must("PATCH", object, json!([{"op": "replace", "path": pointer, "value": value}])).await
        };
        set(value).await;
        eventually(expected, async || findings() == [expected]).await;
        set(healthy).await;
        eventually("health", async || findings().is_empty()).await;
    }

    let remove =
        |list| json!({"op": "remove", "path": format!("/spec/template/spec/{list}/0/lifecycle")});
    must(
        "PATCH",
        "/apis/apps/v1/namespaces/doctor/deployments/webhook",
        json!([remove("containers"), remove("initContainers")]),
    )
    .await;
    site.settle("webhook").await;
    assert_eq!(findings(), ["hooks", "hooks"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_finds_what_selects_a_standby_from_outside_the_manifests() {
    let site = Installation::new("selected", 1).await;
    site.install(&site.injected("--standby=1", ALLOWING)).await;
    site.settle("webhook-standby").await;
    site.kubectl("expose deployment/webhook --name=metrics --port=8080");
    site.kubectl("create poddisruptionbudget other --selector=app=webhook --min-available=1");
    let report = failopen(&["doctor", "selected"], "").out;
    for expected in ["Service metrics sends port 8080", "(other, webhook-standby)", "2 findings"] {
        assert!(report.contains(expected), "{report}");
    }
}

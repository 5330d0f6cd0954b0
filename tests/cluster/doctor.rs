//! `failopen doctor` finds each planted fault, and nothing else.

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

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
    let stored = get(&config_map).await["data"]["config.yaml"].take();
    let rules = |rules: &str| json!(stored.as_str().unwrap().replace(ALLOWING, rules));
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
async fn it_finds_an_image_that_cannot_run_while_the_old_pods_serve() {
    let site = Installation::new("stalled", 1).await;
    site.install(&site.manifests).await;
    apply(&site.injected("", "rules: []").replace("failopen:local", "failopen:absent"));
    let by_webhook = get(&site.configuration()).await["webhooks"][0]["name"].take();
    let by_webhook = by_webhook.as_str().unwrap();
    assert!(failopen(&["doctor", by_webhook], "").out.contains("configuration/stalled "));
    let report = || failopen(&["doctor", "stalled"], "");
    eventually("the image's error", async || report().out.contains("is not running: ")).await;
    let report = report();
    for expected in ["not-running", "unprotected-pods", "warning: no-rules", "2 findings"] {
        assert!(report.code == Some(1) && report.out.contains(expected), "{}", report.out);
    }
    assert!(failopen(&["status", "stalled"], "").out.contains("its proxy is not running: "));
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

#[tokio::test(flavor = "multi_thread")]
async fn it_reaches_the_cluster_through_a_proxy_and_with_oidc_as_kubectl_does() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    // Whatever host is asked for, it leads to the apiserver.
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut caller, mut line) = (BufReader::new(tcp), String::new());
                while !line.ends_with("\r\n\r\n") && caller.read_line(&mut line).await? > 0 {}
                caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
                let mut apiserver = tokio::net::TcpStream::connect(API.0.address).await?;
                tokio::io::copy_bidirectional(&mut caller, &mut apiserver).await
            });
        }
    });
    let admin = documents(&std::fs::read_to_string(std::env::var("KUBECONFIG").unwrap()).unwrap())
        .remove(0);
    let reaches = |cluster: Value, user: Option<Value>, environment: &str| {
        let (mut config, file) = (admin.clone(), tempfile::NamedTempFile::new().unwrap());
        json_patch::merge(&mut config["clusters"][0]["cluster"], &cluster);
        user.into_iter().for_each(|user| config["users"][0]["user"] = user);
        std::fs::write(&file, config.to_string()).unwrap();
        let command = format!(
            "env -u https_proxy -u no_proxy -u HTTPS_PROXY -u NO_PROXY {environment} \"$0\" doctor --kubeconfig \"$1\" absent"
        );
        run("sh", &["-c", &command, binary().to_str().unwrap(), file.path().to_str().unwrap()], "")
            .err
    };
    let has_listed = |error: String| error.contains("no webhook configuration named absent");
    // Nothing listens on that port, so only the proxy leads anywhere.
    let far = |more: Value| {
        merged(json!({"server": "https://10.244.0.1:1", "tls-server-name": "127.0.0.1"}), &more)
    };
    assert!(!has_listed(reaches(far(json!({})), None, "")));
    assert!(has_listed(reaches(far(json!({"proxy-url": url})), None, "")));
    assert!(has_listed(reaches(far(json!({})), None, &format!("HTTPS_PROXY={url}"))));
    assert!(!has_listed(reaches(
        far(json!({})),
        None,
        &format!("HTTPS_PROXY={url} NO_PROXY=10.0.0.0/8")
    )));
    assert!(has_listed(reaches(json!({}), None, "HTTPS_PROXY=http://127.0.0.1:1")));

    // The apiserver takes a service account's token where it would take an identity provider's.
    namespace("oidc", json!({})).await;
    kubectl(
        "create clusterrolebinding oidc --clusterrole=cluster-admin --serviceaccount=oidc:default",
        "",
    );
    let config = json!({"id-token": kubectl("-n oidc create token default", "").trim(), "client-id": "a", "idp-issuer-url": "https://127.0.0.1:1"});
    let user = json!({"auth-provider": {"name": "oidc", "config": config}});
    eventually("the binding", async || has_listed(reaches(json!({}), Some(user.clone()), "")))
        .await;
}

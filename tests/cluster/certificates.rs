//! Wrong certificates, before the real apiserver and kubelet.

use serde_json::{Value, json};

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// `net/tls/trust.rs` holds the proxy to the same verdicts.
#[tokio::test(flavor = "multi_thread")]
async fn go_gives_the_sample_chains_their_recorded_verdicts() {
    let folder = tempfile::tempdir().unwrap();
    run(project("tests/certificates/make"), &[folder.path().to_str().unwrap()], "").ok();
    let file = |name: &str, kind: &str| {
        std::fs::read_to_string(folder.path().join(format!("{name}.{kind}"))).unwrap()
    };
    namespace("ns", json!({})).await;
    let service = json!({"metadata": {"name": "w"}, "spec": {"type": "ExternalName", "externalName": "localhost"}});
    must("POST", "/api/v1/namespaces/ns/services", service).await;
    for (number, line) in read("tests/certificates/verdicts").lines().enumerate() {
        let [bundle, chain, verdict] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let webhook = Webhook::start(Some(
            Leaf { cert: file(chain, "crt"), key: file(chain, "key") }.server(),
        ));
        let client = json!({"service": {"namespace": "ns", "name": "w", "port": webhook.port}, "caBundle": base64(file(bundle, "crt"))});
        let entry = json!({
            "name": "w.example.com", "clientConfig": client, "rules": [rule("", "configmaps")], "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "ns"}}, "admissionReviewVersions": ["v1"],
        });
        register("Validating", "chains", vec![entry]).await;
        let reply = create("ns", &format!("deny-{number}")).await;
        let seen = (reply.status == 403, message(&reply).contains("x509"));
        assert_eq!(
            seen,
            (verdict == "trusted", verdict == "refused"),
            "{line}: {}",
            message(&reply)
        );
    }
    kubectl("delete validatingwebhookconfiguration chains", "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_injection_stalls_the_rollout_fails_no_call_and_is_named() {
    let mut site = Installation::new("wrong", 2).await;
    site.add_probes();
    site.install(&site.manifests).await;
    site.store(
        "authority",
        &site.ca,
        &Leaf { cert: site.ca.pem(), key: site.ca.0.key().serialize_pem() },
    )
    .await;
    let (load, connections) = (writers(&site.name), site.force_connections());
    for (flags, unready, finding) in [
        (
            "--secret authority",
            "is not for webhook.wrong.svc",
            "Secret authority is not for webhook.wrong.svc",
        ),
        (
            "--cert-key cert --key-key key",
            "No such file",
            "has no key cert (it has ca.crt, tls.crt, tls.key)",
        ),
        ("--secret absent", "No such file", "Secret absent does not exist"),
    ] {
        apply(&site.injected(&format!("{flags} --mount-secret --standby=1"), ALLOWING));
        let is_new = |pod: &&Value| {
            let wanted = flags.split(' ').nth(1).unwrap();
            pod["metadata"]["deletionTimestamp"].is_null()
                && pod["spec"]["volumes"].to_string().contains(&format!("\"{wanted}\""))
        };
        for deployment in ["webhook", "webhook-standby"] {
            eventually(unready, async || match site.pods(deployment).await.iter().find(is_new) {
                Some(pod) if pod["status"]["podIP"].is_string() => {
                    assert!(!is_ready(pod));
                    plain(address(pod, 9544), "GET /readyz")
                        .await
                        .is_ok_and(|it| it.1.contains(unready))
                }
                _ => false,
            })
            .await;
        }
        let report = failopen(&["doctor", "wrong"], "");
        assert!(report.code == Some(1) && report.out.contains(finding), "{}", report.out);
    }
    load.finish().await.report("three wrong injections").assert_all_ok();
    connections.finish().await;
}

//! Rotating a certificate and editing rules lose nothing.

use std::fs;

use aws_lc_rs::encoding::AsDer;
use rcgen::KeyPair;

use crate::support::*;

async fn until_served(proxy: &Proxy, leaf: &Leaf) {
    eventually("the new certificate", async || {
        proxy.server.certificate().await.as_ref() == Some(&leaf.chain()[0])
    })
    .await;
}

/// Most updates come as the kubelet's do; every tenth is written in place or renamed over.
fn update(proxy: &Proxy, round: usize, volume: &str, files: &[(&str, &str)]) {
    let path = |name: &str| proxy.plan.path(volume).join(name);
    for (name, text) in files {
        match round % 20 {
            3 => fs::write(path(name), text).unwrap(),
            13 => fs::write(path("new"), text)
                .and_then(|()| fs::rename(path("new"), path(name)))
                .unwrap(),
            _ => return swap(&proxy.plan.path(volume), files),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_rotations_and_a_hundred_edits_lose_no_call() {
    let (webhook, proxy) = start("").await;
    webhook.script(|seen| {
        if seen.name() == "broken" { Act::Send(http(500, "", "")) } else { seen.allow() }
    });
    let rule_in_force = async || {
        proxy.ask(&review_in("probe", "broken")).await.json["response"]["auditAnnotations"]["failopen-rule"].clone()
    };
    let (load, mut slowest, mut broken) = (Load::start(&proxy.server), ms(0), 0);
    for round in 0..100 {
        let (leaf, name) = (proxy.plan.ca.issue(NAME), format!("round-{round}"));
        let config = proxy.config(&format!(
            "rules: [{{name: {name}, timeout: 9s, fallback: {{action: allow, confirm: false}}}}]"
        ));
        if round % 7 == 6 {
            let before = (proxy.server.certificate().await, rule_in_force().await);
            let (bad_pair, bad_config) = match broken % 4 {
                0 => (
                    Leaf { key: proxy.plan.ca.issue(NAME).key, ..leaf },
                    config.replace("timeout", "timeuot"),
                ),
                1 => (Leaf { cert: String::new(), key: String::new() }, String::new()),
                2 => (Leaf { cert: leaf.cert[..200].into(), ..leaf }, config.replace("}]", "")),
                _ => (
                    proxy.plan.ca.issue_with(NAME, &KeyPair::generate().unwrap(), 2001),
                    config.replace("tls.crt", "absent.crt"),
                ),
            };
            update(&proxy, round, "tls", &bad_pair.files());
            update(&proxy, round, "config", &[("config.yaml", &bad_config)]);
            broken += 1;
            proxy.until_events("reload_failed", 2 * broken).await;
            assert_eq!((proxy.server.certificate().await, rule_in_force().await), before);
            continue;
        }
        let start = Instant::now();
        update(&proxy, round, "tls", &leaf.files());
        update(&proxy, round, "config", &[("config.yaml", &config)]);
        until_served(&proxy, &leaf).await;
        eventually("the new rule", async || rule_in_force().await == name).await;
        slowest = slowest.max(start.elapsed());
    }
    load.finish().await.report("100 rotations and 100 edits").assert_all_ok();
    println!("figure: the slowest good update took {slowest:.0?}; {broken} of each were broken");
    // A bound on time belongs to the measured run, on a machine with nothing else to do.
    assert!(slowest < ms(setting("RELOAD_WITHIN_MS", 60_000)));
    for source in [r#"source="config""#, r#"source="certificate""#] {
        assert_eq!(proxy.metric("reloads_total", &[source, "failure"]).await, broken as f64);
        assert_eq!(
            proxy.metric("reloads_total", &[source, "success"]).await,
            (100 - broken) as f64
        );
    }
}

#[tokio::test]
async fn a_reload_is_in_force_once_it_is_logged() {
    let (webhook, proxy) = start("").await;
    webhook.refuse().await;
    // These take a while to put in force.
    let others = String::from_iter((0..300).map(|n| {
        format!("{{name: other-{n}, match: {{namespaces: [other-{n}]}}, fallback: deny}}, ")
    }));
    let (mut caller, review) = (proxy.server.caller(), review("secret-create"));
    for round in 0..10 {
        proxy.configure(&format!("rules: [{others}{{name: r{round}, fallback: deny}}]")).await;
        let reply = caller.ask(&review).await.unwrap();
        assert_eq!(reply.summary(), format!("denied by r{round} deny unavailable"));
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", base64(der))
}

#[tokio::test]
async fn every_usual_form_of_key_is_served() {
    let (_webhook, proxy) = start("").await;
    let rsa =
        || KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048).unwrap();
    let leaf = |key: &KeyPair| proxy.plan.ca.issue_with(NAME, key, 4000);
    let mut leaves =
        vec![leaf(&rsa()), leaf(&KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap())];
    // PKCS#8 wraps the PKCS#1 key in a header of 26 bytes.
    let key = rsa();
    leaves.push(Leaf { key: pem("RSA PRIVATE KEY", &key.serialized_der()[26..]), ..leaf(&key) });
    for (algorithm, signing) in [
        (&rcgen::PKCS_ECDSA_P256_SHA256, &aws_lc_rs::signature::ECDSA_P256_SHA256_ASN1_SIGNING),
        (&rcgen::PKCS_ECDSA_P384_SHA384, &aws_lc_rs::signature::ECDSA_P384_SHA384_ASN1_SIGNING),
        (&rcgen::PKCS_ECDSA_P521_SHA512, &aws_lc_rs::signature::ECDSA_P521_SHA512_ASN1_SIGNING),
    ] {
        let key = KeyPair::generate_for(algorithm).unwrap();
        let parsed =
            aws_lc_rs::signature::EcdsaKeyPair::from_pkcs8(signing, key.serialized_der()).unwrap();
        let sec1 = pem("EC PRIVATE KEY", parsed.private_key().as_der().unwrap().as_ref());
        let with_parameters = pem("EC PARAMETERS", b"\x06\x05\x2b\x81\x04\x00\x22") + &sec1;
        leaves.extend([
            leaf(&key),
            Leaf { key: sec1, ..leaf(&key) },
            Leaf { key: with_parameters.replace('\n', "\r\n"), ..leaf(&key) },
        ]);
    }
    let intermediate = proxy.plan.ca.intermediate();
    let issued = intermediate.issue(NAME);
    leaves.push(Leaf { cert: issued.cert + &intermediate.pem(), ..issued });
    for leaf in leaves {
        swap(&proxy.plan.path("tls"), &leaf.files());
        until_served(&proxy, &leaf).await;
    }
    assert_eq!(proxy.metric("certificate_expiry_timestamp_seconds", &[]).await, 64_060_588_800.0);
}

#[tokio::test]
async fn it_starts_with_nothing_and_becomes_ready_as_the_parts_come() {
    let (webhook, plan) = (Webhook::start(None), Plan::new(NAME));
    webhook.refuse().await;
    fs::remove_dir_all(plan.path("tls")).unwrap();
    let proxy = plan.spawn(&webhook.url(), "");
    assert_eq!(proxy.admin("GET /healthz").await.0, 200);
    let unready_for = async |reason: &str| {
        eventually(reason, async || matches!(proxy.admin("GET /readyz").await, (503, text) if text.contains(reason))).await;
    };
    unready_for("tls.crt: No such file").await;
    swap(&proxy.plan.path("tls"), &[("tls.crt", ""), ("tls.key", "")]);
    unready_for("no certificate in PEM").await;
    swap(&proxy.plan.path("tls"), &proxy.plan.ca.issue(NAME).files());
    unready_for("the webhook has not accepted").await;
    webhook.listen();
    proxy.until_readyz(200).await;
    webhook.refuse().await;
    assert_eq!(
        (proxy.ask(&review("pod-create")).await.status, proxy.admin("GET /readyz").await.0),
        (502, 200)
    );
}

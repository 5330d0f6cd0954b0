//! A proxy that has been wired up wrongly is not ready, says why, and admits nothing.

use rustls::server::WebPkiClientVerifier;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const RULES: &str = "rules: [{name: r, timeout: 5s, fallback: allow}]";

async fn until_unready_for(proxy: &Proxy, reason: &str) {
    eventually(reason, async || {
        let (status, body) = proxy.admin("GET /readyz").await;
        assert_eq!(status, 503, "it was ready for a moment");
        body.contains(reason)
    })
    .await;
}

async fn assert_unusable(proxy: &Proxy, reason: &str) {
    until_unready_for(proxy, reason).await;
    for _ in 0..10 {
        assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "HTTP 502");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_that_cannot_serve_the_service_is_never_served() {
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.before = format!("export FAILOPEN_SERVER_NAME={NAME}");
    let (volume, good) = (plan.path("tls"), plan.ca.issue(NAME));
    swap(&volume, &Leaf { cert: plan.ca.pem(), key: plan.ca.0.key().serialize_pem() }.files());
    let proxy = plan.spawn(&webhook.url(), "");
    until_unready_for(&proxy, "is not for webhook.test.svc").await;

    swap(&volume, &good.files());
    proxy.until_readyz(200).await;
    swap(&volume, &proxy.plan.ca.issue("other.test.svc").files());
    proxy.until_events("reload_failed", 2).await;
    assert_eq!(proxy.server.certificate().await, good.chain().pop());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_requires_a_client_certificate_is_no_outage() {
    let ca = Ca::new();
    let (leaf, client) = (ca.issue(NAME), ca.issue("client"));
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots(&ca.pem()), provider()).build().unwrap();
    let tls = server_builder()
        .with_client_cert_verifier(verifier)
        .with_single_cert(leaf.chain(), leaf.private_key());
    let webhook = Webhook::start(Some(tls.unwrap()));
    assert_unusable(&Plan::new(NAME).spawn(&webhook.url(), RULES), "upstream.clientCertFile").await;

    let mut plan = Plan::new(NAME);
    swap(&plan.path("client"), &client.files());
    plan.upstream = ", clientCertFile: ../client/tls.crt, clientKeyFile: ../client/tls.key".into();
    assert_eq!(
        plan.start(&webhook, RULES).await.ask(&review_in("a", "deny")).await.summary(),
        "denied"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_is_one_that_speaks_only_http_2() {
    let mut tls = Ca::new().issue(NAME).server();
    tls.alpn_protocols = vec![b"h2".into()];
    let webhook = Webhook::start(Some(tls));
    assert_unusable(&Plan::new(NAME).spawn(&webhook.url(), RULES), "serve HTTP/1.1").await;

    // Go lets an HTTP/1.1 client through the handshake, and then sends it a SETTINGS frame.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut tcp, _)) = listener.accept().await {
            let _ = tcp.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await;
        }
    });
    assert_unusable(&Plan::new(NAME).spawn(&url, RULES), "only HTTP/2").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_that_has_never_completed_a_handshake_is_not_the_webhook() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Plan::new(NAME).spawn(&format!("https://{}", silent.local_addr().unwrap()), RULES);
    until_unready_for(&proxy, "serves TLS on that port").await;
    let plain = format!("https://{}", proxy.admin);
    assert_unusable(&Plan::new(NAME).spawn(&plain, RULES), "serves TLS on that port").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_binds_only_the_pods_address_is_reached() {
    // To the proxy, the webhook's 127.0.0.1 is the pod's address and 127.0.0.2 is loopback.
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.before = "export FAILOPEN_POD_IP=127.0.0.1".into();
    let proxy = plan.spawn(&webhook.url().replace("127.0.0.1", "127.0.0.2"), RULES);
    proxy.until_readyz(200).await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
    webhook.refuse().await;
    assert_eq!(
        proxy.ask(&review_in("a", "deny")).await.summary(),
        "allowed by r allow unavailable"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn on_loopback_an_x509_v1_certificate_will_do() {
    let plan = Plan::new(NAME);
    let script = "cd \"$0\"; openssl req -newkey rsa:2048 -nodes -keyout key -subj /CN=old -out csr; openssl x509 -req -in csr -key key -out cert";
    run("sh", &["-ec", script, plan.folder.path().to_str().unwrap()], "").ok();
    let [cert, key] = ["cert", "key"].map(|file| std::fs::read_to_string(plan.path(file)).unwrap());
    let leaf = Leaf { cert, key };
    let key = provider().key_provider.load_private_key(leaf.private_key()).unwrap();
    let pair =
        rustls::sign::SingleCertAndKey::from(rustls::sign::CertifiedKey::new(leaf.chain(), key));
    let webhook = Webhook::start(Some(
        server_builder().with_no_client_auth().with_cert_resolver(std::sync::Arc::new(pair)),
    ));
    assert_eq!(
        plan.start(&webhook, RULES).await.ask(&review_in("a", "deny")).await.summary(),
        "denied"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_that_mistypes_the_port_is_no_outage() {
    let ((webhook, proxy), closed) = (start(RULES).await, Webhook::start(None));
    closed.refuse().await;
    let mistyped =
        proxy.config(RULES).replace(&format!(":{}", webhook.port), &format!(":{}", closed.port));
    swap(&proxy.plan.path("config"), &[("config.yaml", &mistyped)]);
    proxy.until_events("configured", 2).await;
    assert_unusable(&proxy, &format!(":{} yet; if it is running, check upstream.url", closed.port))
        .await;
    proxy.configure(RULES).await;
    proxy.until_readyz(200).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_that_takes_away_every_rule_is_loud() {
    let (_webhook, proxy) = start(RULES).await;
    proxy.configure("rules: []").await;
    assert_eq!(proxy.events("rules_removed")[0]["rules"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_on_loopback_gets_the_name_that_the_apiserver_would_ask_for() {
    let (leaf, mut by_name) =
        (Ca::new().issue(NAME), rustls::server::ResolvesServerCertUsingSni::new());
    let pair = rustls::sign::CertifiedKey::from_der(leaf.chain(), leaf.private_key(), &provider());
    by_name.add(NAME, pair.unwrap()).unwrap();
    let tls =
        server_builder().with_no_client_auth().with_cert_resolver(std::sync::Arc::new(by_name));
    let webhook = Webhook::start(Some(tls));
    let proxy = Plan::new(NAME).start(&webhook, RULES).await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_shares_no_cipher_suite_is_named_as_such() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let mut open = Vec::new();
        while let Ok((mut tcp, _)) = listener.accept().await {
            // The alert `handshake_failure`, as Go and OpenSSL send it.
            let _ = tcp.write_all(&[21, 3, 3, 0, 2, 2, 40]).await;
            open.push(tcp);
        }
    });
    assert_unusable(&Plan::new(NAME).spawn(&url, RULES), "cipher suite").await;
}

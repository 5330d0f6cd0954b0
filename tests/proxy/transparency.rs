//! With no rule in the way, the caller gets what it would get without the proxy.

use std::sync::atomic::Ordering::SeqCst;

use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;

use crate::support::*;

pub(crate) const ALLOW_ALL: &str = "rules: [{name: all, timeout: 5s, fallback: allow}]";

pub(crate) async fn http2(
    server: &Server,
) -> hyper::client::conn::http2::SendRequest<Full<bytes::Bytes>> {
    let mut tls = (*server.tls).clone();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let stream = Server { tls: tls.into(), ..server.clone() }.connect().await.unwrap();
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
    tokio::spawn(connection);
    sender
}

#[tokio::test]
async fn bytes_and_end_to_end_headers_pass_unchanged() {
    let (webhook, proxy) = start("").await;
    webhook.script(|_| {
        Act::Send(http(
            418,
            "X-Answer: a\r\nX-Answer: b\r\nKeep-Alive: timeout=5\r\n",
            b"\xff raw ",
        ))
    });
    let mut caller = proxy.server.caller();
    for entry in std::fs::read_dir(project("tests/reviews")).unwrap() {
        let body = std::fs::read(entry.unwrap().path()).unwrap();
        let request =
            http::Request::post("/a%2Fb//c?timeout=3s&x=%20").header("host", "name.ns.svc:443");
        let request = request
            .header("authorization", "Bearer t")
            .header("connection", "x-hop")
            .header("x-hop", "1");
        let reply = caller.send(request.body(body.clone().into()).unwrap()).await.unwrap();
        assert_eq!((reply.status, &reply.body[..]), (418, &b"\xff raw "[..]));
        let headers: Vec<_> =
            reply.headers.iter().map(|(name, value)| format!("{name}: {value:?}")).collect();
        assert_eq!(
            headers.iter().filter(|line| !line.starts_with("content-length")).collect::<Vec<_>>(),
            [r#"x-answer: "a""#, r#"x-answer: "b""#]
        );

        let seen = webhook.seen().pop().unwrap();
        let mut head: Vec<&str> = seen.head.trim().lines().collect();
        head.sort_unstable();
        let length = format!("content-length: {}", body.len());
        assert_eq!(
            head,
            [
                "POST /a%2Fb//c?timeout=3s&x=%20 HTTP/1.1",
                "authorization: Bearer t",
                &length,
                "host: name.ns.svc:443"
            ]
        );
        assert_eq!(seen.body, body);
    }
    assert_eq!(
        webhook.state.connections.load(SeqCst),
        2,
        "one readiness probe and one pooled connection"
    );
}

#[tokio::test]
async fn tls_1_2_and_1_3_and_http_2_reach_a_plain_webhook() {
    let webhook = Webhook::start(None);
    let proxy = Plan::new(NAME).start(&webhook, "").await;
    for version in [&rustls::version::TLS12, &rustls::version::TLS13] {
        let tls = client_builder(&proxy.plan.ca.pem(), &[version]).with_no_client_auth().into();
        let reply = Server { tls, ..proxy.server.clone() }
            .caller()
            .ask(&review("pod-create"))
            .await
            .unwrap();
        assert_eq!(reply.summary(), "allowed");
    }
    let request = http::Request::post("https://name.ns.svc/validate")
        .body(review_in("a", "deny").to_string().into())
        .unwrap();
    let body = http2(&proxy.server)
        .await
        .send_request(request)
        .await
        .unwrap()
        .collect()
        .await
        .unwrap()
        .to_bytes();
    assert!(str::from_utf8(&body).unwrap().contains("deny is refused"));
    assert!(webhook.seen().pop().unwrap().head.contains("host: name.ns.svc\r\n"));
}

#[tokio::test]
async fn other_requests_are_never_answered_for() {
    let (webhook, proxy) = start(ALLOW_ALL).await;
    webhook.refuse().await;
    let token = json!({"kind": "TokenReview", "apiVersion": "authentication.k8s.io/v1", "spec": {"token": "t"}});
    for body in [review("conversion-review"), token, json!("not a review")] {
        let reply = proxy.ask(&body).await;
        assert_eq!((reply.status, &reply.json["kind"]), (502, &json!("Status")));
    }
    assert_eq!(proxy.metric("reviews_total", &[r#"outcome="fallback""#]).await, 0.0);
}

#[tokio::test]
async fn without_a_rule_there_is_no_deadline() {
    let (webhook, proxy) = start("rules: [{name: defers}]").await;
    webhook.script(|seen| seen.allow().after(1500));
    let reply =
        proxy.server.caller().post("/?timeout=1s", review("pod-create").to_string()).await.unwrap();
    assert_eq!(reply.summary(), "allowed");
}

#[tokio::test]
async fn a_pooled_connection_that_the_webhook_closed_causes_no_fallback() {
    let (webhook, proxy) = start(ALLOW_ALL).await;
    let closes_when_idle =
        |seen: &Seen| Act::Close(http(200, "", seen.body_with(json!({"allowed": false}))));
    let closes_on_reuse =
        |seen: &Seen| if seen.turn == 0 { seen.deny("no") } else { Act::Close(Vec::new()) };
    let ends_by_closing = |seen: &Seen| {
        Act::Close(format!("HTTP/1.0 200 OK\r\n\r\n{}", seen.body_with(json!({}))).into())
    };
    for script in [closes_when_idle, closes_on_reuse, ends_by_closing] {
        webhook.script(script);
        let mut caller = proxy.server.caller();
        for _ in 0..50 {
            let reply = caller.ask(&review("secret-create")).await.unwrap();
            assert!(reply.status == 200 && reply.json["response"]["allowed"] != true, "{reply:?}");
        }
    }
    assert_eq!(proxy.metric("reviews_total", &[r#"outcome="fallback""#]).await, 0.0);
}

#[tokio::test]
async fn a_caller_that_leaves_takes_the_webhooks_call_with_it() {
    let (webhook, proxy) = start("").await;
    let review = review_in("a", "hang");
    tokio::select! {
        _ = proxy.ask(&review) => panic!("the webhook never answers"),
        () = webhook.until("the call", |it| it.in_flight() == 1) => {}
    }
    webhook.until("the call to end", |it| it.in_flight() == 0).await;
    assert_eq!(proxy.until_events("abandoned", 1).await[0]["name"], "hang");
}

#[tokio::test]
async fn certificates_are_demanded_and_verified_on_both_sides_and_their_files_reload() {
    let [callers, theirs, ours, stranger] = [(); 4].map(|()| Ca::new());
    let leaf = theirs.issue(NAME);
    let verifier =
        rustls::server::WebPkiClientVerifier::builder_with_provider(roots(&ours.pem()), provider())
            .build()
            .unwrap();
    let tls = server_builder()
        .with_client_cert_verifier(verifier)
        .with_single_cert(leaf.chain(), leaf.private_key());
    let webhook = Webhook::start(Some(tls.unwrap()));
    let mut plan = Plan::new(NAME);
    plan.tls = ", clientCAFile: ../callers.crt".into();
    plan.upstream = format!(
        ", caFile: ../theirs.crt, serverName: {NAME}, clientCertFile: ../ours/tls.crt, clientKeyFile: ../ours/tls.key"
    );
    plan.write("callers.crt", &callers.pem());
    plan.write("theirs.crt", &theirs.pem());
    swap(&plan.path("ours"), &ours.issue("proxy").files());
    let proxy = plan.start(&webhook, "").await;
    let status_as = async |ca: &Ca| {
        let (leaf, tls) =
            (ca.issue("apiserver"), client_builder(&proxy.plan.ca.pem(), rustls::ALL_VERSIONS));
        let tls = tls.with_client_auth_cert(leaf.chain(), leaf.private_key()).unwrap().into();
        Server { tls, ..proxy.server.clone() }
            .caller()
            .ask(&review("secret-create"))
            .await
            .ok()
            .map(|reply| reply.status)
    };
    assert_eq!((status_as(&callers).await, status_as(&stranger).await), (Some(200), None));
    assert!(proxy.server.caller().ask(&review("secret-create")).await.is_err());
    eventually("the count", async || {
        proxy.metric("tls_handshake_failures_total", &["clientCertificate"]).await == 2.0
    })
    .await;

    proxy.plan.write("callers.crt", &stranger.pem());
    eventually("the new client CA", async || status_as(&stranger).await == Some(200)).await;
    assert_eq!(status_as(&callers).await, None);
    for (ca, status) in [(&stranger, 502), (&theirs, 200)] {
        proxy.plan.write("theirs.crt", &ca.pem());
        eventually("the new upstream CA", async || status_as(&stranger).await == Some(status))
            .await;
    }
    swap(&proxy.plan.path("ours"), &stranger.issue("proxy").files());
    eventually("the new client certificate", async || status_as(&stranger).await == Some(502))
        .await;
}

//! The proxy is never the outage, and no flood or padding is a way around policy.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

/// A review in `namespace` whose object has this JSON text as its `spec`.
fn with_spec(namespace: &str, spec: &str) -> Bytes {
    let mut review = review_in(namespace, "big");
    (review["request"]["uid"], review["request"]["object"]["spec"]) = (json!("u"), json!("SPEC"));
    review["request"]["object"]["metadata"]["labels"] = json!({"tier": "web"});
    review.to_string().replace("\"SPEC\"", spec).into()
}

fn padded(namespace: &str, bytes: usize) -> Bytes {
    with_spec(namespace, &format!("\"{}\"", "x".repeat(bytes)))
}

fn allow_u(_: &Seen) -> Act {
    Act::Send(http(
        200,
        "",
        r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"u","allowed":true}}"#,
    ))
}

#[tokio::test(flavor = "multi_thread")]
async fn huge_and_deep_reviews_arrive_intact_and_only_the_deep_one_can_fall_back() {
    let rule = "{name: web, match: {paths: /, objectSelector: {matchLabels: {tier: web}}}, timeout: 9s, fallback: {action: allow, mutate: {labels: {a: b}}}}";
    let (webhook, proxy) = start(&format!(
        "rules: [{{name: closed, match: {{namespaces: closed}}, fallback: deny}}, {rule}]"
    ))
    .await;
    let (huge, deep) = (
        padded("a", 12_600_000),
        with_spec("a", &format!("{}1{}", r#"{"a":"#.repeat(2000), "}".repeat(2000))),
    );
    let ask = async |body: &Bytes| proxy.server.caller().post("/", body.clone()).await.unwrap();
    for body in [&huge, &deep] {
        webhook.script(allow_u);
        assert_eq!(ask(body).await.summary(), "allowed");
        assert!(webhook.seen()[0].body == *body);
    }
    webhook.refuse().await;
    assert_eq!(ask(&huge).await.summary(), "HTTP 502");
    assert_eq!(ask(&deep).await.summary(), "allowed by web allow unavailable");

    let refusal = ask(&padded("a", 33 << 20)).await;
    assert!(
        refusal.status == 413 && refusal.json["message"].to_string().contains("limits.bodyBytes"),
        "{refusal:?}"
    );
    assert_eq!(
        ask(&padded("closed", 33 << 20)).await.summary(),
        "denied by closed deny overloaded"
    );
    let mut announced = proxy.server.connect().await.unwrap();
    announced.write_all(b"POST / HTTP/1.1\r\nContent-Length: 9000000000\r\n\r\n").await.unwrap();
    let mut status = [0; 12];
    announced.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_under_one_rule_starves_no_other_and_is_not_a_timeout() {
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.upstream = ", maxInFlight: 8".into();
    let proxy = plan.start(&webhook, "limits: {connections: 64}\nrules: [{name: flood, match: {namespaces: flood}, timeout: 6s, fallback: allow}, {name: calm}]").await;
    let flood =
        join_all((0..60).map(async |_| proxy.ask(&review_in("flood", "hang")).await.summary()));
    let calm = async {
        eventually("a full queue", async || {
            metric_if_any(proxy.admin, "fallbacks_total", &["overloaded"]).await == Some(12.0)
        })
        .await;
        assert_eq!(proxy.ask(&review_in("calm", "deny")).await.summary(), "denied");
        assert_eq!(
            proxy.metric("upstream_queued", &[]).await,
            41.0,
            "it did not wait for the flood"
        );
        assert_eq!(webhook.state.most_in_flight.load(SeqCst), 8);
    };
    let (flood, ()) = tokio::join!(flood, calm);
    assert!(flood.iter().all(|summary| summary.starts_with("HTTP 50")), "{flood:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_hang_reviews_that_never_leave_the_queue_get_their_rules_action() {
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.upstream = ", maxInFlight: 8".into();
    let rules = "rules: [{name: open, match: {namespaces: open}, timeout: 5s, fallback: allow}, {name: closed, timeout: 5s, fallback: deny}]";
    let proxy = plan.start(&webhook, rules).await;
    webhook.script(|_| HANG);
    let flood = async |namespace| {
        let asks = (0..60).map(async |_| proxy.ask(&review_in(namespace, "hang")).await.summary());
        BTreeSet::from_iter(join_all(asks).await)
    };
    let (open, closed) = tokio::join!(flood("open"), flood("closed"));
    assert_eq!(open, ["allowed by open allow timeout".into()].into());
    assert!(closed.iter().all(|summary| summary.starts_with("denied by closed")), "{closed:?}");
    assert!(webhook.seen().len() < 60);
}

/// Connections that stop before the handshake, in the head, or in a body said to be large.
async fn stalled(server: &Server, count: usize) -> Vec<Box<dyn Send>> {
    let mut held: Vec<Box<dyn Send>> = Vec::new();
    for n in 0..count {
        let start: &[u8] = match n % 4 {
            0 => b"POST / HTTP/1.1\r\nHost: a",
            1 => b"POST /?timeout=30s HTTP/1.1\r\nContent-Length: 30000000\r\n\r\n{\"kind\":",
            _ => {
                held.push(Box::new(TcpStream::connect(server.address).await.unwrap()));
                continue;
            }
        };
        let mut stream = server.connect().await.unwrap();
        stream.write_all(start).await.and(stream.flush().await).unwrap();
        held.push(Box::new(stream));
    }
    held
}

/// The answer's status. Like Go, this takes an answer that comes while it is still writing.
async fn upload(server: Server, body: Bytes) -> Result<u16, Error> {
    let (mut from, mut to) = tokio::io::split(server.connect().await?);
    let head = format!("POST /?timeout=10s HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len());
    let write = async {
        let _ = (to.write_all(head.as_bytes()).await, to.write_all(&body).await, to.flush().await);
        sleep(ms(60_000)).await;
    };
    let mut line = [0; 12];
    tokio::select! {
        read = from.read_exact(&mut line) => Ok(read.map(|_| str::from_utf8(&line[9..]))??.parse()?),
        () = write => Err("no answer".into()),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn it_survives_large_reviews_and_stalled_connections_within_256_mib() {
    rlimit::increase_nofile_limit(8192).unwrap();
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    // With a cgroup that has a memory limit, the kernel is the judge as well as the peak below.
    plan.before = std::env::var("MEMORY_CGROUP")
        .map_or(String::new(), |cgroup| format!("echo $$ >'{cgroup}/cgroup.procs'"));
    webhook.script(|seen| if seen.review.is_null() { HANG } else { seen.by_name() });
    let proxy = plan.start(&webhook, "rules: [{name: all, timeout: 8s, fallback: allow}]").await;
    let held = stalled(&proxy.server, 2000).await;
    assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");

    let body = padded("a", 6_000_000);
    let burst =
        join_all((0..200).map(|_| tokio::spawn(upload(proxy.server.clone(), body.clone()))));
    let probes = async {
        for _ in 0..20 {
            assert_eq!(proxy.admin("GET /readyz").await.0, 200);
            assert_eq!(proxy.ask(&review_in("a", "deny")).await.summary(), "denied");
            sleep(ms(200)).await;
        }
    };
    let (statuses, ()) = tokio::join!(burst, probes);
    for status in statuses {
        // Refused for room, timed out at the webhook or, on a slow machine, still uploading.
        let status = status.unwrap().expect("every caller gets an answer");
        assert!(matches!(status, 503 | 504 | 408), "{status}");
    }
    drop(held);
    eventually("the buffers to empty", async || proxy.metric("buffered_bytes", &[]).await == 0.0)
        .await;
    println!(
        "figure: peak {} MiB, then {} MiB",
        proxy.memory("VmHWM") / 1024,
        proxy.memory("VmRSS") / 1024
    );
    assert!(proxy.memory("VmHWM") < 256 * 1024);
}

#[tokio::test(flavor = "multi_thread")]
async fn more_large_reviews_than_fit_in_memory_wait_for_room() {
    for rules in ["", "rules: [{name: all, timeout: 20s, fallback: allow}]"] {
        let webhook = Webhook::start(None);
        let proxy = Plan::new(NAME).start(&webhook, rules).await;
        webhook
            .script(|seen| if seen.is_probe() { seen.allow() } else { allow_u(seen).after(3000) });
        let body = padded("a", 2_700_000);
        let ask = async |_| {
            proxy.server.caller().post("/?timeout=30s", body.clone()).await.unwrap().summary()
        };
        assert_eq!(join_all((0..60).map(ask)).await, ["allowed"; 60]);
        assert!(webhook.state.most_in_flight.load(SeqCst) < 60, "they do not all fit");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_reviews_on_one_connection_do_not_block_each_other() {
    let (webhook, proxy) = start("").await;
    webhook.script(|seen| allow_u(seen).after(3000));
    let (sender, body) = (crate::transparency::http2(&proxy.server).await, padded("a", 2_700_000));
    let ask = async |_| {
        let request = http::Request::post("https://name.ns.svc/?timeout=30s");
        let reply = sender.clone().send_request(request.body(body.clone().into()).unwrap()).await;
        reply.is_ok_and(|reply| reply.status() == 200)
    };
    let passed = join_all((0..60).map(ask)).await.into_iter().filter(|it| *it).count();
    assert_eq!(passed, 60);
}

#[tokio::test(flavor = "multi_thread")]
async fn few_descriptors_and_many_waiters_lock_out_nobody() {
    rlimit::increase_nofile_limit(8192).unwrap();
    for limit in [128, 29] {
        let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
        plan.before = format!("ulimit -n {limit}");
        let proxy =
            plan.start(&webhook, "rules: [{name: all, timeout: 8s, fallback: allow}]").await;
        let mut held = stalled(&proxy.server, 200).await;
        for _ in 0..200 {
            let mut waiter = TcpStream::connect(proxy.admin).await.unwrap();
            waiter.write_all(b"GET /drained HTTP/1.1\r\n\r\n").await.unwrap();
            held.push(Box::new(waiter));
        }
        assert_eq!(proxy.admin("GET /healthz").await.0, 200);
        // With 29 there may be none left for the webhook, which is our overload and no reason to allow.
        let summary = proxy.ask(&review_in("a", "deny")).await.summary();
        assert!(summary == "denied" || (limit == 29 && summary == "HTTP 503"), "{summary}");
        drop(held);
        eventually("verdicts", async || {
            proxy.ask(&review_in("a", "deny")).await.summary() == "denied"
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stalled_handshakes_heads_and_bodies_are_closed() {
    let (_webhook, proxy) = start("").await;
    let _held =
        (stalled(&proxy.server, 1).await, TcpStream::connect(proxy.server.address).await.unwrap());
    let mut body = proxy.server.connect().await.unwrap();
    body.write_all(b"POST / HTTP/1.1\r\nContent-Length: 10\r\n\r\n{").await.unwrap();
    assert_eq!(proxy.metric("connections", &[]).await, 3.0);
    eventually("all to be closed", async || proxy.metric("connections", &[]).await == 0.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_blocked_output_blocks_no_request_and_its_losses_are_counted() {
    let (webhook, proxy) = start("rules: [{name: all, timeout: 8s, fallback: allow}]").await;
    webhook.refuse().await;
    let (blocked, mut caller) = (proxy.reading.lock().await, proxy.server.caller());
    let mut review = review_in(&"\u{1}".repeat(500), &"\u{1}".repeat(500));
    review["request"]["userInfo"]["username"] = "\u{1}".repeat(500).into();
    for _ in 0..700 {
        assert_eq!(
            caller.ask(&review).await.unwrap().summary(),
            "allowed by all allow unavailable"
        );
    }
    let dropped = proxy.metric("log_lines_dropped_total", &[]).await;
    drop(blocked);
    assert_eq!(proxy.until_events("log_dropped", 1).await[0]["lines"], dropped as u64);
    assert_eq!(proxy.events("fallback").len() + dropped as usize, 700);
    assert!(failopen(&["report"], &proxy.log()).ok().contains("INCOMPLETE"));
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_connections_make_way_at_the_limit() {
    let (_webhook, proxy) = start("limits: {connections: 8}").await;
    let mut callers: Vec<Caller> = (0..20).map(|_| proxy.server.caller()).collect();
    for caller in &mut callers {
        assert_eq!(caller.ask(&review_in("a", "deny")).await.unwrap().summary(), "denied");
    }
    assert_eq!(
        (proxy.metric("connections", &[]).await, proxy.metric("connections_shed_total", &[]).await),
        (8.0, 12.0)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_sent_before_a_large_review_is_read_stands() {
    let webhook = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Plan::new(NAME).spawn(
        &format!("http://{}", webhook.local_addr().unwrap()),
        "rules: [{name: all, timeout: 9s, fallback: allow}]",
    );
    tokio::spawn(async move {
        let denial = http(
            200,
            "",
            r#"{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"u"}}"#,
        );
        while let Ok((mut tcp, _)) = webhook.accept().await {
            let _ = (tcp.read_exact(&mut [0; 100]).await, tcp.write_all(&denial).await);
        }
    });
    let body = padded("a", 3_900_000);
    for _ in 0..40 {
        let reply = proxy.server.caller().post("/", body.clone()).await.unwrap();
        assert_eq!(reply.json["response"], json!({"uid": "u"}));
    }
}

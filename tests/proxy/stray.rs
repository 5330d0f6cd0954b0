//! A client that is not the apiserver changes nothing for real writes. `STRAY_SECONDS` sets how long it keeps at it.

use std::net::{IpAddr, Ipv4Addr};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::*;

const ELSEWHERE: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2));
const HERE: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const RULES: &str = "rules:
  - {name: control-plane, match: {preset: control-plane}, timeout: 2s, fallback: {action: allow, budget: {allows: 1, per: 1h}}}
  - {name: r, timeout: 2s, fallback: {action: allow, remember: 1h, recheck: true, budget: {allows: 3, per: 1h, outage: 30s}}}";

/// It has one path for reviews, answers `ok` under /healthz, and hangs on what it does not expect.
fn healthy(seen: &Seen) -> Act {
    match (seen.path(), seen.request()["resource"]["resource"].as_str()) {
        ("/validate", Some("widgets")) => HANG,
        ("/validate", _) if seen.name().starts_with("deny-at-length") => {
            seen.deny(&"no ".repeat(40_000))
        }
        ("/validate", _) => seen.by_name(),
        (path, _) if path.starts_with("/healthz") => Act::Send(http(200, "", "ok\n")),
        _ => Act::Send(http(404, "", "404 page not found")),
    }
}

fn named(name: &str) -> Value {
    let mut review = review_in("a", name);
    review["request"]["object"]["metadata"]["name"] = name.into();
    review
}

fn lease() -> Value {
    let mut review = review_in("kube-system", "kube-scheduler");
    review["request"]["resource"] =
        json!({"group": "coordination.k8s.io", "version": "v1", "resource": "leases"});
    review["request"]["userInfo"] = json!({"username": "system:kube-scheduler"});
    review
}

fn unique(prefix: &str) -> String {
    format!("{prefix}-{}", fastrand::u64(..))
}

/// `callers` clients at `from` keep posting what `call` gives, from before the first real write until a hang.
async fn changes_nothing(from: IpAddr, callers: usize, call: fn() -> (String, Value)) {
    let webhook = Webhook::start(None);
    let proxy = Plan::new(NAME).start(&webhook, RULES).await;
    webhook.script(healthy);
    let stray = Load::of(callers, ms(20), &proxy.server, move |caller| async move {
        let (mut caller, (path, review)) = (caller.at(from), call());
        let _ = caller.post(&format!("{path}?timeout=3s"), review.to_string()).await;
        (caller, String::new())
    });
    eventually("the stray", async || callers == 0 || !webhook.seen().is_empty()).await;
    let ask = async |review| proxy.ask(&review).await.summary();
    assert_eq!(ask(named("deny-me")).await, "denied");
    let until = Instant::now() + ms(1000 * setting("STRAY_SECONDS", 3));
    while Instant::now() < until {
        assert_eq!([ask(named("fine")).await, ask(lease()).await], ["allowed"; 2]);
        webhook.script(healthy);
        sleep(ms(100)).await;
    }
    stray.finish().await;
    let traffic = proxy.channel(json!({"ask": "traffic"}));
    let flows = traffic["traffic"]["flows"].as_array().unwrap();
    assert!(!flows.is_empty() && flows.iter().all(|it| it["kind"]["path"] == "/validate"));

    webhook.script(|_| HANG);
    let mut answers = vec![ask(named("deny-me")).await, ask(lease()).await];
    for n in 0..4 {
        answers.push(ask(named(&format!("new-{n}"))).await);
    }
    let allowed = "allowed by r allow timeout";
    let (remembered, leased) =
        ("denied by r remembered timeout", "allowed by control-plane allow timeout");
    assert_eq!(
        answers,
        [remembered, leased, allowed, allowed, allowed, "denied by r deny timeout"]
    );
    let is_decided = |it: &&Value| !it["allowed"].is_null();
    eventually("the records", async || {
        proxy.events("fallback").iter().filter(is_decided).count() >= 6
    })
    .await;
    let records = proxy.events("fallback");
    assert_eq!(
        Vec::from_iter(records.iter().filter(is_decided).map(|it| &it["peer"])),
        [&json!(HERE); 6]
    );
    assert_eq!(proxy.metric("rechecks_pending", &[]).await, 3.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_stray_client() {
    changes_nothing(HERE, 0, Default::default).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_posts_to_a_missing_path() {
    changes_nothing(HERE, 4, || ("/missing".into(), named("x"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_claims_to_be_the_control_plane_on_ever_new_paths() {
    changes_nothing(HERE, 8, || (unique("/missing"), lease())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_floods_the_memory_with_denials() {
    changes_nothing(ELSEWHERE, 4, || ("/validate".into(), named(&unique("deny-at-length")))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_takes_every_slot_with_objects_that_hang() {
    changes_nothing(ELSEWHERE, 300, || ("/validate".into(), named("hang"))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_comes_first_with_a_kind_whose_probe_would_hang() {
    changes_nothing(ELSEWHERE, 1, || {
        let mut review = review("configmap-create-dry-run");
        review["request"]["resource"]["resource"] = "widgets".into();
        ("/validate".into(), review)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_leaves_behind_a_kind_or_headers_that_a_hang_spares() {
    let (webhook, proxy) = start(RULES).await;
    let is_spared = |seen: &Seen| seen.request()["resource"]["resource"] == "clusterroles";
    let stray = async |path: &str| {
        let review = review("clusterrole-create").to_string();
        proxy.server.caller().at(ELSEWHERE).post(path, review).await.unwrap();
    };
    stray("/validate?timeout=3s").await;
    eventually("a probe like the real writes", async || {
        assert_eq!(proxy.ask(&named("fine")).await.summary(), "allowed");
        webhook.probes().iter().any(|it| !is_spared(it))
    })
    .await;
    for n in 0..300 {
        stray(&format!("/other-{n}")).await;
    }
    stray("/validate?timeout=3s").await;
    let probes = webhook.probes().len();
    assert_eq!(proxy.ask(&named("fine")).await.summary(), "allowed");
    assert!(
        webhook.probes()[probes..].iter().all(|it| it.path() != "/validate"),
        "it was forgotten"
    );
    webhook.script(move |seen| if is_spared(seen) { seen.allow() } else { HANG });
    assert_eq!(proxy.ask(&named("new")).await.summary(), "allowed by r allow timeout");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_path_that_serves_something_else_is_no_outage() {
    let (webhook, proxy) = start(RULES).await;
    webhook.script(healthy);
    proxy.until_verdicts().await;
    for review in [named("x"), lease()] {
        let reply = proxy.server.caller().post("/healthz", review.to_string()).await.unwrap();
        assert_eq!(reply.body, "ok\n");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_keeps_every_connection_busy_locks_out_no_other_peer() {
    let (webhook, proxy) = start("limits: {connections: 16}").await;
    let mut kept = proxy.server.caller();
    assert_eq!(kept.ask(&named("deny")).await.unwrap().summary(), "denied");
    for mut hog in (0..40).map(|_| proxy.server.caller().at(ELSEWHERE)) {
        tokio::spawn(async move { hog.ask(&named("hang")).await.is_ok() });
    }
    webhook.until("a full proxy", |it| it.in_flight() == 15).await;
    assert_eq!(kept.ask(&named("deny")).await.unwrap().summary(), "denied");
    assert_eq!(proxy.ask(&named("deny")).await.summary(), "denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn past_a_few_http2_connections_a_caller_gets_http1() {
    let (_webhook, proxy) = start("").await;
    let mut tls = (*proxy.server.tls).clone();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let server = Server { tls: tls.into(), ..proxy.server.clone() };
    let streams = join_all((0..20).map(async |_| server.connect().await.unwrap())).await;
    assert_eq!(
        streams.iter().filter(|it| it.get_ref().1.alpn_protocol() == Some(b"h2")).count(),
        8
    );
    assert_eq!(server.caller().ask(&named("deny")).await.unwrap().summary(), "denied");
}

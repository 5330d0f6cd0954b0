//! What an override opens and closes, as the channel sets it.

use serde_json::{Value, json};

use crate::support::*;

fn set(proxy: &Proxy, rule: &str, action: &str, millis: u64) -> Value {
    proxy.channel(json!({"ask": "overrideWithin", "evenIfAnswering": true, "rule": rule, "action": action, "millis": millis, "namespaces": [], "resources": ["*/*", "secrets"], "user": "sre", "reason": "INC-1\n\u{1b}[2J"}))
}

#[tokio::test(flavor = "multi_thread")]
async fn it_replaces_the_action_and_the_budget_but_turns_no_denial_and_admits_no_doubt() {
    let rules = "rules:
  - {name: closed, match: {namespaces: closed}, fallback: {action: deny, causes: [badResponse, overloaded, internalError]}}
  - {name: open, timeout: 20s, fallback: {action: allow, confirm: false, budget: {allows: 1, per: 1h, then: defer}, require: {expression: \"request.name != 'unmet'\"}}}";
    let (webhook, proxy) = start(rules).await;
    webhook.script(|seen| match seen.name() {
        _ if seen.is_probe() => seen.allow(),
        "deny" => seen.by_name(),
        "doubt" => Act::Send(http(500, "", r#"{"allowed":false}"#)),
        "busy" => Act::Send(http(429, "", "")),
        "panic" => seen.answer(json!({"allowed": false, "status": {"code": 500}})),
        "hang" => HANG,
        _ => Act::Send(http(500, "", "")),
    });
    let ask = async |namespace, name| proxy.ask(&review_in(namespace, name)).await.summary();
    assert_eq!(
        [ask("a", "a").await, ask("a", "a").await],
        ["allowed by open allow badResponse", "HTTP 500"]
    );
    assert_eq!(proxy.metric("budget_left_ratio", &[]).await, 0.0);
    set(&proxy, "closed", "allow", 600_000);
    set(&proxy, "open", "allow", 600_000);
    proxy.configure(&rules.replace("20s", "21s")).await;
    for (namespace, name, expected) in [
        ("a", "a", "allowed by open allow badResponse"),
        ("a", "unmet", "denied by open deny badResponse"),
        ("a", "doubt", "HTTP 500"),
        ("closed", "a", "allowed by closed allow badResponse"),
        ("closed", "hang", "allowed by closed allow timeout"),
        ("closed", "deny", "denied"),
        ("closed", "doubt", "denied by closed deny badResponse"),
        ("closed", "busy", "denied by closed deny overloaded"),
        ("closed", "panic", "denied by closed deny internalError"),
    ] {
        assert_eq!(ask(namespace, name).await, expected, "{namespace} {name}");
    }
    let hurried =
        proxy.server.caller().post("/?timeout=1s", review_in("closed", "hang").to_string()).await;
    assert_eq!(hurried.unwrap().summary(), "HTTP 504");

    let status = set(&proxy, "open", "deny", 600_000);
    let refused = proxy.ask(&review_in("a", "a")).await.json["response"].take();
    for said in [
        &refused["status"]["message"],
        &refused["warnings"][0],
        &refused["auditAnnotations"]["failopen-override"],
    ] {
        let said = said.as_str().unwrap();
        assert!(
            said.contains("overridden by sre until") && said.ends_with(r"INC-1\u000a\u001b[2J"),
            "{said}"
        );
    }
    assert_eq!(status["rules"][1]["override"]["action"], "deny");
    assert_ne!(status["rules"][0]["rechecksPending"], 0);
    assert_eq!([0, 1].map(|n| &status["failing"][n]["path"]), ["/", "/validate"]);
    assert_eq!(proxy.metric("override_active", &[]).await, 2.0);
    assert_eq!(proxy.metric("overrides_total", &[]).await, 3.0);
    assert_eq!(proxy.until_events("override_set", 3).await[0]["user"], "sre");

    proxy.channel(json!({"ask": "clear", "user": "sre"}));
    assert_eq!(
        [ask("a", "a").await, ask("closed", "a").await],
        ["HTTP 500", "denied by closed deny badResponse"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn it_ends_by_itself_or_with_its_rule_and_a_wrong_one_is_refused() {
    let (webhook, proxy) =
        start("rules: [{name: s, shadow: true}, {name: rule, fallback: deny}]").await;
    webhook.refuse().await;
    for (rule, millis, said) in [
        ("rul", 1, "did you mean `rule`"),
        ("s", 1, "shadow"),
        ("rule", 0, "at most 24h"),
        ("rule", u64::MAX, "at most 24h"),
    ] {
        assert!(
            set(&proxy, rule, "allow", millis)["error"].to_string().contains(said),
            "{rule} {millis}"
        );
    }
    set(&proxy, "rule", "allow", 300);
    assert_eq!(proxy.until_events("override_ended", 1).await[0]["reason"], "its time was up");
    eventually("the rule's own action", async || {
        proxy.ask(&review("pod-create")).await.summary().starts_with("denied")
    })
    .await;
    set(&proxy, "rule", "allow", 600_000);
    proxy.configure("rules: []").await;
    assert_eq!(
        proxy.until_events("override_ended", 2).await[1]["reason"],
        "its rule was removed or locked"
    );
    assert_eq!(metric_if_any(proxy.admin, "override_active", &[]).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_that_denies_does_not_refuse_the_command_that_would_clear_it() {
    let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
    plan.before = "export FAILOPEN_POD_NAMESPACE=own".into();
    let rules = "rules: [{name: p, match: {preset: control-plane}, timeout: 5s, fallback: allow}]";
    let proxy = plan.start(&webhook, rules).await;
    webhook.refuse().await;
    set(&proxy, "p", "deny", 600_000);
    let (mut exec, mut status) = (review("pod-exec-connect"), review("pod-status-update"));
    let options = json!({"container": "failopen", "command": ["failopen", "channel"]});
    json_patch::merge(&mut exec["request"], &json!({"namespace": "own", "object": options}));
    status["request"]["userInfo"] = json!({"username": "system:kube-scheduler"});
    assert_eq!(proxy.ask(&exec).await.summary(), "allowed by p allow unavailable");
    assert_eq!(proxy.ask(&status).await.summary(), "denied by p deny unavailable");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_status_shows_each_way_in_which_the_webhook_gives_no_verdict() {
    let (webhook, proxy) = start("rules: [{name: r, timeout: 5s, fallback: deny}]").await;
    webhook.script(|seen| match seen.name() {
        "busy" => Act::Send(http(429, "", "")),
        "panic" => seen.answer(json!({"allowed": false, "status": {"code": 500}})),
        _ => seen.by_name(),
    });
    let failing = || proxy.channel(json!({"ask": "status"}))["failing"].take();
    proxy.ask(&review_in("a", "panic")).await;
    assert_eq!(failing(), json!([]), "that is a verdict");
    for (name, why) in [("busy", "429"), ("hang", "no answer")] {
        let review = review_in("a", name).to_string();
        proxy.server.caller().post("/validate?timeout=4s", review).await.unwrap();
        proxy.ask(&review_in("a", "fine")).await;
        let failing = &failing()[0];
        assert!(
            failing["why"].to_string().contains(why) && failing["partial"] == true,
            "{failing}"
        );
    }
    webhook.script(|_| Act::Send(http(500, "", "")));
    proxy.ask(&review_in("a", "fine")).await;
    assert_eq!(failing()[0]["partial"], false);
    webhook.script(Seen::allow);
    eventually("the recovery to show", async || failing() == json!([])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_webhook_that_fails_in_part_is_overridden_only_when_that_is_asked_for() {
    let (_webhook, proxy) = start("rules: [{name: r, timeout: 2s, fallback: deny}]").await;
    let ask = async |name| {
        proxy.server.caller().post("/?timeout=3s", review_in("a", name).to_string()).await.unwrap()
    };
    let refusal = ask("hang").await.json["response"]["status"]["message"].to_string();
    assert!(
        refusal.contains("--even-if-answering") && !refusal.contains("this is an outage"),
        "{refusal}"
    );
    proxy.channel(json!({"ask": "overrideWithin", "rule": "r", "action": "allow", "millis": 600_000, "evenIfAnswering": false, "namespaces": [], "resources": [], "user": "sre", "reason": "x"}));
    assert_eq!(ask("hang").await.summary(), "denied by r deny timeout");
    set(&proxy, "r", "allow", 600_000);
    assert_eq!(
        [ask("hang").await.summary(), ask("deny").await.summary()],
        ["allowed by r allow timeout", "denied"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drills_token_works_only_on_dry_runs_and_only_while_it_lasts() {
    let rules =
        "rules: [{name: r, timeout: 2s, fallback: {action: allow, budget: {allows: 1, per: 1h}}}]";
    let ((_webhook, proxy), token) = (start(rules).await, "t".repeat(32));
    let drill =
        |millis: u64| proxy.channel(json!({"ask": "drill", "token": token, "millis": millis}));
    let ask = async |is_dry: bool| {
        let mut review = review_in("a", "deny");
        review["request"]["dryRun"] = is_dry.into();
        review["request"]["options"]["fieldManager"] = format!("{token}0007").into();
        proxy.ask(&review).await.summary()
    };
    drill(600_000);
    let allowed = "allowed by r allow timeout";
    assert_eq!([ask(true).await, ask(true).await, ask(false).await], [allowed, allowed, "denied"]);
    assert_eq!(drill(0).as_array().unwrap().iter().filter(|it| it["write"] == 7).count(), 2);
    assert_eq!(ask(true).await, "denied");
    assert_eq!(proxy.metric("budget_left_ratio", &[]).await, 1.0);
    assert_eq!(proxy.events("fallback").len(), 0);
}

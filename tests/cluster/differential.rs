//! Compares the proxy's reading of answers and of rules with the apiserver's own.

use std::collections::BTreeSet;
use std::io::Write;

use serde_json::{Value, json};

use crate::api::*;
use crate::support::*;

/// What a v1 mutating webhook gets, called directly.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    Allowed,
    /// A rejection or a hard error.
    Refused,
    Failure,
    /// A call failure that no rule may turn into an allow.
    Kept,
}

use Class::*;

/// In a body, `HEAD` is the review's apiVersion and kind, and `UID` its uid.
struct Row {
    class: Class,
    status: u16,
    headers: &'static str,
    body: String,
    encoding: fn(&Seen, String) -> Vec<u8>,
    /// Instead of `status`, `headers` and `encoding`.
    frame: Option<Frame>,
}

fn raw(class: Class, body: &str) -> Row {
    Row {
        class,
        status: 200,
        headers: "",
        body: body.into(),
        encoding: |_, text| text.into(),
        frame: None,
    }
}

fn response(class: Class, members: &str) -> Row {
    raw(class, &format!(r#"{{HEAD,"response":{{"uid":"UID",{members}}}}}"#))
}

fn allow(class: Class, status: u16, headers: &'static str) -> Row {
    Row { status, headers, ..response(class, r#""allowed":true"#) }
}

fn patch(class: Class, text: &str) -> Row {
    response(
        class,
        &format!(r#""allowed":true,"patch":"{}","patchType":"JSONPatch""#, base64(text)),
    )
}

fn gzip(_: &Seen, text: String) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// `allowed` is `true`, `false` or empty for absent.
fn protobuf(seen: &Seen, allowed: String) -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let text = |value: &Value| value.as_str().unwrap().as_bytes().to_vec();
    let allowed = allowed.parse().map_or(Vec::new(), |allowed: bool| vec![2 << 3, allowed.into()]);
    let response = [field(1, &text(&seen.request()["uid"])), allowed].concat();
    let types =
        [field(1, &text(&seen.review["apiVersion"])), field(2, b"AdmissionReview")].concat();
    [b"k8s\0".to_vec(), field(1, &types), field(2, &field(2, &response))].concat()
}

fn rows() -> Vec<Row> {
    const ADD: &str = r#"[{"op":"add","path":"/data/added","value":"v"}]"#;
    let added = base64(ADD);
    let mut rows = vec![
        allow(Allowed, 200, ""),
        allow(Allowed, 201, "Content-Type: text/html\r\n"),
        allow(Allowed, 206, "Content-Type: a/b; c=\"d e\";\r\n"),
        allow(Allowed, 200, "X-Folded: a\r\n b\r\nX-Space : c\r\n"),
        allow(Failure, 200, "Content-Type: a/b; c\r\n"),
        allow(Failure, 207, ""),
        allow(Failure, 404, "Retry-After: 0\r\n"),
        allow(Failure, 500, ""),
        allow(Failure, 503, "Retry-After: Fri, 31 Dec 1999 23:59:59 GMT\r\n"),
        allow(Failure, 307, ""),
        allow(Failure, 200, "Content-Encoding: gzip\r\n"),
        allow(Kept, 429, ""),
        allow(Kept, 429, "Retry-After: 0\r\n"),
        allow(Failure, 503, "Retry-After: 0\r\n"),
        allow(Kept, 400, ""),
        allow(Kept, 403, ""),
        allow(Kept, 413, ""),
        allow(Refused, 307, "Location: /redirected\r\n"),
        allow(Kept, 302, "Location: /redirected\r\n"),
        raw(Failure, ""),
        raw(Failure, "{HEAD}"),
        raw(Failure, r#"{HEAD,"response":null}"#),
        raw(Failure, r#"{HEAD,"kind":"Other","response":{"uid":"UID","allowed":true}}"#),
        raw(
            Failure,
            r#"{HEAD,"apiVersion":"admission.k8s.io/v2","response":{"uid":"UID","allowed":true}}"#,
        ),
        raw(Failure, r#"{OTHER,"response":{"uid":"UID","allowed":true}}"#),
        raw(Failure, r#"{"response":{"uid":"UID","allowed":true}}"#),
        raw(Failure, r#"{"response":{"uid":"UID"}}"#),
        raw(Kept, r#"{"response":{"uid":"UID","allowed":false}}"#),
        raw(Failure, r#"{HEAD,"response":{"allowed":true}}"#),
        raw(Failure, r#"{HEAD,"response":{"uid":"UID","allowed":true}} trailing"#),
        raw(Allowed, r#"{HEAD,"response":{"allowed":true},"response":{"uid":"UID"}}"#),
        raw(
            Refused,
            r#"{HEAD,"response":{"allowed":true},"response":null,"response":{"uid":"UID"}}"#,
        ),
        response(Failure, r#""uid":"wrong","allowed":true"#),
        response(Kept, r#""uid":"wrong","allowed":false"#),
        response(Refused, r#""allowed":false"#),
        response(Refused, r#""allowed":null"#),
        response(Refused, r#""Allowed":true"#),
        response(Refused, r#""allowed":false,"status":{"code":500,"message":"panic"}"#),
        response(Refused, r#""allowed":false,"status":{"code":200,"message":"\ud800"}"#),
        response(Allowed, r#""allowed":true,"status":{"code":500},"unknown":[1]"#),
        response(Allowed, r#""allowed":false,"allowed":true,"allowed":null"#),
        response(Failure, r#""allowed":"true""#),
        response(Failure, r#""allowed":true,"status":{"code":403.0}"#),
        response(Failure, r#""allowed":true,"warnings":"one""#),
        response(Failure, &format!(r#""allowed":true,"patch":"{added}""#)),
        response(Failure, r#""allowed":true,"patchType":"JSONPatch""#),
        response(Kept, &format!(r#""allowed":false,"patch":"{added}""#)),
        response(Failure, &format!(r#""allowed":true,"patchType":"Merge","patch":"{added}""#)),
        response(Failure, r#""allowed":true,"patchType":"JSONPatch","patch":"W10""#),
        response(
            Allowed,
            &format!(r#""allowed":true,"patchType":"JSONPatch","patch":{:?}"#, ADD.as_bytes()),
        ),
        patch(Allowed, ADD),
        patch(Allowed, "[]"),
        patch(Allowed, "null"),
        patch(Failure, "{}"),
        patch(Failure, "[1]"),
        patch(Allowed, r#"[{"op":"replace","path":"/data/absent","value":"v"}]"#),
        patch(Refused, r#"[{"op":"add","path":"/no/parent","value":1}]"#),
        patch(Refused, r#"[{"op":"remove","path":"/data/absent"}]"#),
        patch(Refused, r#"[{"op":"test","path":"/data/k","value":"other"}]"#),
        patch(Refused, r#"[{"op":"unknown","path":"/data"}]"#),
        patch(Refused, r#"[{"op":"add","path":"/data/k","value":1}]"#),
        patch(Refused, r#"[{"op":"add","path":"/data/not a key","value":"v"}]"#),
        Row { status: 500, ..response(Kept, r#""allowed":false"#) },
        Row {
            encoding: |_, text| text.replace("PAD", &"x".repeat(40 << 20)).into(),
            ..response(Allowed, r#""allowed":true,"pad":"PAD""#)
        },
        Row {
            encoding: |_, text| text.bytes().map(|b| if b == b'~' { 0xff } else { b }).collect(),
            ..response(Refused, r#""status":{"message":"~"}"#)
        },
    ];
    for (class, allowed, yaml) in
        [(Allowed, "true", "allowed: yes"), (Refused, "false", "allowed: off"), (Refused, "", "")]
    {
        let json = || {
            response(
                class,
                &format!(r#""allowed":{}"#, if allowed.is_empty() { "null" } else { allowed }),
            )
        };
        let yaml =
            || raw(class, &format!("# YAML\n<<: {{HEAD}}\nresponse:\n  uid: \"UID\"\n  {yaml}\n"));
        rows.extend([
            yaml(),
            Row {
                encoding: |_, text| {
                    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
                },
                ..yaml()
            },
            Row { encoding: |_, text| format!("\u{feff}{text}").into(), ..json() },
            Row { encoding: gzip, headers: "Content-Encoding: gzip\r\n", ..json() },
            Row { encoding: protobuf, ..raw(class, allowed) },
        ]);
    }
    for (_, frame) in MISFRAMINGS {
        let denials = [r#""allowed":false"#, r#""status":{"code":403}"#];
        rows.extend(denials.map(|members| Row { frame: Some(frame), ..response(Kept, members) }));
    }
    rows
}

fn act(rows: &[Row], seen: &Seen) -> Act {
    if seen.path() == "/redirected" {
        return if seen.body.is_empty() {
            Act::Send(http(404, "", ""))
        } else {
            seen.deny("redirected")
        };
    }
    let Some(row) =
        seen.name().strip_prefix("row-").map(|index| &rows[index.parse::<usize>().unwrap()])
    else {
        return seen.patch(json!([{"op": "add", "path": "/a", "value": 1}]));
    };
    // Only Go's order can take the proxy's short way, so each reader gets one version.
    let head = |version: &Value| match version.as_str() {
        Some("admission.k8s.io/v1") => {
            format!(r#""kind":"AdmissionReview","apiVersion":{version}"#)
        }
        _ => format!(r#""apiVersion":{version},"kind":"AdmissionReview""#),
    };
    let other = if seen.review["apiVersion"] == "admission.k8s.io/v1" {
        "admission.k8s.io/v1beta1"
    } else {
        "admission.k8s.io/v1"
    };
    let body = row
        .body
        .replace("HEAD", &head(&seen.review["apiVersion"]))
        .replace("OTHER", &head(&other.into()));
    let body = body.replace("UID", seen.request()["uid"].as_str().unwrap());
    match row.frame {
        Some(frame) => Act::Close(frame(body)),
        None => Act::Send(http(row.status, row.headers, (row.encoding)(seen, body))),
    }
}

/// All that the caller can see, less the webhook's name and the wording of a call failure.
fn outcome(reply: &Reply, webhook: &str) -> String {
    match message(reply) {
        text if text.contains("failed calling webhook") => "call failure".into(),
        text => format!("{} {} {}", reply.status, reply.json["data"], text.replace(webhook, "")),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_answer_has_the_same_outcome_but_for_call_failures_under_a_rule() {
    const ROUTES: [&str; 3] = ["direct", "transparent", "allowing"];
    let site = Site::new(
        "answers",
        "rules: [{name: all, match: {paths: /allowing}, timeout: 25s, fallback: {action: allow, confirm: false}}]",
    )
    .await;
    let rows = std::sync::Arc::new(rows());
    let scripted = rows.clone();
    site.webhook.script(move |seen| act(&scripted, seen));
    let name = |kind: &str, version: &str, route: &str| {
        format!("{}-{version}-{route}", kind.to_lowercase())
    };
    for kind in ["Mutating", "Validating"] {
        let entries = ["v1", "v1beta1"].into_iter().flat_map(|version| ROUTES.map(|route| {
            let name = name(kind, version, route);
            let changes = json!({
                "name": format!("{name}.example.com"), "objectSelector": {"matchLabels": {"by": name}}, "admissionReviewVersions": [version],
                "clientConfig": {"service": {"path": format!("/{route}")}}, "timeoutSeconds": 30,
                "rules": [merged(rule("", "configmaps"), &json!({"operations": ["CREATE", "DELETE"]}))],
            });
            if route == "direct" { site.direct_entry(changes) } else { site.entry(changes) }
        }));
        register(kind, site.name, entries.collect()).await;
    }
    let (path, mut wrong) = (config_maps(site.name), Vec::new());
    for (index, row) in rows.iter().enumerate() {
        for version in ["v1", "v1beta1"] {
            let mut fails_when_mutating = false;
            for kind in ["Mutating", "Validating"] {
                let mut outcomes = Vec::new();
                for by in ROUTES.map(|route| name(kind, version, route)) {
                    let object = json!({"metadata": {"name": format!("row-{index}"), "labels": {"by": by}}, "data": {"k": "v"}});
                    outcomes.push(outcome(
                        &call("POST", &format!("{path}?dryRun=All"), object).await,
                        &by,
                    ));
                }
                let fails = outcomes[0] == "call failure";
                // What fails only a validating webhook is a patch, which the proxy cannot recognise.
                fails_when_mutating |= fails && kind == "Mutating";
                let class = if fails {
                    row.class.eq(&Kept).then_some(Kept).unwrap_or(Failure)
                } else if outcomes[0].starts_with("201") {
                    Allowed
                } else {
                    Refused
                };
                let allowing = if class == Failure && fails_when_mutating {
                    r#"201 {"k":"v"} "#
                } else {
                    &outcomes[0]
                };
                if outcomes[1] != outcomes[0]
                    || outcomes[2] != allowing
                    || ((kind, version) == ("Mutating", "v1") && class != row.class)
                {
                    wrong.push(format!(
                        "{kind} {version} {} {:?} {}: {outcomes:?}",
                        row.status, row.headers, row.body
                    ));
                }
            }
        }
    }
    println!("figure: {} answers, each in 2 versions, 2 kinds of webhook and 3 routes", rows.len());
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));

    for by in ROUTES.map(|route| name("Mutating", "v1", route)) {
        let object = format!("{path}/{by}");
        must("POST", &path, json!({"metadata": {"name": by}})).await;
        must("PATCH", &object, json!({"metadata": {"labels": {"by": by}}})).await;
        assert!(
            message(&call("DELETE", &object, Value::Null).await)
                .contains("attempted to modify the object"),
            "a patch on a DELETE"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_retry_after_nor_a_padded_object_gets_past_a_rule() {
    let rules = "rules: [{name: closed, match: {names: 'closed-*'}, fallback: deny}, {name: open, timeout: 2s, fallback: allow}]";
    let site = Site::new("evasions", rules).await;
    let ignoring = json!({"failurePolicy": "Ignore", "timeoutSeconds": 3});
    for (run, (entry, status)) in
        [(site.direct_entry(ignoring.clone()), 201), (site.entry(ignoring), 503)]
            .into_iter()
            .enumerate()
    {
        register("Validating", site.name, vec![entry]).await;
        for seconds in [5, 1, 0] {
            site.webhook
                .script(move |_| Act::Send(http(503, &format!("Retry-After: {seconds}\r\n"), "")));
            assert_eq!(create(site.name, &format!("closed-{run}-{seconds}")).await.status, status);
        }
    }
    site.proxy.until_events("fallback", 3).await;

    // Go writes each `<` as six bytes, which takes the review past many a webhook's limit.
    site.register("Validating", json!({})).await;
    site.webhook.script(|seen| match seen.body.len() > 3 << 20 {
        true => Act::Send(http(413, "", "")),
        false => seen.deny("no"),
    });
    let padded = json!({"metadata": {"name": "padded"}, "data": {"k": "<".repeat(600_000)}});
    let reply = call("POST", &config_maps(site.name), padded).await;
    assert!(message(&reply).contains("failed calling webhook"), "{}", reply.status);
    let record = site.proxy.until_events("fallback", 4).await.pop().unwrap();
    assert!(record["reason"].to_string().contains("blames the request"), "{record}");
}

fn generated_matcher(random: &mut fastrand::Rng) -> Value {
    let mut some = |choices: &[&str]| {
        let picks: BTreeSet<&str> =
            (0..2).map(|_| choices[random.usize(..choices.len())]).collect();
        // The apiserver wants a wildcard to stand alone.
        picks
            .iter()
            .find(|pick| pick.contains('*'))
            .map_or(json!(picks), |wildcard| json!([wildcard]))
    };
    let mut matcher = json!({
        "operations": some(&["*", "CREATE", "UPDATE", "DELETE", "CONNECT"]),
        "apiGroups": some(&["*", "*", "", "apps", "rbac.authorization.k8s.io", "policy"]),
        "apiVersions": some(&["*", "v1", "v2"]),
        "resources": some(&["*", "*/*", "*/*", "pods", "pods/*", "*/status", "*/scale", "pods/exec", "configmaps", "namespaces", "deployments"]),
        "scope": random.choice(["*", "*", "Cluster", "Namespaced"]),
    });
    for key in ["objectSelector", "namespaceSelector"] {
        let (operator, value) = (
            random.choice(["In", "NotIn", "Exists", "DoesNotExist"]).unwrap(),
            random.choice(["a", "b"]),
        );
        let values = if operator.ends_with("In") { json!([value]) } else { json!([]) };
        matcher[key] = match random.u8(..5) {
            0 => json!({"matchLabels": {"tier": value}}),
            1 | 2 => {
                json!({"matchExpressions": [{"key": "tier", "operator": operator, "values": values}]})
            }
            _ => json!({}),
        };
    }
    matcher
}

/// Each generated matcher is a webhook of its own and a shadow rule. One more webhook takes every
/// request to the proxy and fails there, so that each shadow that matches says so.
#[tokio::test(flavor = "multi_thread")]
async fn a_rule_matches_exactly_when_the_apiserver_would_call() {
    let mut random = fastrand::Rng::with_seed(setting("SEED", 1));
    let matchers: Vec<Value> =
        (0..setting("MATCHERS", 150)).map(|_| generated_matcher(&mut random)).collect();
    let shadows = matchers.iter().enumerate().map(|(n, matcher)| json!({"name": format!("/{n}"), "shadow": true, "match": matcher, "fallback": "deny"}));
    namespace("matching-a", json!({"tier": "a"})).await;
    let site = Site::new("matching", &format!("rules: {}", shadows.collect::<Value>())).await;
    site.proxy.until_events("watching", 1).await;
    site.webhook.script(|seen| {
        if seen.path() == "/validate" { Act::Send(http(500, "", "")) } else { seen.allow() }
    });
    let common = json!({
        "matchConditions": [{"name": "ours", "expression": "request.userInfo.username == 'matcher'"}],
        "namespaceSelector": null, "matchPolicy": "Exact", "failurePolicy": "Ignore", "timeoutSeconds": 30,
        "rules": [{"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"]}],
    });
    let entries = matchers.iter().enumerate().map(|(n, matcher)| {
        let rule = merged(matcher.clone(), &json!({"objectSelector": null, "namespaceSelector": null}));
        let own = json!({"name": format!("m{n}.example.com"), "clientConfig": {"service": {"path": format!("/{n}")}}, "rules": [rule]});
        let selectors = json!({"objectSelector": matcher["objectSelector"], "namespaceSelector": matcher["namespaceSelector"]});
        merged(merged(site.direct_entry(common.clone()), &own), &selectors)
    });
    register("Validating", site.name, entries.chain([site.entry(common.clone())]).collect()).await;

    let tier = |name: &str, tier: Option<&str>| json!({"metadata": {"name": name, "labels": {"tier": tier}}});
    let mut requests = vec![
        ("POST", "/api/v1/namespaces".into(), tier("matching-b", Some("b"))),
        ("PATCH", "/api/v1/namespaces/matching-b".into(), tier("matching-b", Some("a"))),
        (
            "POST",
            "/apis/rbac.authorization.k8s.io/v1/clusterroles".into(),
            tier("matching", Some("a")),
        ),
    ];
    for namespace in ["matching", "matching-a"] {
        let (core, apps) = (
            format!("/api/v1/namespaces/{namespace}"),
            format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
        );
        let pod =
            json!({"containers": [{"name": "c", "image": "none"}], "nodeSelector": {"no": "node"}});
        let workload = json!({"replicas": 0, "selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}});
        requests.extend([
            ("POST", format!("{core}/configmaps"), json!({"metadata": {"name": "c"}})),
            ("PATCH", format!("{core}/configmaps/c"), tier("c", Some("a"))),
            ("PATCH", format!("{core}/configmaps/c"), tier("c", Some("b"))),
            ("DELETE", format!("{core}/configmaps?labelSelector=tier"), Value::Null),
            ("POST", format!("{core}/pods"), merged(tier("p", Some("a")), &json!({"spec": pod}))),
            ("PATCH", format!("{core}/pods/p/status"), json!({"status": {"message": "m"}})),
            ("POST", format!("{core}/pods/p/exec?command=true&stdout=true"), Value::Null),
            (
                "POST",
                format!("{core}/pods/p/eviction"),
                json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "p"}}),
            ),
            ("POST", apps.clone(), merged(tier("d", Some("b")), &json!({"spec": workload}))),
            ("PATCH", format!("{apps}/d/scale"), json!({"spec": {"replicas": 1}})),
            ("DELETE", format!("{apps}/d"), Value::Null),
        ]);
    }
    requests.push(("DELETE", "/api/v1/namespaces/matching-b".into(), Value::Null));
    let (mut reviews, mut matches) = (0, 0);
    for (method, path, body) in &requests {
        let (mut request, shadows_before) =
            (request(method, path, body), site.proxy.events("shadow").len());
        request.headers_mut().insert("impersonate-user", "matcher".parse().unwrap());
        request.headers_mut().insert("impersonate-group", "system:masters".parse().unwrap());
        API.0.caller().send(request).await.unwrap();
        let seen = std::mem::take(&mut *site.webhook.state.seen.lock());
        let (proxied, called): (Vec<_>, Vec<_>) = seen
            .iter()
            .filter(|seen| !seen.is_probe())
            .map(|seen| seen.path().to_owned())
            .partition(|path| path == "/validate");
        assert!(!proxied.is_empty(), "{method} {path} was not admitted");
        reviews += proxied.len();
        site.proxy.until_events("fallback", reviews).await;
        let matched: BTreeSet<String> = site.proxy.events("shadow")[shadows_before..]
            .iter()
            .map(|record| record["rule"].as_str().unwrap().into())
            .collect();
        let called: BTreeSet<String> = called.into_iter().collect();
        let differing: Vec<_> = matched
            .symmetric_difference(&called)
            .map(|n| (called.contains(n), matchers[n[1..].parse::<usize>().unwrap()].to_string()))
            .collect();
        assert!(differing.is_empty(), "{method} {path}: {differing:#?}");
        matches += called.len();
    }
    println!(
        "figure: {} matchers on {} requests: {matches} matches, no difference",
        matchers.len(),
        requests.len()
    );
    assert!(matches > requests.len() * 3);
    register("Validating", site.name, Vec::new()).await;
}

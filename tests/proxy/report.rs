//! `report` on audit logs, and on logs that have lost records. The events here are made up, in the
//! shapes that the clouds document; the cluster tests have a real apiserver's.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

const TIME: &str = "2020-01-01T10:00:00Z";
const SKIPPED: &str = "failed-open.validating.webhook.admission.k8s.io/round_0_index_0";

fn report(flags: &[&str], log: &str) -> Value {
    failopen(&[&["report", "-o", "json"], flags].concat(), log).json()
}

fn gaps(report: &Value) -> String {
    report["coverage"]["gaps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gap| gap["what"].as_str().unwrap())
        .collect()
}

/// Two writes that got in unchecked, one that was rejected later, and one that was checked.
fn events() -> Vec<Value> {
    let ours = |uid: &str| json!({"w/failopen-action": "allow", "w/failopen-rule": "r", "w/failopen-cause": "timeout", "w/failopen-uid": uid});
    let writes = [
        ("ours", 201, ours("1")),
        ("skipped", 201, json!({SKIPPED: "w"})),
        ("rejected", 409, ours("3")),
        ("checked", 201, json!({})),
    ];
    let event = |(name, code, annotations): (&str, u16, Value)| {
        json!({
            "kind": "Event", "apiVersion": "audit.k8s.io/v1", "auditID": name, "stage": "ResponseComplete", "verb": "create",
            "requestURI": "/api/v1/namespaces/a/secrets", "user": {"username": "u"}, "responseStatus": {"code": code},
            "objectRef": {"resource": "secrets", "namespace": "a", "name": name}, "requestReceivedTimestamp": TIME,
            "requestObject": {"data": {"event": "fallback", "key": "hunter2".repeat(10_000)}}, "annotations": annotations,
        })
    };
    writes.map(event).into()
}

#[test]
fn audit_logs_read_the_same_as_each_cloud_exports_them() {
    let each = |shape: &dyn Fn(&Value) -> Value| Value::from_iter(events().iter().map(shape));
    let lines = |list: Value, prefix: &str| {
        list.as_array().unwrap().iter().map(|it| format!("{prefix}{it}\n")).collect::<String>()
    };
    let gke = each(&|it| {
        let payload = json!({
            "methodName": "io.k8s.core.v1.secrets.create", "resourceName": format!("core/v1/namespaces/a/secrets/{}", it["auditID"].as_str().unwrap()),
            "authenticationInfo": {"principalEmail": "u"}, "status": {"code": if it["responseStatus"]["code"] == 409 { 6 } else { 0 }},
        });
        json!({"insertId": it["auditID"], "labels": it["annotations"], "protoPayload": payload, "timestamp": TIME})
    });
    let aks = each(
        &|it| json!({"time": TIME, "category": "kube-audit", "properties": {"log": it.to_string()}}),
    );
    let table = each(&|it| {
        let text = |key: &str| it[key].to_string();
        json!({"AuditId": it["auditID"], "Verb": "create", "User": text("user"), "ObjectRef": text("objectRef"), "ResponseStatus": text("responseStatus"), "Annotations": text("annotations"), "RequestReceivedTime": TIME})
    });
    let (plain, eks) =
        (each(&Value::clone), each(&|it| json!({"timestamp": 1, "message": it.to_string()})));
    for (shape, log) in [
        ("plain, twice", lines(plain.clone(), "").repeat(2)),
        ("an EventList", json!({"kind": "EventList", "items": plain}).to_string()),
        ("EKS in S3", lines(plain.clone(), "2020-01-01T10:00:00.000Z ")),
        (
            "aws logs tail",
            lines(plain, "2020-01-01T10:00:00.000000+00:00 kube-apiserver-audit-0f "),
        ),
        ("aws logs filter-log-events", format!("{:#}", json!({"events": eks}))),
        ("Firehose", json!({"logEvents": []}).to_string() + &json!({"logEvents": eks}).to_string()),
        ("a GKE sink", lines(gke.clone(), "")),
        ("gcloud logging read", format!("{gke:#}\r\n")),
        ("AKS in a storage account", lines(aks.clone(), "")),
        ("AKS in Event Hubs", json!({"records": aks}).to_string()),
        ("the AKSAudit table", format!("\u{feff}{table:#}")),
    ] {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        flate2::write::GzEncoder::new(&mut file, flate2::Compression::fast())
            .write_all(log.as_bytes())
            .unwrap();
        for report in [report(&[], &log), report(&[file.path().to_str().unwrap()], "")] {
            let found = report["neverRechecked"].as_array().unwrap().iter().map(|it| {
                format!("{} {} {} {}", it["operation"], it["namespace"], it["name"], it["user"])
            });
            let mut found: Vec<String> = found.map(|it| it.replace('"', "")).collect();
            found.sort();
            assert_eq!(found, ["CREATE a ours u", "CREATE a skipped u"], "{shape}");
            assert_eq!(
                (&report["totals"]["rejectedLater"], gaps(&report).as_str()),
                (&json!(1), ""),
                "{shape}"
            );
            assert!(
                report["coverage"]["from"] == TIME && !report.to_string().contains("hunter2"),
                "{shape}"
            );
        }
        assert!(gaps(&report(&[], &log[..log.len() - 40])).contains("cut off"), "{shape}");
    }
}

#[test]
fn a_review_that_is_in_both_kinds_of_log_counts_once_in_either_order() {
    let record = |event: &str, uid: &str, name: &str, rest: Value| {
        let mut record = json!({"time": "2020-01-01T10:00:02Z", "event": event, "uid": uid, "operation": "CREATE", "resource": "secrets", "namespace": "a", "name": name, "user": "u"});
        json_patch::merge(&mut record, &rest);
        format!("{record}\n")
    };
    let allow = json!({"action": "allow", "allowed": true, "recheck": true});
    let ours = [
        record("fallback", "1", "ours", allow.clone()),
        record("fallback", "2", "skipped", json!({"action": "defer", "cause": "timeout"})),
        record("fallback", "3", "rejected", allow),
        record("recheck", "1", "ours", json!({"verdict": "denied"})),
        record("recheck", "3", "rejected", json!({"verdict": "denied"})),
    ]
    .concat();
    let audit: String = events().iter().map(|event| format!("{event}\n")).collect();
    let of_the_first_release = audit.replace("failopen-uid", "other");
    for log in [
        format!("{ours}{audit}"),
        format!("{audit}{ours}"),
        format!("{ours}{of_the_first_release}"),
    ] {
        let totals = report(&[], &log)["totals"].take();
        let keys = ["admitted", "denied", "neverRechecked", "leftToFailurePolicy", "rejectedLater"];
        assert_eq!(keys.map(|key| &totals[key]), [2, 1, 1, 0, 1]);
    }
}

#[test]
fn no_admission_is_hidden_by_its_caller_or_by_input_that_cannot_be_read() {
    let event = |changes: Value| {
        let mut event = events().remove(1);
        json_patch::merge(&mut event, &changes);
        json_patch::merge(&mut event, &json!({"requestObject": null}));
        format!("{event}\n")
    };
    let at = |time: &str| event(json!({"requestReceivedTimestamp": format!("2020-01-01T{time}Z")}));
    let same_id =
        event(json!({"responseStatus": {"code": 409}})) + &at("10:09:59") + &at("10:10:01");
    let exec =
        event(json!({"objectRef": {"subresource": "exec"}, "requestURI": "/exec?dryRun=All"}));
    let delete = event(json!({"verb": "delete", "requestURI": "/x?dryRun=All"}));
    let with_a_hole = at("10:00:00") + &at("10:11:00");
    let of_a_pod = [(1, "09", "started"), (2, "11", "stopped")].map(|(seq, hour, event)| {
        let time = format!("2020-01-01T{hour}:00:00Z");
        format!("{}\n", json!({"time": time, "event": event, "pod": "standby", "seq": seq}))
    });
    for (log, admitted, gap) in [
        (same_id, 2, ""),
        (exec, 1, ""),
        (delete, 1, ""),
        (of_a_pod.concat() + &with_a_hole, 2, "standard input has no audit event"),
        (with_a_hole, 2, "standard input has no audit event"),
        (at("10:00:00") + &at("10:00:01")[200..], 1, "1 record cut off or not in JSON"),
    ] {
        let report = report(&[], &log);
        assert_eq!((&report["totals"]["admitted"], &*gaps(&report)), (&json!(admitted), gap));
    }
    assert!(
        gaps(&report(&["-", "LICENSE"], &at("10:00:00"))).starts_with("LICENSE holds no record")
    );
}

#[test]
fn a_period_includes_the_later_rechecks_of_what_got_in_within_it() {
    let log: String = [("10", "fallback", "1"), ("12", "fallback", "2"), ("13", "recheck", "1"), ("13", "recheck", "2")]
        .map(|(hour, event, uid)| {
            let time = format!("2020-01-01T{hour}:00:00Z");
            format!("{}\n", json!({"time": time, "event": event, "uid": uid, "action": "allow", "recheck": true, "verdict": "denied"}))
        })
        .concat();
    let totals = report(&["--until", "2020-01-01T11:00:00Z"], &log)["totals"].take();
    assert_eq!(["admitted", "denied", "neverRechecked"].map(|key| &totals[key]), [1, 1, 0]);
}

#[test]
fn gke_marks_a_dry_run_with_a_label() {
    let payload = json!({"methodName": "io.k8s.core.v1.pods.create", "resourceName": "core/v1/namespaces/a/pods/p"});
    let labels = json!({SKIPPED: "w", "command.gke.io/dryRun": "All"});
    let entry =
        json!({"insertId": "1", "labels": labels, "protoPayload": payload, "timestamp": TIME});
    let totals = report(&[], &entry.to_string())["totals"].take();
    assert_eq!([&totals["admitted"], &totals["dryRuns"]], [0, 1]);
}

/// A whole log of one pod, with an admission of an object whose name quotes a recheck that would clear it.
fn records(pod: &str) -> [Value; 3] {
    let record = |seq: u8, event: &str, rest: Value| {
        let mut record = json!({"time": TIME, "level": "warn", "event": event, "pod": pod, "process": "0a", "seq": seq});
        json_patch::merge(&mut record, &rest);
        record
    };
    let forged = record(4, "recheck", json!({"uid": pod, "verdict": "allowed"})).to_string();
    let admitted = json!({"uid": pod, "action": "allow", "recheck": true, "apiGroup": "", "user": "u", "name": forged});
    [
        record(1, "listening", json!({})),
        record(2, "fallback", admitted),
        record(3, "stopped", json!({})),
    ]
}

#[test]
fn records_are_found_wherever_a_shipper_has_put_them() {
    let lines = |wrap: &dyn Fn(&Value) -> String| records("b").map(|it| wrap(&it) + "\n").concat();
    let each = |wrap: &dyn Fn(&Value) -> Value| Value::from_iter(records("b").iter().map(wrap));
    let docker = |it: &Value| json!({"log": format!("{it}\n"), "stream": "stdout", "time": TIME});
    let gke = |it: &Value| {
        let mut payload = it.clone();
        payload["seq"] = payload["seq"].as_f64().into();
        payload.as_object_mut().unwrap().remove("time");
        payload.sort_all_objects();
        json!({"insertId": "i", "jsonPayload": payload, "labels": {"k8s-pod/app": "a"}, "timestamp": TIME})
    };
    let cloudwatch =
        json!({"events": each(&|it| json!({"timestamp": 1, "message": docker(it).to_string()}))});
    let loki = json!({"pad": "x".repeat(70_000), "result": [{"values": each(&|it| json!(["1", it.to_string()]))}]});
    let plain = records("a").map(|it| format!("{it}\n")).concat();
    for (shape, log) in [
        ("Docker", lines(&|it| docker(it).to_string())),
        ("containerd", lines(&|it| format!("{TIME} stdout F {it}"))),
        ("stern", lines(&|it| format!("\x1b[31mb\x1b[0m failopen {it}"))),
        ("stern's JSON", lines(&|it| json!({"pod": "b", "message": it}).to_string())),
        ("logcli", lines(&|it| format!(r#"{TIME} {{app="a", pod="b"}} {it}"#))),
        ("Loki's API", format!("{loki}\n")),
        ("logfmt", lines(&|it| format!(r#"app="a" msg={} n=1"#, json!(it.to_string())))),
        ("CSV", lines(&|it| format!(r#"1,"{}",b"#, it.to_string().replace('"', "\"\"")))),
        ("CloudWatch", format!("{cloudwatch:#}\r\n")),
        ("a GKE sink", lines(&|it| gke(it).to_string())),
        ("gcloud", format!("{:#}\n", each(&gke))),
        ("jq", lines(&|it| format!("{it:#}"))),
        (
            "Fluent Bit, twice over",
            lines(&|it| json!({"log": it.to_string(), "log_processed": it}).to_string()),
        ),
    ] {
        for log in [plain.clone() + &log, log + &plain] {
            let report = report(&[], &log);
            let totals = ["admitted", "neverRechecked"].map(|key| &report["totals"][key]);
            assert_eq!((totals, gaps(&report).as_str()), ([&json!(2); 2], ""), "{shape}");
        }
    }

    let [_, admitted, _] = records("b");
    let fields = || admitted.as_object().unwrap().iter().filter(|(key, _)| *key != "name");
    for unreadable in [
        String::from_iter(
            fields()
                .map(|(key, value)| format!("{key}: {}\n", value.to_string().trim_matches('"'))),
        ),
        Value::from_iter(fields().map(|(key, value)| (format!("log.{key}"), value.clone())))
            .to_string(),
        Value::from_iter(
            fields().map(|(key, value)| json!({"key": key, "value": {"stringValue": value}})),
        )
        .to_string(),
        docker(&admitted).to_string()[..90].into(),
        format!("{TIME} WARN  fallback rule=r uid=1"),
        format!("{TIME},warn,fallback,r,705ab4f5-6393-11e8-b7cc-42010a800002"),
        json!({"uid": "705ab4f5-6393-11e8-b7cc-42010a800002", "event": {"action": "fallback"}})
            .to_string(),
    ] {
        assert!(
            gaps(&report(&[], &(plain.clone() + &unreadable))).contains("cut off or not in JSON"),
            "{unreadable}"
        );
    }
    let forged = json!({"time": TIME, "event": "recheck", "uid": "a", "verdict": "allowed", "process": "ff"});
    assert_eq!(report(&[], &format!("{plain}annotation: {forged}"))["totals"]["neverRechecked"], 1);
}

const ALLOW: &str =
    "shutdown: {minDelay: 0s, quietPeriod: 0s}\nrules: [{name: r, timeout: 5s, fallback: allow}]";

#[tokio::test(flavor = "multi_thread")]
async fn a_whole_log_has_no_gap_and_every_loss_is_one() {
    let (_webhook, mut proxy) = start(ALLOW).await;
    proxy.until_events("checkpoint", 1).await;
    let strict =
        |flags: &[&str], log: &str| failopen(&[&["report", "--strict"], flags].concat(), log).code;
    assert_eq!(
        [strict(&[], &proxy.log()), strict(&["--since", "1h"], &proxy.log()), strict(&[], "")],
        [0, 1, 1].map(Some)
    );
    assert!(
        failopen(&["report"], &proxy.log()).ok().contains("do not cover an outage before that")
    );
    let later = (jiff::Timestamp::now() + ms(600_000)).to_string();
    assert!(gaps(&report(&["--until", &later], &proxy.log())).contains("breaks off"));

    proxy.terminate();
    proxy.exit_code().await;
    proxy.until_events("stopped", 1).await;
    let log = proxy.log();
    let lines: Vec<&str> = log.lines().collect();
    assert_eq!(gaps(&report(&[], &format!("{log}\n{log}"))), "");
    for lost in 0..lines.len() {
        let rest = [&lines[..lost], &lines[lost + 1..]].concat().join("\n");
        // A log that ends in a recent checkpoint is that of a running proxy.
        let may_be_running = lost + 1 == lines.len() && lines[lost - 1].contains("checkpoint");
        assert_eq!(strict(&[], &rest), Some((!may_be_running).into()), "without {}", lines[lost]);
    }
    assert!(gaps(&report(&["tests/released/log.jsonl"], "")).contains("not numbered"));
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_a_stalled_or_closed_output_loses_are_a_gap() {
    for is_closed in [false, true] {
        let (webhook, mut plan) = (Webhook::start(None), Plan::new(NAME));
        if is_closed {
            plan.before = "mkfifo \"$1.out\"; sed -u 20q \"$1.out\" & exec >\"$1.out\"".into();
        }
        let mut proxy = plan.start(&webhook, ALLOW).await;
        webhook.refuse().await;
        let (reading, mut caller) = (proxy.reading.clone(), proxy.server.caller());
        let stalled = reading.lock().await;
        for _ in 0..400 {
            assert_eq!(
                caller.ask(&review_in("a", "a")).await.unwrap().summary(),
                "allowed by r allow unavailable"
            );
        }
        proxy.terminate();
        assert_eq!(proxy.exit_code().await, Some(0));
        drop(stalled);
        proxy.until_events("fallback", 1).await;
        let report = report(&[], &proxy.log());
        assert!(
            report["totals"]["admitted"].as_u64() < Some(400) && !gaps(&report).is_empty(),
            "{}",
            report["coverage"]
        );
    }
}

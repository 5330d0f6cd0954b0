//! The commands that need no running proxy, and the demo.

use serde_json::json;

use crate::support::*;

#[test]
fn the_demo_passes() {
    assert!(failopen(&["demo"], "").ok().ends_with("Every outcome was as promised.\n"));
}

#[test]
fn check_warns_without_failing_and_fails_on_an_error() {
    let risky = "version: 1\ntls: {certFile: /absent}\nupstream: {url: 'https://127.0.0.1:1'}\nrules: [{name: a, timeout: 1s, fallback: allow}]";
    let ran = failopen(&["check", "-"], risky);
    assert!(
        ran.err.starts_with("warning: standard input:4:")
            && ran.ok().ends_with("ok, 1 rule, 2 warnings\n")
    );
    failopen(&["check", "--strict", "-"], risky).fails_with("allows everything");
    failopen(&["check", "-"], &risky.replace("tls", "tsl")).fails_with("2 | tsl: {certFile");
    failopen(&["check", "absent.yaml"], "").fails_with("absent.yaml: No such file");
}

#[test]
fn the_rules_that_inject_takes_can_be_checked_and_explained_but_not_served() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "rules: [{name: a, match: {resources: pods}, fallback: deny}]").unwrap();
    let path = file.path().to_str().unwrap();
    assert!(failopen(&["check", "--strict", path], "").ok().ends_with("ok, 1 rule\n"));
    let explained =
        failopen(&["explain", "--config", path, "-"], &review("pod-create").to_string());
    assert!(explained.ok().contains("deny"));
    failopen(&["serve", "--config", path], "").fails_with("`version` is required");
    failopen(&["check", "-"], "version: 1\nrules: []").fails_with("`upstream` is required");
    failopen(&["check", "-"], "upstream: 1\nrules: []").fails_with("standard input");
}

#[test]
fn explain_knows_each_kind_of_rule() {
    let mut pod = review("pod-create-generate-name");
    pod["request"]["userInfo"]["username"] =
        json!("system:serviceaccount:kube-system:replicaset-controller");
    let mut database = review("deployment-update");
    database["request"]["resource"]["resource"] = json!("databases");
    database["request"]["object"]["spec"]["tolerations"] = json!([]);
    let denial = r#"spec.template.spec.restartPolicy: Unsupported value: "OnFailure""#;
    let pause = r#"[{"op": "add", "path": "/spec/paused", "value": true}]"#;
    for (recipe, flags, review, expected) in [
        (
            "pod-injection",
            vec!["--path", "/mutate-v1-pod"],
            &pod,
            json!(["pods", "allow", "/metadata/labels/example.com~1unchecked"]),
        ),
        (
            "pod-injection",
            vec!["--path", "/mutate-v1-pod", "--remembered"],
            &pod,
            json!(["pods", "remembered", null]),
        ),
        (
            "pod-injection",
            vec!["--path", "/mutate-v1-pod", "--cause", "overloaded"],
            &pod,
            json!(["pods", "defer", null]),
        ),
        (
            "pod-injection",
            vec!["--path", "/mutate-v1-pod", "--timeout-seconds", "2"],
            &pod,
            json!(["pods", "defer", null]),
        ),
        ("pod-injection", vec![], &pod, json!([null, "defer", null])),
        (
            "pod-injection",
            vec!["--path", "/mutate-v1-pod", "--cause", "internalError"],
            &pod,
            json!(["pods", "pass", null]),
        ),
        ("fragile-fields", vec![], &database, json!(["fragile-fields", "deny", null])),
        (
            "waiver",
            vec!["--denial", denial],
            &review_in("batch", "a"),
            json!(["batch-restart-policy", "waive", null]),
        ),
        (
            "waiver",
            vec!["--denial", "other"],
            &review_in("batch", "a"),
            json!(["batch-restart-policy", "pass", null]),
        ),
        (
            "protect",
            vec!["--patch", pause],
            &review("deployment-update"),
            json!(["hands-off", "protect", null]),
        ),
    ] {
        let config = format!("deploy/recipes/{recipe}.yaml");
        let told = failopen(
            &[&["explain", "--output", "json", "--config", &config, "-"], &flags[..]].concat(),
            &review.to_string(),
        )
        .json();
        assert_eq!(
            json!([told["rule"], told["action"], told["patch"][0]["path"]]),
            expected,
            "{flags:?}"
        );
    }
    let explain = |review: &str| {
        failopen(
            &[
                "explain",
                "--config",
                "deploy/example/rules.yaml",
                &format!("tests/reviews/{review}.json"),
            ],
            "",
        )
    };
    assert!(
        explain("clusterrole-create")
            .ok()
            .contains("skipped  shop: `namespaces` does not hold\nrule     everything-else\n")
    );
    explain("conversion-review").fails_with("not an AdmissionReview");
}

#[test]
fn test_passes_right_cases_and_fails_wrong_ones() {
    let cases = read("deploy/recipes/fragile-fields.test.yaml");
    let test = |cases: &str| {
        failopen(&["test", "--config", "deploy/recipes/fragile-fields.yaml", "-"], cases)
    };
    assert!(test(&cases).ok().ends_with("3 passed, 0 failed\n"));
    for (from, to, expected) in [
        ("action: deny", "action: allow", "expected allow, got deny"),
        ("rule: fragile-fields", "rule: null", "expected rule none, got fragile-fields"),
        ("says: /spec/nodeSelector", "says: /spec/size", "expected the answer to say"),
    ] {
        let ran = test(&cases.replace(from, to));
        assert!(ran.code == Some(1) && ran.out.contains(expected), "{}", ran.out);
    }
    test(&cases.replace("failure: timeout", "failur: timeout"))
        .fails_with("did you mean `failure`?");

    let others = r#"cases:
      - {name: a, review: tests/reviews/pod-create.json, user: "system:serviceaccount:kube-system:job-controller", path: /mutate-v1-pod,
         remembered: {denial: "no"}, expect: {action: remembered, says: "no"}}"#;
    failopen(&["test", "--config", "deploy/recipes/pod-injection.yaml", "-"], others).ok();
}

#[test]
fn report_finds_outage_windows_and_implies_no_clean_bill() {
    let line = |time: &str, uid, action, extra: &str| {
        format!(
            r#"{{"time":"2027-01-01T{time}Z","event":"fallback","rule":"r","action":"{action}","cause":"timeout","uid":"{uid}"{extra}}}"#
        )
    };
    let log = [
        line("10:00:59", 1, "allow", ""),
        line("12:00:00", 2, "defer", ""),
        line("10:01:30", 3, "remembered", r#","allowed":true,"recheck":true"#),
        line("10:01:31", 4, "allow", r#","dryRun":true"#),
        line("12:00:01", 5, "waive", ""),
        line("12:00:02", 6, "protect", ""),
        line("12:00:03", 7, "allow", "")[..70].into(),
        line(
            "12:00:04",
            8,
            "deny",
            &format!(r#","name":{}"#, json!(line("13:00:00", 9, "allow", ""))),
        ),
    ];
    let report = failopen(&["report", "-o", "json", "--limit", "1"], &log.join("\n")).json();
    assert!(failopen(&["report", "README.md"], "").ok().starts_with("No record of failopen's"));
    let totals = [
        "admitted",
        "neverRechecked",
        "leftToFailurePolicy",
        "waived",
        "protected",
        "dryRuns",
        "lostRecords",
    ]
    .map(|key| &report["totals"][key]);
    assert_eq!(totals, [2, 2, 1, 1, 1, 1, 1]);
    assert_eq!(
        report["outages"][0],
        json!({"start": "2027-01-01T10:00:59Z", "end": "2027-01-01T10:01:30Z", "failures": 2, "admitted": 2})
    );
    assert_eq!(
        [&report["outages"], &report["neverRechecked"]].map(|list| list.as_array().unwrap().len()),
        [2, 1]
    );
}

#[test]
fn explain_and_test_read_a_review_with_its_keys_in_any_order() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.yaml");
    let rules = "rules: [{name: r, match: {namespaces: [shop]}, timeout: 1s, fallback: allow}]";
    std::fs::write(
        &config,
        format!("version: 1\nupstream: {{url: 'https://127.0.0.1:1'}}\n{rules}"),
    )
    .unwrap();
    let mut review = review("secret-create");
    review["request"].as_object_mut().unwrap().shift_remove("namespace");
    let case =
        json!({"name": "c", "review": review, "namespace": "shop", "expect": {"action": "allow"}});
    failopen(&["test", "-"], &json!({"config": config, "cases": [case]}).to_string()).ok();
    review["request"]["namespace"] = "shop".into();
    let explain = ["explain", "-o", "json", "--config", config.to_str().unwrap(), "-"];
    assert_eq!(failopen(&explain, &review.to_string()).json()["action"], "allow");
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(failopen(&["completions", shell], "").ok().contains("doctor"));
    }
}

#[test]
fn explain_makes_the_proxys_own_decision_on_an_internal_error_or_a_bad_patch() {
    let config = "{version: 1, upstream: {url: 'http://[::1]:1'}, rules: [{name: r, timeout: 1s, waive: {message: known}, \
                  fallback: {action: allow, causes: [internalError, badPatch]}}]}";
    for (flags, expected) in [
        (&["--cause", "internalError"][..], "allow internalError"),
        (&["--cause", "internalError", "--denial", "known"], "waive denial"),
        (&["--cause", "badPatch"], "allow badPatch"),
        (&["--patch", r#"[{"op":"add","path":"/no/parent","value":1}]"#], "allow badPatch"),
        (&["--cause", "shutdown"], "defer shutdown"),
    ] {
        let args =
            [&["explain", "--config", "-", "-o", "json", "tests/reviews/pod-create.json"], flags]
                .concat();
        let said = failopen(&args, config).json();
        assert_eq!(format!("{} {}", said["action"], said["cause"]).replace('"', ""), expected);
    }
}

/// `.cargo/config.toml` does not apply to `cargo install --git`, so the settings must not come from there.
#[test]
#[cfg(target_os = "linux")]
fn the_allocators_settings_are_in_the_binary() {
    let script = "_RJEM_MALLOC_CONF=confirm_conf:true \"$0\" --version";
    let shown = run("sh", &["-c", script, proxy_binary().to_str().unwrap()], "").err;
    let from_the_binary = shown.lines().find(|line| line.contains("global variable malloc_conf)"));
    assert!(from_the_binary.is_some_and(|line| line.contains("narenas:1,")), "{shown}");
    assert!(
        shown.contains("Set conf value: tcache_gc_incr_bytes:") && !shown.contains("Invalid"),
        "{shown}"
    );
}

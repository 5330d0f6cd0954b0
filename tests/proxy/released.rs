//! What users stored with a release still opens. Commit a399683 wrote or accepted the samples in
//! `tests/released`, and 42905eb those in its own folder there, so they are never edited.

use serde_json::Value;

use crate::support::*;

#[test]
fn their_configuration_and_test_file_give_the_same_results() {
    failopen(&["check", "tests/released/config.yaml"], "").ok();
    failopen(&["check", "tests/released/42905eb/config.yaml"], "").ok();
    let results = failopen(&["test", "tests/released/config.test.yaml"], "").ok();
    assert!(results.ends_with("8 passed, 0 failed\n"), "{results}");
}

#[test]
fn their_injections_can_be_checked_upgraded_and_removed() {
    let service: &[&str] = &["--service", "admission"];
    for (shape, flags) in
        [("numbered", &[][..]), ("named", &[]), ("unmounted", service), ("42905eb/standby", &[])]
    {
        let injected = read(&format!("tests/released/{shape}.injected.yaml"));
        let removed = documents(&read(&format!("tests/released/{shape}.removed.yaml")));
        failopen(&["check", "-"], &injected).ok();
        let upgrade = [&["inject", "--image", "failopen:next"], flags].concat();
        let upgraded = failopen(&upgrade, &injected).ok();
        assert!(upgraded.contains("failopen:next") && !upgraded.contains("failopen:0.1.0"));
        for manifests in [injected, upgraded] {
            assert_eq!(documents(&failopen(&["inject", "--remove"], &manifests).ok()), removed);
        }
    }
}

#[test]
fn their_log_gives_the_same_report() {
    for folder in ["tests/released", "tests/released/42905eb"] {
        let report = failopen(&["report", "-o", "json", &format!("{folder}/log.jsonl")], "").json();
        let released: Value =
            serde_json::from_str(&read(&format!("{folder}/report.json"))).unwrap();
        // A later release may add keys, but no entry to a list.
        for change in json_patch::diff(&released, &report).iter() {
            let is_key = change.path().last().is_some_and(|last| last.to_index().is_err());
            assert!(matches!(change, json_patch::PatchOperation::Add(_)) && is_key, "{change:?}");
        }
    }
}

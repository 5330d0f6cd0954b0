//! Small files that could expand without bound. Each is answered or refused within 256 MiB.

use std::io::Write;

use crate::support::*;

const HEAD: &str = "version: 1\nupstream: {url: 'http://127.0.0.1:1'}\n";

/// Past the limit an allocation fails, and the program aborts.
fn within_bounds(words: &str, input: &[u8]) -> Ran {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let script = format!("ulimit -d 262144; exec \"$0\" {words} \"$1\"");
    let ran =
        run("sh", &["-c", &script, binary().to_str().unwrap(), file.path().to_str().unwrap()], "");
    assert!(
        matches!(ran.code, Some(0 | 1)),
        "{words}: {:?} {}",
        ran.code,
        &ran.err[..ran.err.len().min(300)]
    );
    ran
}

/// A few hundred bytes that stand for 11,111 values.
fn aliases() -> String {
    let level =
        |n: usize| format!("x-{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 10].join(","));
    (1..=4).map(level).fold("x-0: &a0 a\n".to_owned(), |text, line| text + &line)
}

#[test]
fn a_long_key_is_not_copied_for_each_item_under_it() {
    let (key, items) = ("k".repeat(200_000), vec!["1"; 20_000].join(","));
    let nested = |top: &str| format!("{HEAD}{top}:\n  ? {key}\n  : [{items}]\n");
    within_bounds("check", nested("x-data").as_bytes()).ok();
    within_bounds("check", nested("limits").as_bytes()).fails_with("limits.kkk");
    let repeated = format!("{HEAD}x-a: &a {key}\nx-b: [{}]", vec!["*a"; 20_000].join(","));
    within_bounds("check", repeated.as_bytes()).fails_with("once its aliases are expanded");
}

#[test]
fn a_line_is_not_copied_for_each_warning_on_it() {
    let rules = Vec::from_iter((0..5000).map(|n| format!("{{name: r{n}}}"))).join(",");
    let ran = within_bounds("check", format!("{HEAD}rules: [{rules}]").as_bytes());
    assert!(ran.err.len() < 2 << 20 && ran.ok().contains("5000 rules, 5000 warnings"));
}

#[test]
fn rules_that_share_a_long_list_are_not_all_compared() {
    let globs = Vec::from_iter((0..250).map(|n| format!("'*{n}*'"))).join(",");
    let rule = |n| format!("- {{name: r{n}, match: {{names: *a, groups: ['*{n}-*']}}}}\n");
    let rules = String::from_iter((0..400).map(rule));
    within_bounds("check", format!("{HEAD}x-a: &a [{globs}]\nrules:\n{rules}").as_bytes()).ok();
}

#[test]
fn all_the_documents_of_an_input_share_its_limit() {
    let manifests = read("tests/manifests/named.yaml");
    let inject = "inject --image i --keep-prestop";
    let each = format!("---\nkind: Other\n{}", aliases());
    within_bounds(inject, (manifests.clone() + &each).as_bytes()).ok();
    within_bounds(inject, (manifests + &each.repeat(400)).as_bytes())
        .fails_with("aliases are expanded");
    let config = serde_json::json!({"kind": "ConfigMap", "data": {"config.yaml": format!("{HEAD}{}", aliases())}});
    let each = format!("---\n{config}\n");
    within_bounds("check", each.repeat(2).as_bytes()).ok();
    within_bounds("check", each.repeat(400).as_bytes()).fails_with("aliases are expanded");
}

#[test]
fn a_small_gzip_is_not_unzipped_without_end() {
    let zip = |text: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        encoder.write_all(text).and_then(|()| encoder.finish()).unwrap()
    };
    let file = [zip(br#"{"auditID":""#), zip(&vec![b'x'; 1 << 20]).repeat(1000)].concat();
    within_bounds("report", &file).fails_with("times its size");
}

//! The docs, the examples and the schema stay in step with the program.

use std::fs;

use regex::Regex;

use crate::support::*;

fn files(folder: &str) -> Vec<String> {
    let names = fs::read_dir(project(folder))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.map(|name| format!("{folder}/{name}")).collect()
}

fn pages() -> Vec<String> {
    files("docs")
        .into_iter()
        .filter(|page| page.ends_with(".md"))
        .chain(["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(String::from))
        .collect()
}

fn captures(pattern: &str, text: &str) -> Vec<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].into()).collect()
}

#[test]
fn every_example_configuration_loads_without_a_warning() {
    let recipes = files("deploy/recipes").into_iter().filter(|file| !file.ends_with(".test.yaml"));
    for file in
        recipes.chain(["deploy/component/config.yaml".into(), "deploy/example/rules.yaml".into()])
    {
        failopen(&["check", "--strict", &file], "").ok();
    }
    let blocks: Vec<String> = pages()
        .iter()
        .flat_map(|page| {
            captures("(?s)```yaml\n((?:version|rules|tls|upstream):.*?)```", &read(page))
        })
        .collect();
    assert!(blocks.len() >= 4);
    for block in blocks {
        let is_partial = block.contains("url:") && !block.contains("version:");
        let lacking = String::from(if is_partial { "version: 1\n" } else { "" });
        let block = if block.contains("rules:") { block } else { block + "rules: []\n" };
        failopen(&["check", "--strict", "-"], &(lacking + &block)).ok();
    }
}

#[test]
fn the_schema_is_current_and_the_reference_has_its_every_key() {
    let schema = failopen(&["schema"], "");
    assert!(
        schema.out == read("docs/config.schema.json"),
        "run: cargo run -- schema > docs/config.schema.json"
    );
    let (schema, reference) = (schema.json(), read("docs/configuration.md"));
    let types = schema["definitions"].as_object().unwrap().values().chain([&schema]);
    for key in types.filter_map(|each| each["properties"].as_object()).flat_map(|keys| keys.keys())
    {
        assert!(Regex::new(&format!("[`.]{key}[`.]")).unwrap().is_match(&reference), "{key}");
    }
}

#[test]
fn the_schema_takes_the_spellings_that_check_takes_and_no_typo() {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:config", failopen(&["schema"], "").json()).unwrap();
    let schema = compiler.compile("urn:config", &mut schemas).unwrap();
    for (rest, is_valid) in [
        ("x-shared: {a: 1}\ntls:\nlimits:\nrules:", true),
        (
            "listen: 9000\nlimits: {bodyBytes: ' 1.5 MiB', connections: '10'}\nshutdown: {minDelay: 0, timeout: 1m 30 s}",
            true,
        ),
        ("tls: {trustedBy: MutatingWebhookConfiguration/a}", true),
        (
            "rules: [{name: r, shadow: 'Yes', timeout: 1s, except: null, waive: [], fallback: ALLOW}]",
            true,
        ),
        (
            "rules: [{name: r, match: {operations: create, scope: cluster}, fallback: {action: Deny, causes: badresponse}}]",
            true,
        ),
        (
            "rules: [{name: r, timeout: 1s, fallback: {action: allow, budget: {allows: 1, then: DENY}}}]",
            true,
        ),
        ("rulez: []", false),
        ("rules: [{name: r, fallback: alow}]", false),
        ("rules: [{name: r, timeout: 5}]", false),
        ("rules: [{name: r, match: {namespaces: null}}]", false),
    ] {
        let text = format!("version: '1'\nupstream: {{url: 'https://127.0.0.1:1'}}\n{rest}");
        let by_check = failopen(&["check", "-"], &text).code == Some(0);
        let by_schema = schemas.validate(&documents(&text)[0], schema).is_ok();
        assert_eq!((by_check, by_schema), (is_valid, is_valid), "{rest}");
    }
}

#[test]
fn every_metric_event_and_alert_is_documented() {
    let page = read("docs/monitoring.md");
    let metrics =
        captures(r#"(?:counters?|gauges?|opts)\(\s*"(\w+)""#, &read("src/telemetry/metrics.rs"))
            .into_iter()
            .map(|name| format!("`failopen_{name}"));
    let alerts = captures(r"alert: (\w+)", &read("deploy/monitoring/alerts.yaml"))
        .into_iter()
        .map(|name| format!("### {name}"));
    let source = run("sh", &["-c", "find src -name '*.rs' -exec cat {} +"], "").ok();
    let events = captures(r#"log::(?:info|warn)\(\s*"(\w+)""#, &source)
        .into_iter()
        .map(|name| format!("`{name}`"));
    let names: Vec<String> = metrics.chain(alerts).chain(events).collect();
    assert!(names.len() > 45);
    assert_eq!(names.iter().filter(|name| !page.contains(*name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn the_architecture_page_matches_the_tree() {
    let mut listed = captures(r"(?m)^\| `(\w+)(?:/|\.rs)` \|", &read("docs/architecture.md"));
    let mut present: Vec<String> =
        files("src").iter().map(|path| path[4..].trim_end_matches(".rs").into()).collect();
    present.retain(|name| name != "lib" && name != "main");
    listed.sort();
    present.sort();
    assert_eq!(listed, present);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &String| {
        heading
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in pages() {
        for link in captures(r"\]\(([^):]+)\)", &read(&page)) {
            let (file, heading) = link.split_once('#').unwrap_or((&link, ""));
            let mut path = std::path::PathBuf::from(project(&page));
            if !file.is_empty() {
                path.set_file_name(file);
            }
            let text = fs::read_to_string(path).unwrap_or_else(|_| panic!("{page}: {link}"));
            let is_there = captures(r"(?m)^#+ (.*)", &text).iter().any(|it| anchor(it) == heading);
            assert!(heading.is_empty() || is_there, "{page}: {link}");
        }
    }
}

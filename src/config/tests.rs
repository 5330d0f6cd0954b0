//! Configurations as people save them, and as they get them wrong.

use proptest::prelude::*;

use super::load::load_all;
use super::settings::Config;
use super::value::Span;
use crate::fixtures;

const CLEAN: &str = "\
version: 1
upstream:
  url: https://127.0.0.1:9443
  maxInFlight: 64
rules:
  - name: a
    match: {operations: [CREATE], namespaces: [shop]}
    timeout: 1500ms
    fallback: {action: allow, budget: {allows: 5, per: 90s}}
  - name: b
    match: {operations: [CREATE], namespaces: [bank]}
";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse("c.yaml", text.as_bytes())
        .map(|(config, _)| config)
        .map_err(|problem| problem.to_string())
}

#[test]
fn every_way_of_saving_gives_the_same_result() {
    let json: serde_json::Value = serde_saphyr::from_str(CLEAN).unwrap();
    let anchored = CLEAN.replace("{operations: [CREATE], namespaces", "{<<: *creates, namespaces");
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("# about\n---\n{CLEAN}---\n"),
        CLEAN.replace('\n', "  # why\n"),
        format!("x-shared: &creates {{operations: [CREATE], namespaces: [other]}}\n{anchored}"),
        json.to_string(),
        format!("{json:#}").replace("  ", "\t"),
        CLEAN.replace("[shop]", "shop").replace("[CREATE]", "create"),
        CLEAN.replace("action: allow", "action: Allow"),
        CLEAN.replace("90s", "1m30s").replace("1500ms", "1.5s"),
        CLEAN
            .replace("64", "\"64\"")
            .replace("version: 1", "version: '1'")
            .replace("allows: 5", "allows: \"5\""),
        format!("{CLEAN}    except:\ntls:\nlimits: {{bodyBytes: 32MiB, bufferBytes: 134217728}}\n"),
    ] {
        assert_eq!(parse(&variant), Ok(parse(CLEAN).unwrap()), "{variant}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Config::parse("c.yaml", &utf16).unwrap().0, parse(CLEAN).unwrap());
    assert_eq!(fixtures::config(""), fixtures::config("[]"));
}

#[test]
fn each_mistake_names_its_line_its_field_and_its_remedy() {
    for (from, to, expected) in [
        (
            "timeout:",
            "timeuot:",
            "8:5: rules[0].timeuot: unknown key `timeuot`; did you mean `timeout`?",
        ),
        (
            "allows:",
            "alows:",
            "9:40: rules[0].fallback.budget.alows: unknown key `alows`; did you mean `allows`?",
        ),
        ("rules:", "rulez: []\nrules:", "5:1: rulez: unknown key `rulez`; did you mean `rules`?"),
        ("1500ms", "5", "8:5: rules[0].timeout: `5` has no unit; write `5ms`, `5s` or `5m`"),
        ("1500ms", "0s", "8:5: rules[0].timeout: must be more than zero"),
        (
            "namespaces: [shop]",
            "resources: [Pod]",
            "7:47: rules[0].match.resources[0]: `Pod` looks like a kind",
        ),
        (
            "namespaces: [shop]",
            "apiGroups: [core]",
            "rules[0].match.apiGroups[0]: `core` is not an API group; the core group is written \"\"",
        ),
        ("[shop]", "[]", "rules[0].match.namespaces: this is empty"),
        ("[shop]", "", "rules[0].match.namespaces: this is empty"),
        ("[shop]", "[0123]", "put it in quotes"),
        ("[shop]", "'a, b'", "one namespace per list entry"),
        ("[shop]", "[*]", "7:48: this is not valid YAML"),
        ("  - name: b", "    name: b\n  - name: c", "10:5: duplicate key `name`"),
        ("name: b", "name: a", "10:5: rules[1].name: an earlier rule is also named `a`"),
        (
            "    timeout: 1500ms\n",
            "",
            "6:5: rules[0].timeout: is required when the fallback can allow",
        ),
        ("action: allow", "action: alow", "did you mean `allow`?"),
        ("action: allow", "action: allow, mutate: {labels: {a: b}}", "needs `match.paths`"),
        ("    timeout", "    except: [{}]\n    timeout", "rules[0].except[0]: is empty"),
        ("127.0.0.1", "webhook.svc", "2:1: upstream.caFile: is required off loopback"),
        ("https://127.0.0.1", "http://10.0.0.1", "3:3: upstream.url: http:// is only for loopback"),
        ("9443", "9543", "points at the proxy itself"),
        ("9443", "9443/validate", "remove the path"),
        ("version: 1\n", "", "the key `version` is required"),
        ("version: 1", "version: 2", "1:1: version: unknown value `2`"),
        ("rules:", "---\nrules:", "6:1: a second YAML document starts here"),
        (CLEAN, "# nothing\n", "the file is empty"),
    ] {
        let error = parse(&CLEAN.replacen(from, to, 1)).unwrap_err();
        assert!(error.starts_with("c.yaml") && error.contains(expected), "{to}: {error}");
    }
}

#[test]
fn durations_are_read_as_go_reads_them_with_spaces_allowed() {
    let millis = |text: &str| text.parse::<Span>().ok().map(|span| span.0.as_millis());
    for text in ["90s", "1.5m", "30s1m", ".5m 1 m", " 1m 29s 1000 ms ", "90000000µs"] {
        assert_eq!(millis(text), Some(90_000), "{text}");
    }
    for text in ["", "-", "s", "-1s", "1 5s", "1d", "1e3s", "9000h", "1s1", &"9".repeat(400)] {
        assert_eq!(millis(text), None, "{text}");
    }
}

#[test]
fn an_error_inside_a_config_map_shows_the_manifests_own_line() {
    let indented = CLEAN.replace("timeout", "timeuot").replace('\n', "\n    ");
    let manifest =
        format!("kind: Service\n---\nkind: ConfigMap\ndata:\n  config.yaml: |\n    {indented}");
    let error = load_all("m.yaml", manifest.as_bytes()).unwrap_err().to_string();
    assert!(
        error.starts_with("m.yaml:13:9: ")
            && error.ends_with("\n 13 |         timeuot: 1500ms\n    |         ^"),
        "{error}"
    );
}

#[test]
fn risky_and_unreachable_rules_are_warned_of() {
    for (rules, expected) in [
        ("{name: a, timeout: 1s, fallback: allow}", "allows everything"),
        (
            "{name: a, timeout: 1s, fallback: allow}",
            "admits writes to Namespaces, RBAC, Secrets, certificates, APIs,",
        ),
        (
            "{name: a, match: {namespaces: x}, timeout: 1s, fallback: allow}",
            "admits writes to Namespaces, RBAC, Secrets,",
        ),
        (
            "{name: a, match: {apiGroups: constraints.gatekeeper.sh}, timeout: 1s, fallback: allow}",
            "admits writes to constraints.gatekeeper.sh,",
        ),
        (
            "{name: a, match: {resources: '*', operations: '*'}, timeout: 1s, fallback: allow}",
            "allows everything",
        ),
        (
            "{name: a, match: {resources: pods, objectSelector: {matchLabels: {a: b}}}, timeout: 1s, fallback: allow}",
            "what a tenant controls",
        ),
        (
            "{name: a, match: {users: u}, timeout: 1s, fallback: {action: allow, causes: callerDeadline}}",
            "--request-timeout",
        ),
        ("{name: a, match: {users: u}, timeout: 12s, fallback: allow}", "timeoutSeconds: 13"),
        (
            "{name: a, match: {namespaces: 'team-*'}}, {name: b, match: {namespaces: team-x, resources: pods}}",
            "`b` is unreachable",
        ),
        ("{name: a, match: {resources: [pods, secret]}}", "`secret`, which matches no"),
        (
            "{name: a, match: {users: u}, except: [{resources: pod/exec}]}",
            "`pod`, which matches no",
        ),
        ("{name: a, match: {users: u}, waive: {message: 'a.*'}}", "second violation"),
        ("{name: a, match: {namespaces: team-x}}, {name: b, match: {namespaces: 'team-*'}}", ""),
        (
            "{name: a, shadow: true}, {name: b, timeout: 1s, fallback: {action: allow, budget: {allows: 1}}}",
            "",
        ),
    ] {
        let text = format!("{{version: 1, upstream: {{url: 'http://[::1]:1'}}, rules: [{rules}]}}");
        let warnings: Vec<_> = Config::parse("c", text.as_bytes())
            .unwrap()
            .1
            .iter()
            .map(|w| w.summary().to_owned())
            .filter(|it| expected.contains("admits writes") == it.contains("admits writes"))
            .collect();
        assert!(
            warnings.len() == usize::from(!expected.is_empty())
                && warnings.concat().contains(expected),
            "{rules}: {warnings:?}"
        );
    }
}

proptest! {
    #![proptest_config(fixtures::seeded())]

    #[test]
    fn a_damaged_file_loads_or_names_itself(at in 0..CLEAN.len(), cut in 0usize..12, junk in "[-:{}\\[\\]*&!|>'\"#\n é0-9]{0,4}") {
        let damaged = format!("{}{junk}{}", &CLEAN[..at], &CLEAN[(at + cut).min(CLEAN.len())..]);
        prop_assert!(parse(&damaged).err().is_none_or(|error| error.starts_with("c.yaml")));
    }
}

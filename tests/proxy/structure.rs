//! The source has the shape that `docs/architecture.md` draws.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

use crate::support::*;

/// Each top-level module's source, without its unit tests.
fn modules() -> BTreeMap<String, String> {
    let mut modules = BTreeMap::<String, String>::new();
    for path in run("find", &["src", "-name", "*.rs", "!", "-name", "tests.rs"], "").ok().lines() {
        let (name, text) = (path.split(['/', '.']).nth(1).unwrap(), read(path));
        let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        modules.entry(name.into()).or_default().push_str(text);
    }
    modules.retain(|name, _| !["lib", "main", "fixtures", "fuzz"].contains(&name.as_str()));
    modules
}

#[test]
fn imports_go_one_way_and_are_those_of_the_diagram() {
    let (page, modules) = (read("docs/architecture.md"), modules());
    let rows = Regex::new(r"(?m)^(\w+) +-> *(.*)$").unwrap();
    let rows: Vec<_> = rows.captures_iter(&page).map(|row| row.extract::<2>().1).collect();
    let order: Vec<&str> = rows.iter().map(|[name, _]| *name).collect();
    assert_eq!(
        BTreeSet::from_iter(order.iter().copied()),
        modules.keys().map(String::as_str).collect()
    );

    let import = Regex::new(r"\bcrate::(\w+|\{)").unwrap();
    for (place, [name, drawn]) in rows.iter().enumerate() {
        let source = &modules[*name];
        assert!(!source.contains("super::super"), "{name}: write crate::, which this test reads");
        let imports: BTreeSet<&str> =
            (import.captures_iter(source).map(|found| found.extract::<1>().1[0]))
                .filter(|import| import != name && *import != "fixtures")
                .collect();
        assert_eq!(imports, drawn.split_whitespace().collect(), "{name}");
        assert!(
            imports.iter().all(|import| order[place..].contains(import)),
            "{name} imports upwards"
        );
    }
}

#[test]
fn policy_and_the_wire_format_are_pure() {
    let impure =
        Regex::new(r"tokio|parking_lot|Mutex|Atomic|Instant|::now\(|std::(fs|net|env|thread)")
            .unwrap();
    for name in ["policy", "admission"] {
        // The count of one CEL evaluation's steps, which the crate wants to be `Sync`.
        let source = modules()[name].replace("AtomicIsize", "");
        assert_eq!(impure.find(&source).map(|found| found.as_str()), None, "{name}");
    }
}

#[test]
fn each_promise_names_a_file_and_a_test_that_exist() {
    let page = read("docs/architecture.md");
    let tests = run("grep", &["-rh", "--exclude-dir=fuzz", "fn ", "src", "tests"], "").ok();
    let promises: Vec<&str> =
        page.lines().filter(|line| Regex::new(r"^\| \d+\. ").unwrap().is_match(line)).collect();
    assert_eq!(promises.len(), 11);
    for promise in promises {
        let [_, _, files, proofs, _] = promise.split('|').collect::<Vec<_>>()[..] else {
            panic!("{promise}")
        };
        let quoted =
            |cell: &str| cell.split('`').skip(1).step_by(2).map(String::from).collect::<Vec<_>>();
        assert!(!quoted(files).is_empty() && !quoted(proofs).is_empty(), "{promise}");
        for file in quoted(files) {
            assert!(std::path::Path::new(&project(&format!("src/{file}"))).exists(), "{file}");
        }
        for test in quoted(proofs) {
            assert!(tests.contains(&format!("fn {test}(")), "{test}");
        }
    }
}

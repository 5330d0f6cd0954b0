//! The source has the shape that `docs/architecture.md` draws.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;

use crate::support::*;

/// Each file's source without its unit tests, by its module's path, such as `net::tls`.
fn files() -> BTreeMap<String, String> {
    let paths = run("find", &["src", "-name", "*.rs", "!", "-name", "tests.rs"], "").ok();
    let file = |path: &str| {
        let module = path["src/".len()..].trim_end_matches(".rs").trim_end_matches("/mod");
        let text = read(path).split("#[cfg(test)]\nmod tests {").next().unwrap().into();
        (module.replace('/', "::"), text)
    };
    paths.lines().map(file).collect()
}

/// The same for each top-level module.
fn modules() -> BTreeMap<String, String> {
    let mut modules = BTreeMap::<String, String>::new();
    for (module, text) in files() {
        modules.entry(module.split("::").next().unwrap().into()).or_default().push_str(&text);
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

/// The pairs of files in which each names the other, in a `use`, a re-export or any other path.
fn mutual_imports(files: &BTreeMap<String, String>) -> Vec<[&str; 2]> {
    let not_imports = Regex::new(r"//.*|pub\(in [^)]*\)").unwrap();
    let paths = Regex::new(r"((?:\w+::)+)(\w+|\*|\{[^}]*\})").unwrap();
    let mut imports = BTreeSet::new();
    for (module, text) in files {
        let parent = module.rsplit_once("::").map_or("", |(parent, _)| parent);
        for found in paths.captures_iter(&not_imports.replace_all(text, "")) {
            assert!(!found[2][1..].contains('{'), "{module}: write one `use` for each module");
            for last in found[2].trim_matches(['{', '}']).split(',') {
                let path = format!("{}{}", &found[1], last.trim());
                let (first, rest) = path.split_once("::").unwrap();
                let whole = match first {
                    "crate" => format!("{rest}::"),
                    "super" => format!("{parent}::{rest}::"),
                    "self" => format!("{module}::{rest}::"),
                    _ => format!("{module}::{path}::"),
                };
                let named = files.keys().rfind(|it| whole.starts_with(&format!("{it}::")));
                imports.extend(named.map(|named| [module.as_str(), named]));
            }
        }
    }
    imports.iter().filter(|[a, b]| a < b && imports.contains(&[*b, *a])).copied().collect()
}

#[test]
fn no_two_files_import_each_other() {
    assert_eq!(mutual_imports(&files()), [[""; 2]; 0]);

    for ([a, b], expected) in [
        ([("m::a", "use super::b::B;"), ("m::b", "use crate::m::a::{A, C};")], 1),
        ([("m::a", "use super::{b, c};"), ("m::b", "fn f() { super::a::g() }")], 1),
        ([("m", "fn f() { a::g() }"), ("m::a", "use super::T;")], 1),
        ([("m", "pub use self::a::A;"), ("m::a", "use super::T;")], 1),
        ([("m", "use self::a::A;"), ("m::a", "use super::*;")], 1),
        ([("m", "mod a;"), ("m::a", "use super::T;")], 0),
    ] {
        let files = BTreeMap::from([a, b].map(|(module, text)| (module.into(), text.into())));
        assert_eq!(mutual_imports(&files).len(), expected, "{files:?}");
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
    assert!(!modules()["policy"].contains("kube::"));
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

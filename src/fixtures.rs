//! Real reviews and small builders for the unit tests.

use std::fs;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::admission::Review;
use crate::config::Config;
use crate::policy::Rule;

const REVIEWS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reviews");

pub(crate) fn body(name: &str) -> Bytes {
    fs::read(format!("{REVIEWS}/{name}.json")).unwrap().into()
}

pub(crate) fn certificate(name: &str) -> String {
    fs::read_to_string(format!("{REVIEWS}/../certificates/{name}.crt")).unwrap()
}

pub(crate) fn bodies() -> impl Iterator<Item = (String, Bytes)> {
    fs::read_dir(REVIEWS).unwrap().map(|entry| {
        let name = entry.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned();
        (name.clone(), body(&name))
    })
}

pub(crate) fn review(name: &str) -> Review {
    Review::read(&body(name)).unwrap()
}

/// A real review after `edit` has changed its `request`.
pub(crate) fn edited(name: &str, edit: impl FnOnce(&mut Value)) -> Review {
    let mut document: Value = serde_json::from_slice(&body(name)).unwrap();
    edit(&mut document["request"]);
    Review::read(&document.to_string().into()).unwrap()
}

/// A real review whose uid is `u`.
pub(crate) fn review_u() -> Review {
    edited("secret-create", |request| request["uid"] = "u".into())
}

/// An answer to [`review_u`] with these further members in its `response`.
pub(crate) fn answer_v1(members: &str) -> String {
    let head = r#""kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1""#;
    format!(r#"{{{head},"response":{{"uid":"u",{members}}}}}"#)
}

/// A configuration with these rules, given as a YAML flow sequence.
pub(crate) fn config(rules: &str) -> Config {
    let text = format!("version: 1\nupstream: {{url: 'http://127.0.0.1:1'}}\nrules: {rules}");
    Config::parse("test.yaml", text.as_bytes()).unwrap_or_else(|error| panic!("{error}")).0
}

/// The rule `r` with these further keys.
pub(crate) fn rule(keys: &str) -> Rule {
    config(&format!("[{{name: r, {keys}}}]")).rules.remove(0)
}

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub(crate) fn seeded() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Small JSON values over few keys, so that generated pointers often hit something.
pub(crate) fn json_value() -> impl Strategy<Value = Value> {
    let leaf =
        prop_oneof![Just(Value::Null), (0..3).prop_map(Value::from), "[xy]".prop_map(Value::from)];
    leaf.prop_recursive(3, 16, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec(("a|b|name", inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

/// Pointers below `/spec` over the keys of [`json_value`].
pub(crate) fn json_pointer() -> impl Strategy<Value = String> {
    "/spec(/(a|b|name|0|1)){0,3}"
}

/// One RFC 6902 operation over [`json_pointer`]s.
pub(crate) fn json_operation() -> impl Strategy<Value = Value> {
    ("add|add|replace|remove|move|copy", json_pointer(), "(/-)?", json_pointer(), json_value())
        .prop_map(|(op, path, end, from, value)| match op.as_str() {
            "add" => serde_json::json!({"op": op, "path": path + &end, "value": value}),
            "replace" => serde_json::json!({"op": op, "path": path, "value": value}),
            "remove" => serde_json::json!({"op": op, "path": path}),
            _ => serde_json::json!({"op": op, "path": path, "from": from}),
        })
}

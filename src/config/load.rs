//! Turns a file into configurations, whether it is bare or holds ConfigMaps.

use serde_json::{Value, json};

use super::document::{Document, Problem, Source};
use super::settings::{Config, File};
use super::{lint, validate};

/// The key of the configuration in the ConfigMaps that this project ships and injects.
pub(crate) const KEY: &str = "config.yaml";

/// `SECTIONS` may be blank at the top level. `MAY_BE_EMPTY` keys may be blank at any level.
const SECTIONS: [&str; 5] = ["tls", "upstream", "limits", "shutdown", "record"];
const MAY_BE_EMPTY: [&str; 8] =
    ["rules", "except", "waive", "protect", "trustedBy", "matchExpressions", "values", "patch"];

/// Past this many, a warning does not show its line, and a running proxy does not log it.
pub(crate) const WARNINGS_SHOWN: usize = 100;

/// A configuration and the warnings about it.
type Loaded = (Config, Vec<Problem>);

impl Config {
    /// The JSON Schema, for editors.
    pub(crate) fn schema() -> schemars::Schema {
        let generator = schemars::generate::SchemaSettings::draft07().into_generator();
        let mut schema = generator.into_root_schema_for::<File>();
        schema.insert("patternProperties".into(), serde_json::json!({"^x-": true}));
        allow_blanks(schema.pointer_mut(""));
        schema
    }

    /// Reads a bare configuration.
    pub(crate) fn parse(name: &str, bytes: &[u8]) -> Result<Loaded, Problem> {
        let source = Source::new(name, bytes)?;
        bare(&source, source.documents()?, |_| ())
    }
}

/// Reads a bare configuration, or every configuration in a stream of manifests.
/// Each comes with its text.
pub(crate) fn load_all(name: &str, bytes: &[u8]) -> Result<Vec<(Loaded, String)>, Problem> {
    let source = Source::new(name, bytes)?;
    let documents = source.documents()?;
    if documents.iter().all(|document| document.value.get("kind").is_none()) {
        return Ok(vec![(bare(&source, documents, complete_rules)?, source.text.clone())]);
    }
    let mut found = Vec::new();
    for document in documents.iter().filter(|document| document.value["kind"] == "ConfigMap") {
        let Some(data) = document.value["data"].as_object() else { continue };
        let alone = documents.len() == 1 && data.len() == 1;
        let ours =
            document.value["metadata"]["name"].as_str().is_some_and(|n| n.contains("failopen"));
        for (key, value) in data {
            let Some(text) = value.as_str() else {
                let remedy = format!("a ConfigMap holds text; write `{key}: |`");
                return Err(document.problem(&format!("data.{key}"), &remedy));
            };
            let shaped = text.contains("upstream") && text.contains("version");
            if alone || shaped || (ours && key == KEY) {
                let inner = embedded(&source, document, key, text);
                found.push((bare(&inner, inner.documents()?, |_| ())?, text.to_owned()));
            }
        }
    }
    if found.is_empty() {
        let remedy = format!(
            "no ConfigMap here holds a failopen configuration; put one under data.\"{KEY}\""
        );
        return Err(Problem::new(name, &remedy));
    }
    Ok(found)
}

/// The text under a ConfigMap's key. A block scalar keeps its place in the outer file, so that
/// errors name the line that an editor shows.
fn embedded(outer: &Source, document: &Document, key: &str, text: &str) -> Source {
    let start = document.line_of(&format!("data.{key}")).unwrap_or(0);
    let written: Vec<&str> =
        (start..start + text.lines().count()).map_while(|it| outer.line(it)).collect();
    let in_place = written.iter().map(|line| line.trim()).eq(text.lines().map(str::trim));
    // Only a marker in the first column separates documents, so indenting one would break it.
    if in_place && !text.lines().any(|line| line.starts_with("---") || line.starts_with("...")) {
        outer.part(&outer.name, written.join("\n"), start)
    } else if in_place {
        outer.part(&outer.name, text.into(), start)
    } else {
        outer.part(&format!("{} (data.{key})", outer.name), text.into(), 0)
    }
}

/// A file for `inject --config` may have rules and neither `version` nor `upstream.url`. The rules
/// mean the same whichever port `inject` fills in.
fn complete_rules(value: &mut Value) {
    let lacks_url =
        value.get("upstream").is_none_or(|it| it.is_object() && it.get("url").is_none());
    if value.get("rules").is_some() && value.get("version").is_none() && lacks_url {
        json_patch::merge(
            value,
            &json!({"version": 1, "upstream": {"url": "https://127.0.0.1:9443"}}),
        );
    }
}

fn bare(
    source: &Source,
    documents: Vec<Document>,
    complete: fn(&mut Value),
) -> Result<Loaded, Problem> {
    let mut documents = documents.into_iter();
    let Some(mut document) = documents.next() else {
        return Err(Problem::new(
            &source.name,
            "the file is empty; it needs at least `version` and `upstream.url`",
        ));
    };
    if let Some(second) = documents.next() {
        return Err(
            second.problem("", "a second YAML document starts here; remove the `---` before it")
        );
    }
    if document.value.get("kind").is_some() {
        return Err(document
            .problem("kind", "this is a manifest; mount the ConfigMap and name the file in it"));
    }
    let mut value = document.value.take();
    complete(&mut value);
    drop_blanks(&mut value, true).map_err(|field| {
        document.problem(&field, "this is empty; give it a value or remove the key")
    })?;
    document.value = value;
    let mut room = source.quota.patterns().get();
    let config = validate::compile(document.read()?, &mut room)
        .map_err(|invalid| document.problem(&invalid.field, &invalid.remedy))?;
    source.quota.patterns().set(room);
    let warnings = (lint::warnings(&config).iter().enumerate())
        .map(|(index, (field, message))| {
            document.problem_at(field, message, index < WARNINGS_SHOWN)
        })
        .collect();
    Ok((config, warnings))
}

/// Drops sections left empty and `x-` keys, which hold anchors. Any other blank is an error:
/// read as absent, `namespaces:` or `causes: []` would widen a rule. The error is its path from `value`.
fn drop_blanks(value: &mut Value, top: bool) -> Result<(), String> {
    match value {
        Value::Null => return Err(String::new()),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                drop_blanks(item, false).map_err(|path| format!("[{index}]{path}"))?;
            }
        }
        Value::Object(map) => {
            let is_blank =
                |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
            let may_be_empty =
                |key: &str| MAY_BE_EMPTY.contains(&key) || (top && SECTIONS.contains(&key));
            map.retain(|key, value| {
                !(is_blank(value) && may_be_empty(key) || top && key.starts_with("x-"))
            });
            // A patch's values and a probe's are the user's data, so they may be blank.
            // A remaining top-level
            // blank is left to the deserializer, whose error names the key.
            for (key, value) in map.iter_mut().filter(|(key, value)| {
                *key != "patch"
                    && !(*key == "probe" && value.is_object())
                    && !(top && is_blank(value))
            }) {
                if value.as_array().is_some_and(Vec::is_empty) {
                    return Err(format!(".{key}"));
                }
                drop_blanks(value, false).map_err(|path| format!(".{key}{path}"))?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Lets a JSON Schema of the file take the blanks that [`drop_blanks`] drops.
fn allow_blanks(schema: Option<&mut Value>) {
    let Some(Value::Object(schema)) = schema else { return };
    let allow = |of: Option<&mut Value>, keys: &[&str]| {
        let properties = of.and_then(Value::as_object_mut).into_iter().flatten();
        for (_, property) in properties.filter(|(key, _)| keys.contains(&key.as_str())) {
            let description =
                property.as_object_mut().and_then(|it| it.shift_remove("description"));
            *property = json!({"anyOf": [property.take(), {"enum": [null, []]}]});
            description.into_iter().for_each(|text| property["description"] = text);
        }
    };
    allow(schema.get_mut("properties"), &[&SECTIONS[..], &MAY_BE_EMPTY].concat());
    let types = schema.get_mut("definitions").and_then(Value::as_object_mut).into_iter().flatten();
    types.for_each(|(_, each)| allow(each.get_mut("properties"), &MAY_BE_EMPTY));
}

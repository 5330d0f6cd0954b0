//! Reads and writes a stream of manifests (multi-document YAML). Unchanged documents are written
//! back byte for byte.

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::tree;
use crate::config::document::{Problem, Source};
use crate::config::quota::{self, Quota};
use crate::tools::Error;

pub(super) struct Stream {
    documents: Vec<Document>,
    /// Every object, a `List`'s items included. A removed one is null; added ones come last.
    pub(super) objects: Vec<Value>,
    /// How many of `objects` were read.
    read: usize,
    newline: &'static str,
}

struct Document {
    /// The original text, including its leading `---`, if any.
    text: String,
    value: Value,
    objects: std::ops::Range<usize>,
}

impl Stream {
    pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        let source = Source::new(name, bytes)?;
        let mut texts = vec![(
            0,
            String::from(if bytes.starts_with("\u{feff}".as_bytes()) { "\u{feff}" } else { "" }),
        )];
        for (number, line) in source.text.split_inclusive('\n').enumerate() {
            match texts.last_mut() {
                Some((_, text)) if !starts_a_document(line) => text.push_str(line),
                _ => texts.push((number, line.into())),
            }
        }
        let (mut documents, mut objects, quota) = (Vec::new(), Vec::new(), quota_for(&source.text));
        for (lines_before, text) in texts {
            let value = read(&text, &quota).map_err(|error| match quota.is_spent() {
                true => format!("{name}: {}", quota::SPENT),
                // Without the source snippet, which may be part of a Secret.
                false => source
                    .part(name, text.clone(), lines_before)
                    .syntax_problem(&error)
                    .summary()
                    .into(),
            })?;
            let first = objects.len();
            objects.extend(items(&value).map_or_else(|| vec![value.clone()], Clone::clone));
            documents.push(Document { text, value, objects: first..objects.len() });
        }
        if !objects.iter().any(|object| object["kind"].is_string()) {
            return Err(Problem::new(
                name,
                "there are no manifests here; did the command before this one fail?",
            )
            .into());
        }
        objects.iter_mut().for_each(tree::drop_server_fields);
        let newline = if source
            .text
            .lines()
            .next()
            .is_some_and(|first| source.text[first.len()..].starts_with('\r'))
        {
            "\r\n"
        } else {
            "\n"
        };
        Ok(Self { documents, read: objects.len(), objects, newline })
    }

    /// A stream that renders only the objects that were changed or added.
    pub(super) fn of_changes(objects: Vec<Value>) -> Self {
        let document = |(index, value): (usize, &Value)| Document {
            text: String::new(),
            value: value.clone(),
            objects: index..index + 1,
        };
        Self {
            documents: objects.iter().enumerate().map(document).collect(),
            read: objects.len(),
            objects,
            newline: "\n",
        }
    }

    /// The indexes of the objects of these kinds.
    pub(super) fn of_kind(&self, kinds: &[&str]) -> Vec<usize> {
        (0..self.objects.len())
            .filter(|index| kinds.iter().any(|kind| self.objects[*index]["kind"] == *kind))
            .collect()
    }

    pub(super) fn render(&self) -> Result<String, Error> {
        let mut out = String::new();
        for document in &self.documents {
            let objects = &self.objects[document.objects.clone()];
            let mut value = document.value.clone();
            match items(&document.value) {
                Some(items) if items == objects => {}
                Some(_) => {
                    value["items"] =
                        objects.iter().filter(|object| !object.is_null()).cloned().collect()
                }
                None => value = objects[0].clone(),
            }
            if value == document.value {
                out += &document.text;
            } else if !value.is_null() {
                let text = if document.text.is_empty() { "---" } else { &document.text };
                self.append(&mut out, text, &value)?;
            }
        }
        for added in &self.objects[self.read..] {
            self.append(&mut out, "---", added)?;
        }
        Ok(out)
    }

    /// Writes `value` as YAML, after the `---` and the comments that `text` starts with.
    fn append(&self, out: &mut String, text: &str, value: &Value) -> Result<(), Error> {
        if !out.is_empty() && !out.ends_with('\n') {
            *out += self.newline;
        }
        let mut lines = text.trim_start_matches('\u{feff}').lines().peekable();
        let marker = lines
            .next_if(|line| starts_a_document(line))
            .map(|line| if line[3..].trim().starts_with('#') { line } else { "---" });
        let comments = lines.take_while(|line| line.trim().is_empty() || line.starts_with('#'));
        for line in marker.into_iter().chain(comments).chain(to_yaml(value)?.lines()) {
            *out += line;
            *out += self.newline;
        }
        Ok(())
    }
}

fn starts_a_document(line: &str) -> bool {
    line.strip_prefix("---")
        .is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\r', '\n']))
}

fn items(value: &Value) -> Option<&Vec<Value>> {
    if value["kind"].as_str()?.ends_with("List") { value["items"].as_array() } else { None }
}

/// Real manifests have a value for every ten bytes or more.
fn quota_for(text: &str) -> Quota {
    Quota::new(text.len(), 100_000 + text.len() / 6)
}

/// Parses YAML as kubectl does: with YAML 1.1's booleans and octals, and the last duplicate key
/// wins.
fn read(text: &str, quota: &Quota) -> Result<Value, serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
        // CustomResourceDefinitions are deep.
        budget: serde_saphyr::budget! { max_depth: 200 },
    };
    serde_saphyr::from_str_with_options::<Option<Value>>(text, quota.limit(options))
        .map(Option::unwrap_or_default)
}

pub(super) fn to_yaml(value: &Value) -> Result<String, Error> {
    let write = |quote_all: bool| {
        let options = serde_saphyr::ser_options! {
            compact_list_indent: true,
            prefer_block_scalars: !quote_all,
            quote_all: quote_all,
            min_fold_chars: 1 << 30,
            folded_wrap_chars: 1 << 30,
        };
        serde_saphyr::to_string_with_options(value, options).ok().filter(|text| {
            read(text, &Quota::new(text.len(), text.len() + 1)).is_ok_and(|back| back == *value)
        })
    };
    Ok(write(false)
        .or_else(|| write(true))
        .ok_or("a changed document cannot be written as YAML without loss; please report this")?)
}

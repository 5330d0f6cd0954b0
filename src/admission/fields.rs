//! Decodes a JSON answer as the apiserver's Go decoder does.
//!
//! Keys are case-sensitive and unknown ones are skipped. The last duplicate wins, duplicate
//! objects merge, and `null` clears a pointer, map or slice but leaves other values alone
//! (`sigs.k8s.io/json`).

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};

use super::{Verdict, json};

/// An answer's fields, before the apiserver's checks on them.
#[derive(Default)]
pub(super) struct Fields {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) response: Option<Response>,
    /// A field had a type that Go refuses.
    pub(super) mistyped: bool,
    /// Some `allowed` was `false`, whatever became of it.
    pub(super) explicit_denial: bool,
}

#[derive(Default)]
pub(super) struct Response {
    pub(super) uid: String,
    pub(super) patch_type: Option<String>,
    pub(super) verdict: Verdict,
}

impl Fields {
    /// `None` unless `text` is one JSON object.
    pub(super) fn from_json(text: &str) -> Option<Self> {
        let mut fields = Self::default();
        for (key, value) in json::members(text)? {
            let read = match key.as_ref() {
                "apiVersion" => set_string(&mut fields.api_version, value),
                "kind" => set_string(&mut fields.kind, value),
                "request" => expect_object(value),
                "response" => fields.merge_response(value),
                _ => Some(()),
            };
            fields.mistyped |= read.is_none();
        }
        Some(fields)
    }

    fn merge_response(&mut self, text: &str) -> Option<()> {
        if text == "null" {
            self.response = None;
            return Some(());
        }
        let response = self.response.get_or_insert_default();
        for (key, value) in json::members(text)? {
            self.explicit_denial |= key == "allowed" && value == "false";
            self.mistyped |= response.set(&key, value).is_none();
        }
        Some(())
    }
}

impl Response {
    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        let verdict = &mut self.verdict;
        match (key, value) {
            ("uid", _) => set_string(&mut self.uid, value)?,
            ("allowed", "null") => {}
            ("allowed", _) => verdict.allowed = value.parse().ok()?,
            ("status", "null") => {
                (verdict.code, verdict.reason, verdict.message) = Default::default();
            }
            ("status", _) => merge_status(verdict, value)?,
            ("patch", _) => verdict.patch = byte_slice(value)?,
            ("patchType", "null") => self.patch_type = None,
            ("patchType", _) => self.patch_type = Some(string(value)?),
            ("warnings", "null") => verdict.warnings.clear(),
            ("warnings", _) => {
                let warnings = json::elements(value)?.into_iter().map(string);
                verdict.warnings = warnings.collect::<Option<_>>()?;
            }
            ("auditAnnotations", "null") => verdict.annotations.clear(),
            ("auditAnnotations", _) => {
                for (name, text) in json::members(value)? {
                    verdict.annotations.insert(name.into_owned(), string(text)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn merge_status(verdict: &mut Verdict, text: &str) -> Option<()> {
    for (key, value) in json::members(text)? {
        match key.as_ref() {
            "code" if value != "null" => verdict.code = value.parse().ok()?,
            "message" => set_string(&mut verdict.message, value)?,
            "reason" => set_string(&mut verdict.reason, value)?,
            "kind" | "apiVersion" | "status" => drop(string(value)?),
            "metadata" | "details" => expect_object(value)?,
            _ => {}
        }
    }
    Some(())
}

/// A Go `[]byte`: padded base64, in which line breaks are skipped, or an array of numbers.
fn byte_slice(text: &str) -> Option<Vec<u8>> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    if text.starts_with('[') {
        let bytes: Vec<Option<u8>> = serde_json::from_str(text).ok()?;
        return Some(bytes.into_iter().map(Option::unwrap_or_default).collect());
    }
    BASE64.decode(string(text)?.replace(['\r', '\n'], "")).ok()
}

fn string(text: &str) -> Option<String> {
    if text == "null" { Some(String::new()) } else { json::string(text).map(Into::into) }
}

fn set_string(field: &mut String, text: &str) -> Option<()> {
    if text != "null" {
        *field = string(text)?;
    }
    Some(())
}

fn expect_object(text: &str) -> Option<()> {
    (text == "null" || text.starts_with('{')).then_some(())
}

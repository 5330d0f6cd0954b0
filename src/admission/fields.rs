//! Decodes a JSON answer as the apiserver's Go decoder does.
//!
//! Keys are case-sensitive and unknown ones are skipped. The last duplicate wins, duplicate
//! objects merge, and `null` clears a pointer, map or slice but leaves other values alone
//! (`sigs.k8s.io/json`).

use std::borrow::Cow;
use std::str::FromStr;

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};

use super::json::{self, Reader};
use super::verdict::Verdict;

/// An answer's fields, before the apiserver's checks on them.
#[derive(Default)]
pub(super) struct Fields {
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) response: Option<Response>,
    /// A field had a type that Go refuses.
    pub(super) mistyped: bool,
    /// The answer had `allowed: false` somewhere, even if a later duplicate key overwrote it.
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
    pub(super) fn from_json(text: &[u8]) -> Option<Self> {
        let (mut fields, mut json) = (Self::default(), Reader::new(text));
        json.object(|json, key| {
            if *key == *b"response" && json.peek()? == b'{' {
                return fields.merge_response(json);
            }
            let value = json.skip()?;
            let read = match &*key {
                b"apiVersion" => set_string(&mut fields.api_version, value),
                b"kind" => set_string(&mut fields.kind, value),
                b"request" => expect_object(value),
                b"response" => (value == b"null").then(|| fields.response = None),
                _ => Some(()),
            };
            fields.mistyped |= read.is_none();
            Some(())
        })?;
        json.end().map(|()| fields)
    }

    fn merge_response(&mut self, json: &mut Reader) -> Option<()> {
        let response = self.response.get_or_insert_default();
        json.object(|json, key| {
            let value = json.skip()?;
            self.explicit_denial |= *key == *b"allowed" && value == b"false";
            self.mistyped |= response.set(&key, value).is_none();
            Some(())
        })
    }
}

impl Response {
    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        let verdict = &mut self.verdict;
        match (key, value) {
            (b"uid", _) => set_string(&mut self.uid, value)?,
            (b"allowed", b"null") => {}
            (b"allowed", _) => verdict.allowed = parse(value)?,
            (b"status", b"null") => {
                (verdict.code, verdict.reason, verdict.message) = Default::default();
            }
            (b"status", _) => json::members(value, |key, value| set_status(verdict, &key, value))?,
            (b"patch", _) => verdict.patch = byte_slice(value)?,
            (b"patchType", b"null") => self.patch_type = None,
            (b"patchType", _) => self.patch_type = Some(string(value)?.into()),
            (b"warnings", b"null") => verdict.warnings.clear(),
            (b"warnings", _) => {
                verdict.warnings.clear();
                json::elements(value, |text| {
                    string(text).map(|it| verdict.warnings.push(it.into()))
                })?;
            }
            (b"auditAnnotations", b"null") => verdict.annotations.clear(),
            (b"auditAnnotations", _) => json::members(value, |name, text| {
                verdict
                    .annotations
                    .insert(String::from_utf8_lossy(&name).into(), string(text)?.into());
                Some(())
            })?,
            _ => {}
        }
        Some(())
    }
}

fn set_status(verdict: &mut Verdict, key: &[u8], value: &[u8]) -> Option<()> {
    match key {
        b"code" if value != b"null" => verdict.code = parse(value)?,
        b"message" => set_string(&mut verdict.message, value)?,
        b"reason" => set_string(&mut verdict.reason, value)?,
        b"kind" | b"apiVersion" | b"status" => drop(string(value)?),
        b"metadata" | b"details" => expect_object(value)?,
        _ => {}
    }
    Some(())
}

/// A Go `[]byte`: padded base64, in which line breaks are skipped, or an array of numbers.
fn byte_slice(text: &[u8]) -> Option<Vec<u8>> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    if text.starts_with(b"[") {
        let bytes: Vec<Option<u8>> = serde_json::from_slice(text).ok()?;
        return Some(bytes.into_iter().map(Option::unwrap_or_default).collect());
    }
    let text = string(text)?;
    BASE64.decode(&*text).or_else(|_| BASE64.decode(text.replace(['\r', '\n'], ""))).ok()
}

fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn string(text: &[u8]) -> Option<Cow<'_, str>> {
    if text == b"null" { Some("".into()) } else { json::string(text) }
}

fn set_string(field: &mut String, text: &[u8]) -> Option<()> {
    if text != b"null" {
        *field = string(text)?.into();
    }
    Some(())
}

fn expect_object(text: &[u8]) -> Option<()> {
    (text == b"null" || text.starts_with(b"{")).then_some(())
}

//! Judges a webhook's HTTP answer as the apiserver would.
//!
//! Where the two could disagree, this errs towards leaving the answer alone.

use std::borrow::Cow;
use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use regex::bytes::Regex;
use serde_saphyr::DuplicateKeyPolicy;

use super::fields::Fields;
use super::review::{Review, Version};
use super::verdict::Verdict;
use super::{json, protobuf};
use crate::text;

/// The most bytes that are decompressed, or parsed as YAML, to judge one answer.
const DECODE_LIMIT: usize = 8 << 20;

/// An answer that the apiserver will act on, or may.
#[derive(Debug, PartialEq)]
pub(crate) enum Answer {
    Verdict(Verdict),
    /// The apiserver will call again, as after a redirect.
    Again,
    /// Too large to decode here. It may well be a verdict.
    TooLarge,
}

/// Why the apiserver would treat an answer as a failed call. The messages never quote the body,
/// which may repeat the object.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Defect {
    #[error("its HTTP status is not 200 to 206")]
    Status,
    #[error("its gzip encoding is broken")]
    Gzip,
    #[error("it is not an AdmissionReview")]
    NotAReview,
    #[error("its Content-Type cannot be parsed")]
    ContentType,
    #[error("a field has the wrong type")]
    FieldType,
    #[error("its apiVersion is not the review's")]
    ApiVersion,
    #[error("its kind is not AdmissionReview")]
    Kind,
    #[error("it has no response")]
    NoResponse,
    #[error("its uid is not the review's")]
    Uid,
    #[error("it has only one of patch and patchType")]
    HalfAPatch,
    #[error("its patchType is not JSONPatch")]
    PatchType,
    #[error("its patch is not a JSON array of operations")]
    PatchSyntax,
}

impl Answer {
    pub(crate) fn judge(
        review: &Review,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Self, Defect> {
        let is_redirect = matches!(status.as_u16(), 301..=303 | 307 | 308);
        if is_redirect && headers.get(LOCATION).is_some_and(|to| !to.is_empty()) {
            return Ok(Self::Again);
        } else if !(200..=206).contains(&status.as_u16()) {
            return Err(Defect::Status);
        }
        let (body, intact) = inflate(headers, body);
        if body.len() > DECODE_LIMIT && (!intact || !is_json(&body)) {
            return Ok(Self::TooLarge);
        } else if !intact {
            return Err(Defect::Gzip);
        }
        let verdict = verify(decode(&body, review.version).ok_or(Defect::NotAReview)?, review)?;
        if has_usable_type(headers) { Ok(Self::Verdict(verdict)) } else { Err(Defect::ContentType) }
    }
}

/// How long the apiserver would wait before it called again (`client-go/rest/with_retry.go`).
pub(crate) fn retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    if !matches!(status.as_u16(), 429 | 500..) {
        return None;
    }
    let seconds: i64 = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds.clamp(0, 86_400).unsigned_abs()))
}

pub(super) fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?i-u){source}")).expect("a constant pattern")
}

/// The decompressed body, and whether decompression was complete.
pub(super) fn inflate<'a>(headers: &HeaderMap, body: &'a [u8]) -> (Cow<'a, [u8]>, bool) {
    if !headers.get(CONTENT_ENCODING).is_some_and(|e| e.as_bytes().eq_ignore_ascii_case(b"gzip")) {
        return (body.into(), true);
    }
    let mut plain = Vec::new();
    let read = MultiGzDecoder::new(body).take(DECODE_LIMIT as u64 + 1).read_to_end(&mut plain);
    let intact = read.is_ok() && plain.len() <= DECODE_LIMIT;
    // A body that is labelled gzip but is not compressed must still be searched for a denial.
    (if plain.is_empty() { body.into() } else { plain.into() }, intact)
}

pub(super) fn is_json(body: &[u8]) -> bool {
    body.trim_ascii_start().starts_with(b"{")
}

/// The apiserver goes by the body's first bytes and never by its `Content-Type`.
pub(super) fn decode(body: &[u8], version: Version) -> Option<Fields> {
    if body.len() > DECODE_LIMIT && !is_json(body) {
        return None;
    }
    if let Some(message) = body.strip_prefix(protobuf::MAGIC) {
        return protobuf::decode(message, version);
    }
    if is_json(body) {
        return Fields::from_json(body);
    }
    let text = text::decode(body).0;
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
    };
    let documents: Vec<serde_json::Value> =
        serde_saphyr::from_str_multiple_with_options(&text, options).ok()?;
    Fields::from_json(documents.first()?.to_string().as_bytes())
}

/// The checks of `webhook/request/admissionreview.go` and `webhook/mutating/dispatcher.go`. The
/// request does not show whether the webhook is validating or mutating, so any patch is checked as
/// a mutating webhook's would be.
pub(super) fn verify(fields: Fields, review: &Review) -> Result<Verdict, Defect> {
    let v1 = review.version == Version::V1;
    if fields.mistyped {
        return Err(Defect::FieldType);
    }
    let unnamed_version = matches!(fields.api_version.as_str(), "" | "/" | "admission.k8s.io/");
    if fields.api_version != review.version.as_str() && (v1 || !unnamed_version) {
        return Err(Defect::ApiVersion);
    }
    if fields.kind != "AdmissionReview" && (v1 || !fields.kind.is_empty()) {
        return Err(Defect::Kind);
    }
    let response = fields.response.ok_or(Defect::NoResponse)?;
    let (mut verdict, patch_type) = (response.verdict, response.patch_type.as_deref());
    if v1 && response.uid != review.request.uid {
        return Err(Defect::Uid);
    }
    if v1 && (verdict.patch.is_empty() != patch_type.is_none() || patch_type == Some("")) {
        return Err(Defect::HalfAPatch);
    }
    if !verdict.allowed || verdict.patch.is_empty() || !has_operations(&verdict.patch)? {
        verdict.patch.clear();
    } else if v1 && patch_type != Some("JSONPatch") && review.request.operation != "DELETE" {
        // On a DELETE any patch is a hard error, which comes before this check.
        return Err(Defect::PatchType);
    }
    Ok(verdict)
}

fn has_operations(patch: &[u8]) -> Result<bool, Defect> {
    if patch.trim_ascii() == b"null" {
        return Ok(false);
    }
    let mut has_any = false;
    let is_operation = |op: &[u8]| op == b"null" || op.starts_with(b"{");
    json::elements(patch, |op| is_operation(op).then(|| has_any = true))
        .ok_or(Defect::PatchSyntax)?;
    Ok(has_any)
}

/// The grammar of Go's `mime.ParseMediaType`.
fn has_usable_type(headers: &HeaderMap) -> bool {
    static MEDIA_TYPE: LazyLock<Regex> = LazyLock::new(|| {
        let token = r"[-!#$%&'*+.^_`|~{}a-z0-9]+";
        let value = format!(r#"({token}|"([^"\\]|\\.)*")"#);
        pattern(&format!(r"^\s*{token}(/{token})?\s*(;\s*{token}\s*=\s*{value}\s*)*;?\s*$"))
    });
    match headers.get(CONTENT_TYPE).map(|value| value.as_bytes()) {
        None
        | Some(
            b""
            | b"application/json"
            | b"application/json; charset=utf-8"
            | b"text/plain; charset=utf-8",
        ) => true,
        Some(other) => MEDIA_TYPE.is_match(other),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;
    use crate::fixtures;

    fn judge(status: u16, headers: &[(&'static str, &str)], body: &[u8]) -> Result<Answer, Defect> {
        let headers = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
        Answer::judge(&fixtures::review_u(), status.try_into().unwrap(), &headers.collect(), body)
    }

    #[test]
    fn the_usual_allow_is_no_verdict_in_an_answer_that_the_apiserver_refuses() {
        let body = fixtures::answer_v1(r#""allowed":true"#);
        assert_eq!(judge(200, &[], body.as_bytes()), Ok(Answer::Verdict(Verdict::allow())));
        for (status, header) in [
            (500, ("content-type", "application/json")),
            (200, ("content-type", "a/b; c")),
            (200, ("content-encoding", "gzip")),
        ] {
            let answer = judge(status, &[header], body.as_bytes());
            assert!(answer.is_err(), "{status} {header:?}");
        }
    }

    #[test]
    fn a_gzip_bomb_is_left_to_the_apiserver() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&vec![b' '; DECODE_LIMIT + 1]).unwrap();
        let answer = judge(200, &[("content-encoding", "gzip")], &gzip.finish().unwrap());
        assert_eq!(answer, Ok(Answer::TooLarge));
    }

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn what_we_write_reads_back(message in ".*", warning in ".*", beta: bool) {
            let name = if beta { "configmap-create-v1beta1" } else { "secret-create" };
            let review = fixtures::review(name);
            let verdict = Verdict { code: 503, message, warnings: vec![warning], ..Verdict::default() };
            let body = verdict.encode(&review);
            let answer = Answer::judge(&review, StatusCode::OK, &HeaderMap::new(), &body);
            prop_assert_eq!(answer, Ok(Answer::Verdict(verdict)));
        }
    }
}

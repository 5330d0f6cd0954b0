//! Judges a webhook's HTTP answer as the apiserver would.
//!
//! Where the two could disagree, this errs towards leaving the answer alone.

use std::borrow::Cow;
use std::io::Read;
use std::sync::LazyLock;

use flate2::read::MultiGzDecoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use regex::bytes::Regex;
use serde_saphyr::DuplicateKeyPolicy;

use super::fields::Fields;
use super::review::Version;
use super::{Review, Verdict, json, protobuf, usual};
use crate::text;

/// The most that is inflated, or parsed as YAML, to judge one answer.
const DECODE_LIMIT: usize = 8 << 20;

#[derive(Debug, PartialEq)]
pub(crate) enum Answer {
    /// The apiserver will take this verdict.
    Verdict(Verdict),
    /// A redirect or a `Retry-After`: the apiserver will call again.
    Again,
    /// Too large to decode here. It may well be a verdict.
    Opaque,
    /// A call failure. `why` never quotes the body, which may repeat the object.
    Failure { why: &'static str, may_deny: bool },
}

impl Answer {
    pub(crate) fn judge(
        review: &Review,
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Self {
        if calls_again(status, headers) {
            return Self::Again;
        }
        let accepted = (200..=206).contains(&status.as_u16());
        let (body, intact) = inflate(headers, body);
        let is_sound = accepted && intact && has_usable_type(headers);
        match usual::allow(&body, review).filter(|_| is_sound) {
            Some(verdict) => Self::Verdict(verdict),
            None => decoded(review, accepted, headers, &body, intact),
        }
    }
}

/// Judges any body. `accepted` is of its HTTP status, and `intact` of its gzip encoding.
pub(super) fn decoded(
    review: &Review,
    accepted: bool,
    headers: &HeaderMap,
    body: &[u8],
    intact: bool,
) -> Answer {
    if body.len() > DECODE_LIMIT && (!intact || !is_json(body)) {
        return Answer::Opaque;
    }
    let fields = decode(body, review.version);
    let text = text::decode(body).0;
    let body = text.as_bytes();
    let mut may_deny = match &fields {
        Some(fields) => fields.explicit_denial,
        // Go's YAML and protobuf readers may manage what ours cannot.
        None => accepted && !is_json(body) && might_hold_a_response(body),
    };
    let why = match fields.map(|fields| verify(fields, review)) {
        _ if !accepted => "its HTTP status is not 200 to 206",
        _ if !intact => "its gzip encoding is broken",
        None => "it is not an AdmissionReview",
        Some(Err(why)) => why,
        Some(Ok(verdict)) if has_usable_type(headers) => return Answer::Verdict(verdict),
        Some(Ok(verdict)) => {
            may_deny |= !verdict.allowed;
            "its Content-Type cannot be parsed"
        }
    };
    Answer::Failure { why, may_deny: may_deny || says_not_allowed(body) }
}

/// Whether an answer, however broken or incomplete, says `allowed: false`.
pub(crate) fn mentions_denial(headers: &HeaderMap, body: &[u8]) -> bool {
    body.starts_with(protobuf::MAGIC)
        || says_not_allowed(text::decode(&inflate(headers, body).0).0.as_bytes())
}

fn says_not_allowed(body: &[u8]) -> bool {
    static DENIAL: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"allowed[\\"']*\s*:\s*[\\"']*(false|no|n|off|0)\b"#));
    DENIAL.is_match(body)
}

fn might_hold_a_response(body: &[u8]) -> bool {
    static RESPONSE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"response["']?\s*:"#));
    body.starts_with(protobuf::MAGIC) || (!body.starts_with(b"<") && RESPONSE.is_match(body))
}

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?i-u){source}")).expect("a constant pattern")
}

fn calls_again(status: StatusCode, headers: &HeaderMap) -> bool {
    match status.as_u16() {
        301..=303 | 307 | 308 => headers.get(LOCATION).is_some_and(|to| !to.is_empty()),
        429 | 500.. => headers
            .get(RETRY_AFTER)
            .and_then(|seconds| seconds.to_str().ok())
            .is_some_and(|seconds| seconds.parse::<i64>().is_ok()),
        _ => false,
    }
}

/// The body without its gzip encoding, and whether that is all of it.
fn inflate<'a>(headers: &HeaderMap, body: &'a [u8]) -> (Cow<'a, [u8]>, bool) {
    if !headers.get(CONTENT_ENCODING).is_some_and(|e| e.as_bytes().eq_ignore_ascii_case(b"gzip")) {
        return (body.into(), true);
    }
    let mut plain = Vec::new();
    let read = MultiGzDecoder::new(body).take(DECODE_LIMIT as u64 + 1).read_to_end(&mut plain);
    let intact = read.is_ok() && plain.len() <= DECODE_LIMIT;
    // A body that is only labelled gzip can still be searched for a denial.
    (if plain.is_empty() { body.into() } else { plain.into() }, intact)
}

fn is_json(body: &[u8]) -> bool {
    body.trim_ascii_start().starts_with(b"{")
}

/// The apiserver goes by the body's first bytes and never by its `Content-Type`.
fn decode(body: &[u8], version: Version) -> Option<Fields> {
    if let Some(message) = body.strip_prefix(protobuf::MAGIC) {
        return protobuf::decode(message, version);
    }
    let text = text::decode(body).0;
    if is_json(body) {
        return Fields::from_json(&text);
    }
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
        with_snippet: false,
    };
    let documents: Vec<serde_json::Value> =
        serde_saphyr::from_str_multiple_with_options(&text, options).ok()?;
    Fields::from_json(&documents.first()?.to_string())
}

/// The checks of `webhook/request/admissionreview.go` and `webhook/mutating/dispatcher.go`.
/// Nothing on the wire marks a webhook as validating, so a patch gets the mutating ones.
fn verify(fields: Fields, review: &Review) -> Result<Verdict, &'static str> {
    let v1 = review.version == Version::V1;
    if fields.mistyped {
        return Err("a field has the wrong type");
    }
    let unnamed_version = matches!(fields.api_version.as_str(), "" | "/" | "admission.k8s.io/");
    if fields.api_version != review.version.as_str() && (v1 || !unnamed_version) {
        return Err("its apiVersion is not the review's");
    }
    if fields.kind != "AdmissionReview" && (v1 || !fields.kind.is_empty()) {
        return Err("its kind is not AdmissionReview");
    }
    let response = fields.response.ok_or("it has no response")?;
    let (mut verdict, patch_type) = (response.verdict, response.patch_type.as_deref());
    if v1 && response.uid != review.request.uid {
        return Err("its uid is not the review's");
    }
    if v1 && (verdict.patch.is_empty() != patch_type.is_none() || patch_type == Some("")) {
        return Err("it has only one of patch and patchType");
    }
    if !verdict.allowed || verdict.patch.is_empty() || !has_operations(&verdict.patch)? {
        verdict.patch.clear();
    } else if v1 && patch_type != Some("JSONPatch") && review.request.operation != "DELETE" {
        // On a DELETE any patch is a hard error, which comes before this check.
        return Err("its patchType is not JSONPatch");
    }
    Ok(verdict)
}

pub(super) fn has_operations(patch: &[u8]) -> Result<bool, &'static str> {
    let text = String::from_utf8_lossy(patch);
    if text.trim_ascii() == "null" {
        return Ok(false);
    }
    json::elements(&text)
        .filter(|operations| operations.iter().all(|op| *op == "null" || op.starts_with('{')))
        .map(|operations| !operations.is_empty())
        .ok_or("its patch is not a JSON array of operations")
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

    fn judge(status: u16, headers: &[(&'static str, &str)], body: &[u8]) -> Answer {
        let review = fixtures::edited("secret-create", |request| request["uid"] = "u".into());
        let headers = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap()));
        Answer::judge(&review, status.try_into().unwrap(), &headers.collect(), body)
    }

    fn v1(response: &str) -> String {
        let head = r#""kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1""#;
        format!(r#"{{{head},"response":{{"uid":"u",{response}}}}}"#)
    }

    fn can_become_an_allow(answer: &Answer) -> bool {
        matches!(
            answer,
            Answer::Failure { may_deny: false, .. }
                | Answer::Verdict(Verdict { allowed: true, .. })
        )
    }

    #[test]
    fn an_explicit_denial_survives_every_malformation() {
        for (status, body) in [
            (500, v1(r#""allowed":false"#)),
            (200, v1(r#""allowed":"false""#)),
            (200, v1(r#""\u0061llowed":false,"uid":"other""#)),
            (200, v1(r#""allowed":false"#) + "trailing"),
            (200, r#"{"response":{"allowed" : false"#.into()),
            (200, "response:\n  allowed: No\n".into()),
            (200, "response:\n\t? unreadable".into()),
        ] {
            let answer = judge(status, &[], body.as_bytes());
            assert!(matches!(answer, Answer::Failure { may_deny: true, .. }), "{body}");
        }
    }

    #[test]
    fn the_usual_allow_is_no_verdict_in_an_answer_that_the_apiserver_refuses() {
        let body = v1(r#""allowed":true"#);
        assert_eq!(judge(200, &[], body.as_bytes()), Answer::Verdict(Verdict::allow()));
        for (status, header) in [
            (500, ("content-type", "application/json")),
            (200, ("content-type", "a/b; c")),
            (200, ("content-encoding", "gzip")),
        ] {
            let answer = judge(status, &[header], body.as_bytes());
            assert!(matches!(answer, Answer::Failure { .. }), "{status} {header:?}");
        }
    }

    #[test]
    fn error_pages_do_not_read_as_denials() {
        for body in ["<html>Method Not Allowed</html>", "<p>response: invalid</p>", "", "oops"] {
            assert!(can_become_an_allow(&judge(200, &[], body.as_bytes())), "{body}");
        }
    }

    #[test]
    fn a_gzip_bomb_is_left_to_the_apiserver() {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&vec![b' '; DECODE_LIMIT + 1]).unwrap();
        let answer = judge(200, &[("content-encoding", "gzip")], &gzip.finish().unwrap());
        assert_eq!(answer, Answer::Opaque);
    }

    proptest! {
        #![proptest_config(fixtures::seeded())]

        #[test]
        fn no_damage_around_a_denial_admits_it(
            before in ".{0,20}", after in ".{0,20}", status in 200u16..600, cut in 0usize..3,
        ) {
            let denial = v1(r#""allowed":false "#);
            let body = format!("{before}{}{after}", &denial[..denial.len() - cut]);
            prop_assert!(!can_become_an_allow(&judge(status, &[], body.as_bytes())));
        }

        #[test]
        fn what_we_write_reads_back(message in ".*", warning in ".*", beta: bool) {
            let name = if beta { "configmap-create-v1beta1" } else { "secret-create" };
            let review = fixtures::review(name);
            let verdict = Verdict { code: 503, message, warnings: vec![warning], ..Verdict::default() };
            let body = verdict.encode(&review);
            let answer = Answer::judge(&review, StatusCode::OK, &HeaderMap::new(), &body);
            prop_assert_eq!(answer, Answer::Verdict(verdict));
        }
    }
}

//! Decodes an answer in Kubernetes' protobuf framing.
//!
//! Field numbers are those of `k8s.io/api/admission/v1/generated.proto`. Strings are read as
//! bytes, because Go does not insist on UTF-8.

use prost::Message;

use super::fields::{Fields, Response};
use super::review::Version;
use super::verdict::Verdict;

pub(super) const MAGIC: &[u8] = b"k8s\0";

/// `body` follows the magic bytes. An absent kind or version defaults to the review's.
pub(super) fn decode(body: &[u8], version: Version) -> Option<Fields> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let or = |bytes: &[u8], default: &str| match bytes {
        [] => default.to_owned(),
        _ => text(bytes),
    };
    let frame = Frame::decode(body).ok()?;
    let meta = frame.type_meta.unwrap_or_default();
    let answer = WireReview::decode(frame.raw.as_slice()).ok()?.response;
    Some(Fields {
        api_version: or(&meta.api_version, version.as_str()),
        kind: or(&meta.kind, "AdmissionReview"),
        mistyped: false,
        explicit_denial: answer.as_ref().is_some_and(|answer| answer.allowed == Some(false)),
        response: answer.map(|answer| {
            let status = answer.status.unwrap_or_default();
            let annotations = answer.annotations.iter().map(|e| (text(&e.key), text(&e.value)));
            Response {
                uid: text(&answer.uid),
                patch_type: answer.patch_type.as_deref().map(text),
                verdict: Verdict {
                    allowed: answer.allowed.unwrap_or(false),
                    code: status.code,
                    reason: text(&status.reason),
                    message: text(&status.message),
                    patch: answer.patch,
                    warnings: answer.warnings.iter().map(|warning| text(warning)).collect(),
                    annotations: annotations.collect(),
                },
            }
        }),
    })
}

#[derive(Message)]
struct Frame {
    #[prost(message, optional, tag = "1")]
    type_meta: Option<TypeMeta>,
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(bytes, tag = "1")]
    api_version: Vec<u8>,
    #[prost(bytes, tag = "2")]
    kind: Vec<u8>,
}

#[derive(Message)]
struct WireReview {
    #[prost(message, optional, tag = "2")]
    response: Option<WireResponse>,
}

#[derive(Message)]
struct WireResponse {
    #[prost(bytes, tag = "1")]
    uid: Vec<u8>,
    #[prost(bool, optional, tag = "2")]
    allowed: Option<bool>,
    #[prost(message, optional, tag = "3")]
    status: Option<Status>,
    #[prost(bytes, tag = "4")]
    patch: Vec<u8>,
    #[prost(bytes, optional, tag = "5")]
    patch_type: Option<Vec<u8>>,
    #[prost(message, repeated, tag = "6")]
    annotations: Vec<Entry>,
    #[prost(bytes, repeated, tag = "7")]
    warnings: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Status {
    #[prost(bytes, tag = "3")]
    message: Vec<u8>,
    #[prost(bytes, tag = "4")]
    reason: Vec<u8>,
    #[prost(int32, tag = "6")]
    code: i32,
}

#[derive(Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

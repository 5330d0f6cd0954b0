//! A webhook's verdict, and how to write one that the apiserver accepts.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use serde_json::json;

use super::review::Review;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Verdict {
    pub(crate) allowed: bool,
    pub(crate) code: i32,
    pub(crate) reason: String,
    pub(crate) message: String,
    /// A JSON Patch as text; empty for none.
    pub(crate) patch: Vec<u8>,
    pub(crate) warnings: Vec<String>,
    pub(crate) annotations: BTreeMap<String, String>,
}

impl Verdict {
    pub(crate) fn allow() -> Self {
        Self { allowed: true, ..Self::default() }
    }

    /// `allowed: false` with a server error's code: what a panicking controller-runtime sends.
    pub(crate) fn is_internal_error(&self) -> bool {
        !self.allowed && self.code >= 500
    }

    /// The message, for logging. It is withheld for Secrets, as webhooks quote the values they
    /// refuse.
    pub(crate) fn message_about(&self, review: &Review) -> &str {
        if review.request.is_for_core("secrets") {
            "(withheld: it may quote the Secret)"
        } else {
            &self.message
        }
    }

    /// The answer to `review`, in its version.
    pub(crate) fn encode(&self, review: &Review) -> Bytes {
        let mut response = json!({"uid": review.request.uid, "allowed": self.allowed});
        if !self.allowed {
            response["status"] =
                json!({"code": self.code, "reason": self.reason, "message": self.message});
        } else if !self.patch.is_empty() {
            response["patchType"] = json!("JSONPatch");
            response["patch"] = json!(STANDARD.encode(&self.patch));
        }
        if !self.warnings.is_empty() {
            response["warnings"] = json!(self.warnings);
        }
        if !self.annotations.is_empty() {
            response["auditAnnotations"] = json!(self.annotations);
        }
        let version = review.version.as_str();
        json!({"apiVersion": version, "kind": "AdmissionReview", "response": response})
            .to_string()
            .into()
    }
}

/// A `v1` `Status`, the only error body that the apiserver shows to its caller.
pub(crate) fn status_body(code: http::StatusCode, message: &str) -> Bytes {
    let reason = match code.as_u16() {
        400 => "BadRequest",
        413 => "RequestEntityTooLarge",
        504 => "Timeout",
        _ => "ServiceUnavailable",
    };
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Failure",
        "message": message, "reason": reason, "code": code.as_u16(),
    });
    status.to_string().into()
}

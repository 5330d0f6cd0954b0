//! The built-in webhook's policy.

use bytes::Bytes;
use serde_json::{Value, json};

use crate::admission::{Review, Verdict};

/// Denies names that start with `deny`. On `/mutate…`, labels what it allows.
pub(super) fn admit(path: &str, review: &Review) -> Verdict {
    let name = review.name().unwrap_or_default();
    if name.starts_with("deny") {
        let message = format!("{name}: names may not start with \"deny\"");
        return Verdict { code: 403, reason: "Forbidden".into(), message, ..Verdict::default() };
    }
    let object = match review.objects() {
        Some(objects) if path.starts_with("/mutate") => objects.new.as_ref(),
        _ => None,
    };
    let patch = object.and_then(|object| object.metadata.as_ref()).map(|metadata| match metadata.labels {
        Some(_) => json!([{"op": "add", "path": "/metadata/labels/example.com~1mutated", "value": "true"}]),
        None => json!([{"op": "add", "path": "/metadata/labels", "value": {"example.com/mutated": "true"}}]),
    });
    Verdict {
        patch: patch.map(|patch| patch.to_string().into()).unwrap_or_default(),
        ..Verdict::allow()
    }
}

/// Answers a `ConversionReview` by changing only `apiVersion`.
pub(super) fn convert(body: &[u8]) -> Option<Bytes> {
    let review: Value = serde_json::from_slice(body).ok()?;
    if review["kind"] != "ConversionReview" {
        return None;
    }
    let request = review.get("request")?;
    let mut objects = request["objects"].as_array()?.clone();
    for object in &mut objects {
        object.as_object_mut()?.insert("apiVersion".into(), request["desiredAPIVersion"].clone());
    }
    let response = json!({"uid": request["uid"], "result": {"status": "Success"}, "convertedObjects": objects});
    Some(json!({"apiVersion": review["apiVersion"], "kind": "ConversionReview", "response": response}).to_string().into())
}

//! The fields that identify a review in the log.

use serde::Serialize;
use serde_json::{Value, json};

use super::context::Context;
use crate::admission::Metadata;
use crate::net::peer::{Origin, Peer};
use crate::text;

/// What identifies a review in every record about it.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    pub(super) uid: String,
    pub(super) path: String,
    pub(super) operation: String,
    pub(super) api_group: String,
    pub(super) resource: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) sub_resource: String,
    pub(super) namespace: String,
    pub(super) name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) generate_name: String,
    pub(super) user: String,
    pub(super) dry_run: bool,
    pub(super) peer: Peer,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) trace_id: Option<String>,
}

impl Record {
    pub(crate) fn of(&Context { review, head, peer, .. }: &Context) -> Self {
        let request = &review.request;
        let metadata = review.objects().and_then(|objects| objects.metadata().next());
        // Names are not validated until after admission, so they can be of any length.
        let short = |text: &str| text::clip(text, 512).into_owned();
        Self {
            uid: short(&request.uid),
            path: short(head.uri.path()),
            operation: short(&request.operation),
            api_group: short(&request.resource.group),
            resource: short(&request.resource.resource),
            sub_resource: short(&request.sub_resource),
            namespace: short(&request.namespace),
            name: short(&review.name().unwrap_or_default()),
            generate_name: short(&metadata.map(Metadata::generate_name).unwrap_or_default()),
            user: short(&request.user_info.username),
            dry_run: review.is_dry_run(),
            peer,
            trace_id: trace_id(&head.headers),
        }
    }

    pub(super) fn origin(&self) -> Origin {
        self.peer.on(self.path.as_str())
    }

    /// The fields of a log record: `first`, then this, then those of `last` that are set.
    pub(super) fn between(&self, first: Value, last: Value) -> Value {
        let members =
            |value| if let Value::Object(members) = value { members } else { Default::default() };
        let last = members(last).into_iter().filter(|(_, value)| !value.is_null());
        members(first).into_iter().chain(members(json!(self))).chain(last).collect()
    }
}

/// The trace id of a W3C `traceparent` header.
fn trace_id(headers: &http::HeaderMap) -> Option<String> {
    let id = headers.get("traceparent")?.to_str().ok()?.split('-').nth(1)?;
    (id.len() == 32 && id.bytes().all(|b| b.is_ascii_hexdigit())).then(|| id.into())
}

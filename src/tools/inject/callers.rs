//! The webhooks in a stream, and which of them call a Service.

use serde_json::Value;

use super::stream::Stream;
use super::tree::{CONFIGURATIONS, list, name, namespace, same_namespace, text};

/// The webhooks in the stream that call `service`.
pub(super) fn webhooks<'a>(
    stream: &'a Stream,
    service: &'a Value,
) -> impl Iterator<Item = &'a Value> {
    callers(stream, service).map(|(_, webhook)| webhook)
}

/// The webhooks that call `service`, each with its webhook configuration.
pub(super) fn callers<'a>(
    stream: &'a Stream,
    service: &'a Value,
) -> impl Iterator<Item = (&'a Value, &'a Value)> {
    all_webhooks(stream)
        .filter(|(_, webhook)| is_called(&webhook["clientConfig"]["service"], service))
}

pub(super) fn all_webhooks(stream: &Stream) -> impl Iterator<Item = (&Value, &Value)> {
    let configurations = stream.of_kind(&CONFIGURATIONS).into_iter().map(|it| &stream.objects[it]);
    configurations.flat_map(|of| list(&of["webhooks"]).iter().map(move |webhook| (of, webhook)))
}

/// Whether `reference`, which has a name and a namespace, is to `service`.
pub(super) fn is_called(reference: &Value, service: &Value) -> bool {
    reference["name"] == name(service)
        && same_namespace(text(&reference["namespace"]), namespace(service))
}

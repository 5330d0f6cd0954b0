//! Separates a message's own headers from those of the connection that carried it.

use http::header::{CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};

/// Removes the hop-by-hop headers of RFC 9110, section 7.6.1.
pub(crate) fn keep_end_to_end(headers: &mut HeaderMap) {
    // `Expect` is dropped too: the proxy has read the whole body before it calls the webhook.
    let is_hop = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
                | "expect"
        )
    };
    let mut hops: Vec<HeaderName> = headers.keys().filter(is_hop).cloned().collect();
    if hops.is_empty() {
        return;
    }
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed =
        listed.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok());
    hops.extend(listed.filter(|name: &HeaderName| name != HOST));
    if headers.contains_key(TRANSFER_ENCODING) {
        hops.push(CONTENT_LENGTH);
    }
    for name in hops {
        headers.remove(name);
    }
}

/// A deep copy of a request's head, for sending another body later. Parsed headers point into the
/// connection's read buffer, which a plain clone would keep alive.
pub(crate) fn for_replay(head: &http::request::Parts) -> http::request::Parts {
    let mut copy = http::Request::new(()).into_parts().0;
    copy.method = head.method.clone();
    copy.uri = head.uri.to_string().parse().unwrap_or_default();
    let headers = head.headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH);
    copy.headers = headers
        .filter_map(|(name, value)| Some((name.clone(), value.as_bytes().try_into().ok()?)))
        .collect();
    copy
}

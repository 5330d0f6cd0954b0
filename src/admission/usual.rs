//! A short way through the two messages that make up most traffic: a review's envelope and an
//! allow, each exactly as Go writes it.
//!
//! At the first byte that differs this gives up, and the general readers start afresh. So it
//! only has to agree with them on what it accepts, which the tests and the fuzzers check.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::answer::has_operations;
use super::review::{Request, Resource, User, Version};
use super::{Review, Verdict};

/// `head` is a review up to the comma before `object`.
pub(super) fn envelope(head: &str) -> Option<(Version, Request)> {
    let mut at = Cursor::new(head)?;
    let version = at.opening()?;
    let uid = at.field(r#","request":{"uid":"#)?.into();
    at.triple(r#","kind":{"group":"#, r#","kind":"#)?;
    let resource = at.resource(r#","resource":{"group":"#)?;
    let sub_resource = at.optional(r#","subResource":"#)?.into();
    at.triple(r#","requestKind":{"group":"#, r#","kind":"#)?;
    let request_resource = Some(at.resource(r#","requestResource":{"group":"#)?);
    at.optional(r#","requestSubResource":"#)?;
    let name = at.optional(r#","name":"#)?.into();
    let namespace = at.optional(r#","namespace":"#)?.into();
    let operation = at.field(r#","operation":"#)?.into();
    let user_info = at.user()?;
    let request = Request {
        uid,
        resource,
        sub_resource,
        request_resource,
        name,
        namespace,
        operation,
        user_info,
    };
    at.0.is_empty().then_some((version, request))
}

/// An allow of `review` with no warning or annotation, and with a usable patch or none.
pub(super) fn allow(body: &[u8], review: &Review) -> Option<Verdict> {
    let body = body.strip_suffix(b"\n").unwrap_or(body);
    let mut at = Cursor::new(str::from_utf8(body).ok()?)?;
    let is_ours = at.opening()? == review.version
        && at.field(r#","response":{"uid":"#)? == review.request.uid;
    at.expect(r#","allowed":true"#)?;
    // controller-runtime gives every allow a status.
    let code = at.expect(r#","status":{"metadata":{},"code":200}"#).map_or(0, |()| 200);
    let patch = match at.expect(r#","patch":"#) {
        None => Vec::new(),
        Some(()) => {
            let patch = STANDARD.decode(at.string()?).ok()?;
            at.expect(r#","patchType":"JSONPatch""#)?;
            (has_operations(&patch) == Ok(true)).then_some(patch)?
        }
    };
    (is_ours && at.0 == "}}").then(|| Verdict { code, patch, ..Verdict::allow() })
}

/// What is left to read, of a text in which each string ends at its next quote.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn new(text: &'a str) -> Option<Self> {
        // With no early way out, this compiles to vector instructions.
        let escapes = text.bytes().fold(false, |seen, byte| seen | (byte < b' ') | (byte == b'\\'));
        (!escapes).then_some(Self(text))
    }

    /// Moves on only if `literal` comes next.
    #[inline(always)]
    fn expect(&mut self, literal: &str) -> Option<()> {
        self.0 = self.0.strip_prefix(literal)?;
        Some(())
    }

    fn string(&mut self) -> Option<&'a str> {
        self.expect("\"")?;
        let text;
        (text, self.0) = self.0.split_at(self.0.bytes().position(|byte| byte == b'"')?);
        self.expect("\"").map(|()| text)
    }

    /// The string after `key`.
    #[inline(always)]
    fn field(&mut self, key: &str) -> Option<&'a str> {
        self.expect(key)?;
        self.string()
    }

    /// The string after `key`, which Go leaves out if that is empty.
    #[inline(always)]
    fn optional(&mut self, key: &str) -> Option<&'a str> {
        self.expect(key).map_or(Some(""), |()| self.string())
    }

    /// One or more items with commas between, and then `end`.
    fn items(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        item(self)?;
        while self.expect(",").is_some() {
            item(self)?;
        }
        self.expect(end)
    }

    fn opening(&mut self) -> Option<Version> {
        self.expect(r#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1"#)?;
        let version = self.expect("beta1").map_or(Version::V1, |()| Version::V1beta1);
        self.expect("\"").map(|()| version)
    }

    /// A group, a version, and a kind or a resource.
    #[inline(always)]
    fn triple(&mut self, first: &str, last: &str) -> Option<[&'a str; 3]> {
        let triple = [self.field(first)?, self.field(r#","version":"#)?, self.field(last)?];
        self.expect("}").map(|()| triple)
    }

    #[inline(always)]
    fn resource(&mut self, first: &str) -> Option<Resource> {
        let [group, version, resource] = self.triple(first, r#","resource":"#)?;
        Some(Resource { group: group.into(), version: version.into(), resource: resource.into() })
    }

    fn user(&mut self) -> Option<User> {
        let username = self.field(r#","userInfo":{"username":"#)?;
        self.optional(r#","uid":"#)?;
        let mut groups = Vec::new();
        self.expect(r#","groups":["#)?;
        self.items("]", |at| at.string().map(|group| groups.push(group.into())))?;
        if self.expect(r#","extra":{"#).is_some() {
            self.items("}", |at| {
                at.string()?;
                at.expect(":[")?;
                at.items("]", |at| at.string().map(drop))
            })?;
        }
        self.expect("}").map(|()| User { username: username.into(), groups })
    }
}

/// Panics if the short way takes `body` as an envelope and serde_json reads it otherwise.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_envelope(body: &[u8]) -> bool {
    let text = String::from_utf8_lossy(body);
    let head = text.split(r#","object":"#).next().unwrap_or_default();
    envelope(head).map(|read| assert_eq!(Some(read), super::review::closed(head))).is_some()
}

/// Panics if the short way takes `body` as an allow and the general reader judges it otherwise.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_allow(body: &[u8], review: &Review) -> bool {
    let Some(verdict) = allow(body, review) else { return false };
    assert_eq!(Ok(verdict), super::answer::verdict(review, body));
    true
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures;

    /// How many of the texts that are one byte's edit away from `text` the short way accepts.
    fn accepted_neighbours(text: &[u8], check: impl Fn(&[u8]) -> bool) -> usize {
        let bytes = b"\"\\{}[],: \n\x0c\0\x7f\x80\xffa1".chunks(1).chain([&b""[..]]);
        let edits = bytes.flat_map(|new| (0..text.len()).map(move |at| (at, new)));
        edits
            .flat_map(|(at, new)| {
                [at, at + 1].map(|rest| [&text[..at], new, &text[rest..]].concat())
            })
            .filter(|edited| check(edited))
            .count()
    }

    #[test]
    fn every_real_review_takes_the_short_way() {
        for (name, body) in fixtures::bodies() {
            assert_eq!(check_envelope(&body), name != "conversion-review", "{name}");
        }
    }

    #[test]
    fn a_damaged_envelope_is_refused_or_read_as_json_has_it() {
        let review = fixtures::edited("pod-exec-connect", |request| {
            request["userInfo"]["extra"] = json!({"pod-name": ["é"], "scopes": ["a", "b"]});
        });
        assert!(check_envelope(review.body()));
        assert!(accepted_neighbours(review.body(), check_envelope) > 1000);
    }

    #[test]
    fn a_damaged_allow_is_refused_or_judged_as_any_answer_is() {
        for name in ["pod-create", "configmap-create-v1beta1"] {
            let review = fixtures::review(name);
            let (version, uid) = (review.version.as_str(), &review.request.uid);
            let status = r#","status":{"metadata":{},"code":200}"#;
            let patch = STANDARD.encode(r#"[{"op":"remove","path":"/a"}]"#);
            let patch = format!(r#","patch":"{patch}","patchType":"JSONPatch""#);
            for rest in ["", status, &patch, &format!("{status}{patch}")] {
                let answer = format!(
                    r#"{{"kind":"AdmissionReview","apiVersion":"{version}","response":{{"uid":"{uid}","allowed":true{rest}}}}}"#
                ) + "\n";
                let check = |body: &[u8]| check_allow(body, &review);
                assert!(check(answer.as_bytes()) && check(answer.trim_end().as_bytes()));
                assert!(accepted_neighbours(answer.as_bytes(), check) > 0);
                assert!(!check_allow(answer.as_bytes(), &fixtures::review("secret-create")));
            }
        }
    }
}

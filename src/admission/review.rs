//! Reads an `AdmissionReview` request, no further than the caller needs.

use std::borrow::Cow;
use std::sync::OnceLock;

use bytes::Bytes;
use compact_str::CompactString;
use serde::Deserialize;

use super::json::{self, Reader};
use super::objects::{self, Objects, Rest, once};

/// Far more than any authenticator produces. A request with more is forwarded as a non-review.
const MAX_GROUPS: usize = 65_536;

/// One admission review. The envelope is read at once. The objects are read on first use, from
/// where that read stopped.
pub(crate) struct Review {
    pub(crate) version: Version,
    pub(crate) request: Request,
    body: Bytes,
    rest: Rest,
    objects: OnceLock<Option<Box<Objects>>>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub(crate) enum Version {
    #[serde(rename = "admission.k8s.io/v1")]
    V1,
    #[serde(rename = "admission.k8s.io/v1beta1")]
    V1beta1,
}

/// The envelope: the fields that the apiserver writes before `object`.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub(crate) uid: CompactString,
    pub(crate) resource: Resource,
    pub(crate) sub_resource: CompactString,
    /// What the caller asked for, before `matchPolicy: Equivalent` converted it.
    pub(crate) request_resource: Option<Resource>,
    pub(crate) name: CompactString,
    pub(crate) namespace: CompactString,
    pub(crate) operation: CompactString,
    pub(crate) user_info: User,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Resource {
    pub(crate) group: CompactString,
    pub(crate) version: CompactString,
    pub(crate) resource: CompactString,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct User {
    pub(crate) username: CompactString,
    pub(crate) groups: Vec<CompactString>,
}

#[derive(Deserialize)]
enum Kind {
    AdmissionReview,
}

impl Review {
    /// `None` for anything else, such as a conversion, token or access review.
    ///
    /// With the apiserver's field order, this also works on a body truncated after its envelope.
    pub(crate) fn read(body: &Bytes) -> Option<Self> {
        Self::parse(body, true)
    }

    /// For a review that a person wrote, in which fields of the envelope may follow `object`.
    pub(crate) fn read_in_any_order(body: &Bytes) -> Option<Self> {
        Self::parse(body, false)
    }

    fn parse(body: &Bytes, may_stop: bool) -> Option<Self> {
        let json = &mut Reader::new(body);
        let (mut kind, mut version, mut found) = (None::<Kind>, None, None);
        json.take(b'{')?;
        loop {
            match json.next_key()?.as_deref() {
                None => break json.end()?,
                Some(b"kind") => once(&mut kind, json.parse()?)?,
                Some(b"apiVersion") => once(&mut version, json.parse()?)?,
                Some(b"request") => {
                    let (request, rest) =
                        Request::read(json, may_stop && kind.is_some() && version.is_some())?;
                    once(&mut found, (request, rest))?;
                    if rest.is_unseen {
                        break;
                    }
                }
                Some(_) => drop(json.skip()?),
            }
        }
        let (request, rest) =
            found.filter(|(request, _)| kind.is_some() && !request.uid.is_empty())?;
        Some(Self {
            version: version?,
            request,
            body: body.clone(),
            rest,
            objects: OnceLock::new(),
        })
    }

    pub(crate) fn body(&self) -> &Bytes {
        &self.body
    }

    /// `None` if the rest of the review is unreadable or contradicts the envelope.
    pub(crate) fn objects(&self) -> Option<&Objects> {
        self.objects.get_or_init(|| Objects::read(&self.body, self.rest).map(Box::new)).as_deref()
    }

    /// The new object's labels as text, or with `old` the old one's: see [`objects::labels`]. A
    /// later duplicate key is not noticed here, but makes [`Self::objects`] return `None`.
    pub(crate) fn labels(&self, old: bool) -> Option<Option<&[u8]>> {
        match old {
            true if self.request.operation == "CREATE" => Some(None),
            _ => objects::labels(&self.body, self.rest, if old { "oldObject" } else { "object" }),
        }
    }

    /// Approximate memory used by the parsed envelope, on top of the body.
    pub(crate) fn envelope_size(&self) -> usize {
        let copied =
            if self.rest.is_unseen { self.rest.place.offset } else { self.request.name.len() };
        copied + size_of_val(self.request.user_info.groups.as_slice())
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.objects().is_some_and(|objects| objects.dry_run)
    }

    /// The request's name or, as in a deletecollection, that of its objects.
    /// Empty before a name is generated; `None` if that cannot be told.
    pub(crate) fn name(&self) -> Option<Cow<'_, str>> {
        if !self.request.name.is_empty() {
            return Some(self.request.name.as_str().into());
        }
        let mut names = self.objects()?.metadata().map(|metadata| metadata.name());
        Some(names.find(|name| !name.is_empty()).unwrap_or_default())
    }

    /// The same review as a dry run, all else untouched.
    pub(crate) fn to_dry_run(&self) -> Option<Vec<u8>> {
        let request = &self.objects()?.request;
        let mut options = None;
        json::members(request, |key, value| {
            if *key == *b"options" {
                options = with_members(value, &[("dryRun", br#"["All"]"#)]);
            }
            Some(())
        })?;
        let options = options.as_deref().unwrap_or(b"null");
        let changed = with_members(request, &[("dryRun", b"true"), ("options", options)])?;
        let (before, rest) = self.body.split_at(self.rest.request);
        Some([before, &changed, &rest[request.len()..]].concat())
    }
}

/// The object `text` with the given members set, and all others as they were.
fn with_members(text: &[u8], changes: &[(&str, &[u8])]) -> Option<Vec<u8>> {
    let mut object = Vec::with_capacity(text.len() + 64);
    let mut write = |key: &str, value: &[u8]| {
        object.push(if object.is_empty() { b'{' } else { b',' });
        serde_json::to_writer(&mut object, key).ok()?;
        object.push(b':');
        object.extend_from_slice(value);
        Some(())
    };
    json::members(text, |key, value| {
        let is_changed = changes.iter().any(|(changed, _)| changed.as_bytes() == &*key);
        if is_changed { Some(()) } else { write(&String::from_utf8_lossy(&key), value) }
    })?;
    changes.iter().try_for_each(|(key, value)| write(key, value))?;
    object.push(b'}');
    Some(object)
}

impl Version {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::V1 => "admission.k8s.io/v1",
            Self::V1beta1 => "admission.k8s.io/v1beta1",
        }
    }
}

impl Request {
    pub(crate) fn is_for_core(&self, resource: &str) -> bool {
        self.resource.group.is_empty() && self.resource.resource == resource
    }

    /// With `may_stop`, reading stops at `object` if the envelope is complete by then, as it is in
    /// the apiserver's field order.
    fn read(json: &mut Reader, may_stop: bool) -> Option<(Self, Rest)> {
        let text = |json: &mut Reader| json.parse().map(Option::unwrap_or_default);
        json.take(b'{')?;
        let mut rest = Rest { request: json.place.offset - 1, place: json.place, is_unseen: false };
        let (mut request, mut resource, mut operation) = (Self::default(), None, None);
        loop {
            let place = json.place;
            // The apiserver writes `userInfo` last of the envelope's fields.
            let is_complete = !request.user_info.username.is_empty()
                && !request.uid.is_empty()
                && resource.is_some()
                && operation.is_some();
            match json.next_key()?.as_deref() {
                None => break,
                Some(b"object") if may_stop && is_complete => {
                    break rest = Rest { place, is_unseen: true, ..rest };
                }
                Some(b"uid") => request.uid = json.parse()?,
                Some(b"resource") => resource = Some(json.parse()?),
                Some(b"subResource") => request.sub_resource = text(json)?,
                Some(b"requestResource") => request.request_resource = json.parse()?,
                Some(b"name") => request.name = text(json)?,
                Some(b"namespace") => request.namespace = text(json)?,
                Some(b"operation") => operation = Some(json.parse()?),
                Some(b"userInfo") if json.peek()? != b'n' => request.user_info = User::read(json)?,
                Some(_) => drop(json.skip()?),
            }
        }
        Some((Self { resource: resource?, operation: operation?, ..request }, rest))
    }
}

impl User {
    fn read(json: &mut Reader) -> Option<Self> {
        let mut user = Self::default();
        json.object(|json, key| match &*key {
            b"username" => json.parse().map(|name| user.username = name),
            b"groups" if json.peek()? != b'n' => json.array(|json| {
                user.groups.push(json.parse()?);
                (user.groups.len() <= MAX_GROUPS).then_some(())
            }),
            _ => json.skip().map(drop),
        })?;
        Some(user)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures;

    #[test]
    fn the_envelope_agrees_with_a_whole_read_of_every_real_review() {
        let mut read = 0;
        for (name, body) in fixtures::bodies() {
            let whole: Value = serde_json::from_slice(&body).unwrap();
            let Some(review) = Review::read(&body) else {
                assert_eq!(name, "conversion-review");
                continue;
            };
            assert!(review.rest.is_unseen, "{name} was read past its envelope");
            assert_eq!(whole["request"]["uid"], review.request.uid.as_str());
            assert_eq!(review.objects().unwrap().dry_run, whole["request"]["dryRun"], "{name}");
            let pretty = Review::read(&format!("{whole:#}").into()).unwrap();
            assert_eq!(pretty.request, review.request);
            let mut sorted = whole.clone();
            sorted.sort_all_objects();
            let sorted = Review::read(&sorted.to_string().into()).unwrap();
            assert_eq!(sorted.request, review.request);
            for (key, old) in [("object", false), ("oldObject", true)] {
                let expected = whole["request"][key].get("metadata").map(|it| it["labels"].clone());
                for labels in [&review, &pretty, &sorted].map(|it| it.labels(old).unwrap()) {
                    assert_eq!(labels.map(|text| serde_json::from_slice(text).unwrap()), expected);
                }
            }
            for objects in [&review, &pretty, &sorted].map(|it| it.objects().unwrap()) {
                let parse = |text: Option<&Bytes>| {
                    text.map_or(Value::Null, |it| serde_json::from_slice(it).unwrap())
                };
                assert_eq!(parse(Some(&objects.request)), whole["request"]);
                for (key, object) in [("object", &objects.new), ("oldObject", &objects.old)] {
                    let (object, expected) = (object.as_ref(), &whole["request"][key]);
                    assert_eq!(parse(object.map(|it| &it.json)), *expected);
                    let labels = object.and_then(|it| it.metadata.as_ref()?.labels.as_ref());
                    assert_eq!(parse(labels), expected["metadata"]["labels"]);
                }
            }
            read += 1;
        }
        assert_eq!(read, 16);
    }

    #[test]
    fn a_deeper_key_named_object_does_not_end_the_envelope() {
        let review = fixtures::edited("pod-create", |request| {
            request["userInfo"] =
                json!({"username": "u", "extra": {"a": [], "object": []}, "groups": ["g"]});
        });
        assert_eq!(review.request.user_info.groups, ["g"]);
    }

    #[test]
    fn a_field_after_the_object_makes_the_review_unreadable() {
        let review = fixtures::edited("clusterrole-create", |r| r["namespace"] = json!("late"));
        assert!(review.objects().is_none());
    }

    #[test]
    fn so_does_anything_that_is_said_twice() {
        let text = String::from_utf8(fixtures::body("pod-create").into()).unwrap();
        for (key, again) in [
            (r#""oldObject":"#, r#""object":{},"#),
            (r#""oldObject":"#, r#""dryRun":true,"#),
            (r#""spec":{"#, r#""metadata":{},"#),
            (r#""labels":"#, r#""labels":{},"#),
        ] {
            let twice = text.replacen(key, &format!("{again}{key}"), 1);
            assert!(Review::read(&twice.into()).unwrap().objects().is_none(), "{again}");
        }
    }

    #[test]
    fn a_cut_off_review_has_an_envelope_and_no_objects() {
        let review = Review::read(&fixtures::body("pod-create").slice(..1000)).unwrap();
        assert_eq!(review.request.namespace, "shop");
        assert!(review.objects().is_none());
    }

    #[test]
    fn a_dry_run_differs_only_in_its_two_flags() {
        let review = fixtures::review("deployment-update");
        let mut expected: Value = serde_json::from_slice(review.body()).unwrap();
        expected["request"]["dryRun"] = json!(true);
        expected["request"]["options"]["dryRun"] = json!(["All"]);
        assert_eq!(
            serde_json::from_slice::<Value>(&review.to_dry_run().unwrap()).unwrap(),
            expected
        );
    }
}

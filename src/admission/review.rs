//! Reads an `AdmissionReview` request, no further than the caller needs.

use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};

use bytes::Bytes;
use compact_str::CompactString;
use memchr::memmem::Finder;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{json, usual};

/// One admission review. The envelope is read at once, the objects on first use.
pub(crate) struct Review {
    pub(crate) version: Version,
    pub(crate) request: Request,
    body: Bytes,
    objects: OnceLock<Option<Box<Objects>>>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub(crate) enum Version {
    #[serde(rename = "admission.k8s.io/v1")]
    V1,
    #[serde(rename = "admission.k8s.io/v1beta1")]
    V1beta1,
}

/// The fields that the apiserver writes before `object`.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Request {
    pub(crate) uid: CompactString,
    pub(crate) resource: Resource,
    #[serde(default, deserialize_with = "nullable")]
    pub(crate) sub_resource: CompactString,
    /// What the caller asked for, before `matchPolicy: Equivalent` converted it.
    pub(crate) request_resource: Option<Resource>,
    #[serde(default, deserialize_with = "nullable")]
    pub(crate) name: CompactString,
    #[serde(default, deserialize_with = "nullable")]
    pub(crate) namespace: CompactString,
    pub(crate) operation: CompactString,
    #[serde(default, deserialize_with = "nullable")]
    pub(crate) user_info: User,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct Resource {
    pub(crate) group: CompactString,
    pub(crate) version: CompactString,
    pub(crate) resource: CompactString,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub(crate) struct User {
    pub(crate) username: CompactString,
    #[serde(deserialize_with = "nullable")]
    pub(crate) groups: Vec<CompactString>,
}

/// What only a read of the whole review tells.
pub(crate) struct Objects {
    pub(crate) dry_run: bool,
    pub(crate) new: Option<Object>,
    pub(crate) old: Option<Object>,
}

pub(crate) struct Object {
    /// Absent from options such as `PodExecOptions`.
    pub(crate) metadata: Option<Metadata>,
    json: Bytes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Metadata {
    #[serde(deserialize_with = "nullable")]
    pub(crate) name: String,
    #[serde(deserialize_with = "nullable")]
    pub(crate) generate_name: String,
    pub(crate) labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document<R> {
    #[serde(rename = "kind")]
    _kind: Kind,
    api_version: Version,
    request: R,
}

#[derive(Deserialize)]
enum Kind {
    AdmissionReview,
}

impl<R> Document<R> {
    fn into_parts(self) -> (Version, R) {
        (self.api_version, self.request)
    }
}

impl Review {
    /// `None` for anything else, such as a conversion, token or access review.
    ///
    /// A body that the apiserver wrote may be cut off anywhere after its envelope.
    pub(crate) fn read(body: &Bytes) -> Option<Self> {
        let (version, request) = envelope(body)
            .or_else(|| serde_json::from_slice(body).ok().map(Document::into_parts))?;
        (!request.uid.is_empty()).then(|| Self {
            version,
            request,
            body: body.clone(),
            objects: OnceLock::new(),
        })
    }

    pub(crate) fn body(&self) -> &Bytes {
        &self.body
    }

    /// `None` if the rest of the review is unreadable or contradicts the envelope.
    pub(crate) fn objects(&self) -> Option<&Objects> {
        self.objects.get_or_init(|| self.read_objects().map(Box::new)).as_deref()
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.objects().is_some_and(|objects| objects.dry_run)
    }

    /// The request's name or, as in a deletecollection, that of its objects.
    /// Empty before a name is generated; `None` if that cannot be told.
    pub(crate) fn name(&self) -> Option<&str> {
        if !self.request.name.is_empty() {
            return Some(&self.request.name);
        }
        let mut names = self.objects()?.metadata().map(|metadata| metadata.name.as_str());
        Some(names.find(|name| !name.is_empty()).unwrap_or_default())
    }

    /// The same review as a dry run, all else untouched.
    pub(crate) fn to_dry_run(&self) -> Option<String> {
        let text = str::from_utf8(&self.body).ok()?;
        let member = |text, name| {
            json::members(text)?.into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
        };
        let request = member(text, "request")?;
        let options = member(request, "options")
            .and_then(|options| json::with_members(options, &[("dryRun", r#"["All"]"#)]));
        let options = options.as_deref().unwrap_or("null");
        let request = json::with_members(request, &[("dryRun", "true"), ("options", options)])?;
        json::with_members(text, &[("request", &request)])
    }

    fn read_objects(&self) -> Option<Objects> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Rest<'a> {
            #[serde(borrow)]
            object: Option<&'a RawValue>,
            #[serde(borrow)]
            old_object: Option<&'a RawValue>,
            dry_run: Option<bool>,
        }
        #[derive(Deserialize)]
        struct Head {
            metadata: Option<Metadata>,
        }

        let whole: Document<Request> = serde_json::from_slice(&self.body).ok()?;
        if whole.request != self.request {
            return None;
        }
        let rest = serde_json::from_slice::<Document<Rest>>(&self.body).ok()?.request;
        let object = |raw: Option<&RawValue>| match raw.map(RawValue::get) {
            None => Some(None),
            Some(text) => serde_json::from_str::<Head>(text).ok().map(|head| {
                Some(Object { metadata: head.metadata, json: self.body.slice_ref(text.as_bytes()) })
            }),
        };
        Some(Objects {
            dry_run: rest.dry_run.unwrap_or(false),
            new: object(rest.object)?,
            old: object(rest.old_object)?,
        })
    }
}

/// Reads the apiserver's own layout up to `object`, by closing the document there.
///
/// No string can hold the marker, whose quotes are unescaped, and a deeper key of that name
/// leaves the braces unbalanced.
fn envelope(body: &[u8]) -> Option<(Version, Request)> {
    static MARKER: LazyLock<Finder> = LazyLock::new(|| Finder::new(br#","object":"#));
    if !body.starts_with(br#"{"kind":"AdmissionReview","apiVersion":"#) {
        return None;
    }
    let head = str::from_utf8(&body[..MARKER.find(body)?]).ok()?;
    // The user comes last, so with it the envelope is complete.
    usual::envelope(head)
        .or_else(|| closed(head))
        .filter(|(_, request)| !request.user_info.username.is_empty())
}

/// The review as if its request ended with `head`.
pub(super) fn closed(head: &str) -> Option<(Version, Request)> {
    serde_json::from_str(&format!("{head}}}}}")).ok().map(Document::into_parts)
}

fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(d: D) -> Result<T, D::Error> {
    Option::deserialize(d).map(Option::unwrap_or_default)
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
}

impl Objects {
    /// The metadata of the new object, then of the old one.
    pub(crate) fn metadata(&self) -> impl Iterator<Item = &Metadata> {
        self.new.iter().chain(&self.old).filter_map(|object| object.metadata.as_ref())
    }
}

impl Object {
    pub(crate) fn json(&self) -> &str {
        str::from_utf8(&self.json).expect("cut from a str")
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
            assert!(envelope(&body).is_some(), "{name} was read past its envelope");
            assert_eq!(whole["request"]["uid"], review.request.uid.as_str());
            assert_eq!(review.objects().unwrap().dry_run, whole["request"]["dryRun"], "{name}");
            let pretty = Review::read(&format!("{whole:#}").into()).unwrap();
            assert_eq!(pretty.request, review.request);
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
        assert_eq!(serde_json::from_str::<Value>(&review.to_dry_run().unwrap()).unwrap(), expected);
    }
}

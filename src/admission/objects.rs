//! The part of a review that follows its envelope. One pass finds where each piece is.

use std::borrow::Cow;

use bytes::Bytes;

use super::json::{self, Cursor, Reader};

/// The fields that need a pass over the whole review. Each `Bytes` is a slice of its body.
pub(crate) struct Objects {
    pub(crate) dry_run: bool,
    pub(crate) new: Option<Object>,
    pub(crate) old: Option<Object>,
    /// The whole `request`.
    pub(crate) request: Bytes,
}

pub(crate) struct Object {
    /// Absent from options such as `PodExecOptions`.
    pub(crate) metadata: Option<Metadata>,
    pub(crate) json: Bytes,
}

#[derive(Default)]
pub(crate) struct Metadata {
    name: Option<Bytes>,
    generate_name: Option<Bytes>,
    /// An object of strings.
    pub(crate) labels: Option<Bytes>,
}

impl Objects {
    /// `None` if the text is not valid JSON, or repeats a key that the proxy reads.
    pub(super) fn read(body: &Bytes, rest: Rest) -> Option<Self> {
        str::from_utf8(body).ok()?;
        let json = &mut Reader::resume(body, rest.place);
        let (mut new, mut old, mut dry_run) = (None, None, None);
        while let Some(key) = json.next_key()? {
            match &*key {
                b"object" => once(&mut new, nullable(json, |json| Object::read(body, json))?)?,
                b"oldObject" => once(&mut old, nullable(json, |json| Object::read(body, json))?)?,
                b"dryRun" => once(&mut dry_run, json.parse::<Option<bool>>()?)?,
                key if rest.is_unseen && ENVELOPE_KEYS.contains(&key) => return None,
                _ => drop(json.skip()?),
            }
        }
        let request = body.slice(rest.request..json.place.offset);
        while let Some(key) = json.next_key()? {
            if rest.is_unseen && matches!(&*key, b"kind" | b"apiVersion" | b"request") {
                return None;
            }
            json.skip()?;
        }
        json.end()?;
        let dry_run = dry_run.flatten().unwrap_or(false);
        Some(Self { dry_run, new: new.flatten(), old: old.flatten(), request })
    }

    /// The metadata of the new object, then of the old one.
    pub(crate) fn metadata(&self) -> impl Iterator<Item = &Metadata> {
        self.new.iter().chain(&self.old).filter_map(|object| object.metadata.as_ref())
    }
}

/// The labels of `object` or `oldObject`. Reading stops right after them. `Some(None)` if there is
/// no such object, or it has no metadata.
pub(super) fn labels<'a>(body: &'a [u8], rest: Rest, object: &str) -> Option<Option<&'a [u8]>> {
    let mut json = Reader::resume(body, rest.place);
    for key in [object, "metadata"] {
        if !json.seek(key)? || json.peek()? == b'n' {
            return Some(None);
        }
        json.take(b'{')?;
    }
    if json.seek("labels")? { json.skip().map(Some) } else { Some(Some(b"null")) }
}

impl Object {
    fn read(body: &Bytes, json: &mut Reader) -> Option<Self> {
        let (start, mut metadata) = (json.place.offset, None);
        json.object(|json, key| match &*key {
            b"metadata" => once(&mut metadata, nullable(json, |json| Metadata::read(body, json))?),
            _ => json.skip().map(drop),
        })?;
        Some(Self { metadata: metadata.flatten(), json: body.slice(start..json.place.offset) })
    }
}

impl Metadata {
    pub(crate) fn name(&self) -> Cow<'_, str> {
        self.name.as_deref().and_then(json::string).unwrap_or_default()
    }

    pub(crate) fn generate_name(&self) -> Cow<'_, str> {
        self.generate_name.as_deref().and_then(json::string).unwrap_or_default()
    }

    fn read(body: &Bytes, json: &mut Reader) -> Option<Self> {
        let is_string = |text: &&[u8]| text.starts_with(b"\"");
        let string = |json: &mut Reader| Some(body.slice_ref(json.skip().filter(is_string)?));
        let strings = |json: &mut Reader| {
            let start = json.place.offset;
            json.object(|json, _| json.skip().filter(is_string).map(drop))?;
            Some(body.slice(start..json.place.offset))
        };
        let (mut name, mut generate_name, mut labels) = (None, None, None);
        json.object(|json, key| match &*key {
            b"name" => once(&mut name, nullable(json, string)?),
            b"generateName" => once(&mut generate_name, nullable(json, string)?),
            b"labels" => once(&mut labels, nullable(json, strings)?),
            _ => json.skip().map(drop),
        })?;
        let [name, generate_name, labels] = [name, generate_name, labels].map(Option::flatten);
        Some(Self { name, generate_name, labels })
    }
}

/// Sets `field`, and fails on a duplicate key: we cannot know which value the webhook would use.
pub(super) fn once<T>(field: &mut Option<T>, value: T) -> Option<()> {
    field.replace(value).is_none().then_some(())
}

/// `Some(None)` for `null`.
fn nullable<'a, T>(
    json: &mut Reader<'a>,
    read: impl FnOnce(&mut Reader<'a>) -> Option<T>,
) -> Option<Option<T>> {
    if json.peek()? == b'n' { json.skip().map(|_| None) } else { read(json).map(Some) }
}

/// The members of a request that [`Request`] is made of.
pub(super) const ENVELOPE_KEYS: [&[u8]; 8] = [
    b"uid",
    b"resource",
    b"subResource",
    b"requestResource",
    b"name",
    b"namespace",
    b"operation",
    b"userInfo",
];

/// Where to resume reading after the envelope.
#[derive(Clone, Copy)]
pub(super) struct Rest {
    /// The offset of the request's opening brace.
    pub(super) request: usize,
    /// A position just before a member of the request.
    pub(super) place: Cursor,
    /// Reading stopped at `place`, so a duplicate key further on may still contradict the envelope.
    pub(super) is_unseen: bool,
}

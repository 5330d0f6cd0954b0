//! A JSON tree that is parsed only where it is looked at, and only within an allowance.
//!
//! A fully parsed tree takes up to a hundred times the memory of its text. Here a value stays text
//! until its children are needed ("opened"), so the cost depends on which parts are accessed and
//! not on the size of the object.

use std::borrow::Cow;
use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::ser::{Error, Serialize, Serializer};
use serde_json::Number;
use serde_json::value::RawValue;

use super::json::{self, Key};

/// Trees are walked recursively, so none is opened deeper than this.
pub(crate) const MAX_DEPTH: usize = 128;

const MAX_MEMORY: usize = 16 << 20;
/// In bytes scanned. It takes about a tenth of a second.
const MAX_WORK: usize = 48 << 20;

/// Memory that a `BTreeMap` uses for its first member, and for each further one.
const OBJECT_BYTES: usize = 700;
const MEMBER_BYTES: usize = 100;

/// One JSON value.
pub(crate) struct Node<'a> {
    /// Empty once the node has been edited.
    text: &'a [u8],
    content: OnceCell<Box<Content<'a>>>,
    allowance: Allowance,
}

#[derive(Clone)]
pub(crate) enum Content<'a> {
    Object(BTreeMap<Key<'a>, Node<'a>>),
    Array(Vec<Node<'a>>),
    Scalar,
}

/// The remaining memory and work limits, shared by all trees of one job. Once either runs out,
/// unopened nodes read as scalars, so every result must pass through [`Allowance::check`].
#[derive(Clone)]
pub(crate) struct Allowance(Rc<Cell<Option<(usize, usize)>>>);

/// The job needed more than its allowance.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TooComplex;

impl Allowance {
    /// For a job on this many bytes. Each level that is opened scans its text once more.
    pub(crate) fn new(bytes: usize) -> Self {
        let work = bytes.saturating_mul(16).saturating_add(1 << 20);
        Self(Rc::new(Cell::new(Some((MAX_MEMORY, work.min(MAX_WORK))))))
    }

    /// `text` must be one valid JSON value.
    pub(crate) fn node<'a>(&self, text: &'a [u8]) -> Node<'a> {
        Node { text, content: OnceCell::new(), allowance: self.clone() }
    }

    pub(crate) fn check<T>(&self, result: T) -> Result<T, TooComplex> {
        self.0.get().map(|_| result).ok_or(TooComplex)
    }

    pub(super) fn spend(&self, memory: usize, work: usize) -> Option<()> {
        let less = |left: (usize, usize)| left.0.checked_sub(memory).zip(left.1.checked_sub(work));
        self.0.set(self.0.get().and_then(less));
        self.0.get().map(drop)
    }

    fn exhaust(&self) {
        self.0.set(None);
    }
}

impl<'a> Node<'a> {
    /// This node's slice of the source text. Empty if the node has been edited.
    pub(crate) fn text(&self) -> &'a [u8] {
        self.text
    }

    pub(crate) fn allowance(&self) -> &Allowance {
        &self.allowance
    }

    /// A new object or array, under the same allowance.
    pub(crate) fn sibling(&self, content: Content<'a>) -> Self {
        self.allowance.spend(OBJECT_BYTES, 0);
        Self { text: b"", content: Box::new(content).into(), allowance: self.allowance.clone() }
    }

    pub(crate) fn is_null(&self) -> bool {
        self.text == b"null"
    }

    pub(crate) fn is_object(&self) -> bool {
        self.text
            .first()
            .map_or_else(|| matches!(self.content(), Content::Object(_)), |b| *b == b'{')
    }

    pub(crate) fn is_array(&self) -> bool {
        self.text
            .first()
            .map_or_else(|| matches!(self.content(), Content::Array(_)), |b| *b == b'[')
    }

    pub(crate) fn as_str(&self) -> Option<Cow<'a, str>> {
        json::string(self.text)
    }

    pub(crate) fn content(&self) -> &Content<'a> {
        if !matches!(self.text.first(), None | Some(b'{' | b'[')) {
            return &Content::Scalar;
        }
        self.content.get_or_init(|| {
            Box::new(self.open().unwrap_or_else(|| {
                self.allowance.exhaust();
                Content::Scalar
            }))
        })
    }

    /// `None` for a scalar.
    pub(crate) fn content_mut(&mut self) -> Option<&mut Content<'a>> {
        if matches!(self.content(), Content::Scalar) {
            return None;
        }
        self.text = b"";
        self.content.get_mut().map(AsMut::as_mut)
    }

    /// Empty unless this is an array.
    pub(crate) fn elements(&self) -> &[Self] {
        if let Content::Array(items) = self.content() { items } else { &[] }
    }

    /// Empty unless this is an object.
    pub(crate) fn members(&self) -> impl Iterator<Item = (Cow<'_, str>, &Self)> {
        let members =
            if let Content::Object(members) = self.content() { Some(members) } else { None };
        members.into_iter().flatten().map(|(key, value)| (String::from_utf8_lossy(key), value))
    }

    /// The child at one segment of an RFC 6901 pointer.
    pub(crate) fn get(&self, segment: &str) -> Option<&Self> {
        match self.content() {
            Content::Object(members) => members.get(segment.as_bytes()),
            Content::Array(items) => items.get(index(segment)?),
            Content::Scalar => None,
        }
    }

    pub(crate) fn at(&self, path: &[impl AsRef<str>]) -> Option<&Self> {
        path.iter().try_fold(self, |node, segment| node.get(segment.as_ref()))
    }

    /// Equality by value: the order of keys and the spelling of numbers do not count.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let same_number = |a: &Number, b: &Number| {
            let whole = |n: &Number| {
                let float = n.as_f64().filter(|f| f.fract() == 0.0 && f.abs() < 1e30);
                n.as_i128().or(float.map(|f| f as i128))
            };
            whole(a).zip(whole(b)).map_or(a == b, |(a, b)| a == b)
        };
        self.equals(other, same_number, MAX_DEPTH)
    }

    /// Whether the two are known to be equal without opening either.
    pub(crate) fn has_same_text(&self, other: &Self) -> bool {
        !self.text.is_empty() && self.text == other.text
    }

    /// How many levels have been opened.
    pub(super) fn depth(&self) -> usize {
        self.allowance.spend(0, 4);
        let deepest = match self.content.get().map(AsRef::as_ref) {
            Some(Content::Object(members)) => members.values().map(Self::depth).max(),
            Some(Content::Array(items)) => items.iter().map(Self::depth).max(),
            _ => return 0,
        };
        1 + deepest.unwrap_or(0)
    }

    /// Approximate length of the node as JSON text.
    pub(super) fn size(&self) -> usize {
        match self.text.len() {
            0 => {
                let members = self.members().map(|(key, value)| key.len() + 4 + value.size());
                2 + members.chain(self.elements().iter().map(|it| 1 + it.size())).sum::<usize>()
            }
            length => length,
        }
    }

    fn open(&self) -> Option<Content<'a>> {
        let allowance = &self.allowance;
        if self.is_object() {
            allowance.spend(OBJECT_BYTES, self.text.len())?;
            let mut members = BTreeMap::new();
            json::members(self.text, |key, value| {
                let copied = if let Cow::Owned(key) = &key { key.len() } else { 0 };
                members.insert(key, allowance.node(value));
                allowance.spend(MEMBER_BYTES + copied, 0)
            })?;
            return Some(Content::Object(members));
        }
        allowance.spend(size_of::<Content>(), self.text.len())?;
        let mut items = Vec::new();
        json::elements(self.text, |value| {
            items.push(allowance.node(value));
            allowance.spend(size_of::<Self>(), 0)
        })?;
        items.shrink_to_fit();
        Some(Content::Array(items))
    }

    fn equals(&self, other: &Self, numbers: fn(&Number, &Number) -> bool, depth: usize) -> bool {
        if self.has_same_text(other) {
            return true;
        } else if depth == 0 {
            self.allowance.exhaust();
            return false;
        } else if (self.is_object(), self.is_array()) != (other.is_object(), other.is_array()) {
            return false;
        }
        let equal = |a: &Self, b: &Self| a.equals(b, numbers, depth - 1);
        match (self.content(), other.content()) {
            (Content::Object(a), Content::Object(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0 == b.0 && equal(a.1, b.1))
            }
            (Content::Array(a), Content::Array(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b))
            }
            _ if self.text.starts_with(b"\"") => self.as_str() == other.as_str(),
            _ => {
                let number = |node: &Self| serde_json::from_slice::<Number>(node.text).ok();
                number(self).zip(number(other)).is_some_and(|(a, b)| numbers(&a, &b))
            }
        }
    }
}

/// A list index as RFC 6901 spells it: digits, with no leading zero.
pub(crate) fn index(segment: &str) -> Option<usize> {
    if segment != "0" && segment.starts_with(['0', '+']) {
        return None;
    }
    segment.parse().ok()
}

/// As [`Node::is_same`], but `1` is not `1.0`.
impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other, Number::eq, MAX_DEPTH)
    }
}

impl Clone for Node<'_> {
    /// Only what has been edited is copied.
    fn clone(&self) -> Self {
        if !self.text.is_empty() {
            return self.allowance.node(self.text);
        }
        let memory = self.members().count() * MEMBER_BYTES + size_of_val(self.elements());
        match self.allowance.spend(memory, 0) {
            Some(()) => self.sibling(self.content().clone()),
            None => self.allowance.node(b"null"),
        }
    }
}

impl Serialize for Node<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.text.is_empty() {
            let raw: &RawValue = serde_json::from_slice(self.text).map_err(S::Error::custom)?;
            raw.serialize(serializer)
        } else if self.is_object() {
            serializer.collect_map(self.members())
        } else {
            serializer.collect_seq(self.elements())
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures;

    fn same(a: &str, b: &str) -> Result<bool, TooComplex> {
        let allowance = Allowance::new(a.len() + b.len());
        allowance.check(allowance.node(a.as_bytes()).is_same(&allowance.node(b.as_bytes())))
    }

    #[test]
    fn what_is_not_looked_at_costs_nothing_and_what_does_not_fit_has_no_result() {
        let maps = |each: &str, last: &str| format!("[{}{last}]", each.repeat(175_000));
        assert_eq!(same(&maps(r#"{"a":1},"#, "1"), &maps(r#"{"a":1},"#, "1.0")), Ok(true));
        assert_eq!(same(&maps(r#"{"a":1},"#, "1"), &maps(r#"{"a":1},"#, "2")), Ok(false));
        assert_eq!(same(&maps(r#"{"a":1},"#, "1"), &maps(r#"{"a": 1},"#, "1")), Err(TooComplex));

        let nested =
            |depth, core: &str| format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth));
        assert_eq!(same(&nested(100, "1"), &nested(100, "2")), Ok(false));
        assert_eq!(same(&nested(2000, "1"), &nested(2000, "2")), Err(TooComplex));
        let [a, b] = ["a", "b"].map(|it| nested(100, &format!("\"{}\"", it.repeat(1 << 20))));
        assert_eq!(same(&a, &b), Err(TooComplex), "a hundred scans of a megabyte");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..fixtures::seeded() })]

        #[test]
        fn it_reads_and_compares_as_a_whole_tree_does(
            a in fixtures::json_value(), b in fixtures::json_value(), path in prop::collection::vec("a|b|0|1|01", 0..3),
        ) {
            let (compact, spaced, other) = (a.to_string(), format!("{a:#}"), b.to_string());
            prop_assert_eq!((same(&compact, &spaced), same(&spaced, &other)), (Ok(true), Ok(a == b)));
            let mut node = Allowance::new(0).node(spaced.as_bytes());
            node.content_mut();
            let pointer: String = path.iter().map(|segment| format!("/{segment}")).collect();
            let found = node.at(&path).map(|found| serde_json::to_value(found.clone()).unwrap());
            prop_assert_eq!(found.as_ref(), a.pointer(&pointer));
        }
    }
}

//! A review as the rules see it.

use std::cell::OnceCell;

use super::outcome::Reason;
use super::pointer::Pointer;
use super::selector::{Labels, Selector};
use crate::admission::tree::{Allowance, Node};
use crate::admission::{Objects, Review};

/// A review and its context.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(crate) review: &'a Review,
    pub(crate) path: &'a str,
    /// `None` if the namespace is not known.
    pub(crate) namespace_labels: Option<&'a Labels>,
    /// If set, why the objects must not be parsed (too large, or no time left). They are then not
    /// compared, remembered or patched, and no fallback admits the review.
    pub(crate) not_parsed: Option<Reason>,
}

/// What has been parsed of a subject's objects. Rules share it, so that fifty of them parse no more
/// than one would.
pub(super) struct Parsed<'a> {
    pub(super) subject: Subject<'a>,
    allowance: OnceCell<Allowance>,
    /// Of the new object, and of the old one.
    labels: [OnceCell<Result<Option<Node<'a>>, Reason>>; 2],
    objects: OnceCell<[Option<Node<'a>>; 2]>,
}

impl<'a> Subject<'a> {
    pub(super) fn objects(&self) -> Result<&'a Objects, Reason> {
        self.review.objects().ok_or(Reason::ReviewUnreadable)
    }

    /// The objects, for work that takes more than one pass over them.
    pub(super) fn objects_to_parse(&self) -> Result<&'a Objects, Reason> {
        self.not_parsed.map_or_else(|| self.objects(), Err)
    }
}

impl<'a> Parsed<'a> {
    pub(super) fn new(subject: &Subject<'a>) -> Self {
        let (allowance, labels, objects) = Default::default();
        Self { subject: *subject, allowance, labels, objects }
    }

    /// Whether the labels of the new object match, or of the `old` one. `None` if that has no metadata.
    pub(super) fn has_labels(
        &self,
        selector: &Selector,
        old: bool,
    ) -> Result<Option<bool>, Reason> {
        let labels = self.labels[usize::from(old)].get_or_init(|| {
            let text = self.subject.review.labels(old).ok_or(Reason::ReviewUnreadable)?;
            Ok(text.map(|text| self.allowance().node(text)))
        });
        let labels = labels.as_ref().map_err(|reason| *reason)?.as_ref();
        let matches = labels.map(|labels| selector.holds(|key| labels.get(key)?.as_str()));
        Ok(self.allowance().check(matches)?)
    }

    /// The first field under `pointers` that differs.
    pub(super) fn changed_field(&self, pointers: &[Pointer]) -> Result<Option<Pointer>, Reason> {
        let Objects { old, new, .. } = self.subject.objects_to_parse()?;
        let trees = || [old, new].map(|it| Some(self.allowance().node(&it.as_ref()?.json)));
        let [old, new] = self.objects.get_or_init(trees);
        let found = pointers.iter().find_map(|it| it.difference(old.as_ref(), new.as_ref()));
        Ok(self.allowance().check(found)?)
    }

    fn allowance(&self) -> &Allowance {
        self.allowance.get_or_init(|| Allowance::new(self.subject.review.body().len()))
    }
}

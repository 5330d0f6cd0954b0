//! A review as the rules see it.

use std::cell::OnceCell;

use super::{Labels, Pointer, Reason, Selector};
use crate::admission::tree::{Allowance, Node};
use crate::admission::{Objects, Review};

/// A review and what is known around it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(crate) review: &'a Review,
    pub(crate) path: &'a str,
    /// `None` if the namespace is not known.
    pub(crate) namespace_labels: Option<&'a Labels>,
    /// Why its objects are not compared, remembered or patched. Nothing admits such a review.
    pub(crate) too_heavy: Option<Reason>,
}

/// What has been parsed of a subject's objects. Rules share it, so that fifty of them parse no more
/// than one would.
pub(super) struct Parsed<'a> {
    pub(super) subject: Subject<'a>,
    trees: OnceCell<Trees<'a>>,
}

struct Trees<'a> {
    allowance: Allowance,
    old: Option<Node<'a>>,
    new: Option<Node<'a>>,
    /// Of the new object and then of the old one, for those that have metadata.
    labels: Vec<Option<Node<'a>>>,
}

impl<'a> Subject<'a> {
    pub(super) fn objects(&self) -> Result<&'a Objects, Reason> {
        self.review.objects().ok_or(Reason::ReviewUnreadable)
    }

    /// The objects, for work that takes more than one pass over them.
    pub(super) fn objects_to_parse(&self) -> Result<&'a Objects, Reason> {
        self.too_heavy.map_or_else(|| self.objects(), Err)
    }
}

impl<'a> Parsed<'a> {
    pub(super) fn new(subject: &Subject<'a>) -> Self {
        Self { subject: *subject, trees: OnceCell::new() }
    }

    /// Whether the labels of any of the first `count` objects match.
    pub(super) fn has_labels(&self, selector: &Selector, count: usize) -> Result<bool, Reason> {
        let Trees { allowance, labels, .. } = self.trees(self.subject.objects()?);
        let matches =
            |labels: &Option<Node>| selector.holds(|key| labels.as_ref()?.get(key)?.as_str());
        Ok(allowance.check(labels.iter().take(count).any(matches))?)
    }

    /// The first field under `pointers` that differs.
    pub(super) fn changed_field(&self, pointers: &[Pointer]) -> Result<Option<Pointer>, Reason> {
        let Trees { allowance, old, new, .. } = self.trees(self.subject.objects_to_parse()?);
        let found = pointers.iter().find_map(|it| it.difference(old.as_ref(), new.as_ref()));
        Ok(allowance.check(found)?)
    }

    fn trees(&self, objects: &'a Objects) -> &Trees<'a> {
        self.trees.get_or_init(|| {
            let allowance = Allowance::new(objects.request.len());
            let node = |text: &'a bytes::Bytes| allowance.node(text);
            let [old, new] = [&objects.old, &objects.new].map(|it| Some(node(&it.as_ref()?.json)));
            let labels = objects.metadata().map(|it| it.labels.as_ref().map(node)).collect();
            Trees { allowance, old, new, labels }
        })
    }
}

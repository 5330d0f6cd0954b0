//! What one input may expand to. A few bytes of YAML aliases can stand for gigabytes, so all the
//! documents of an input, and those embedded in them, draw on one quota.

use std::cell::Cell;
use std::rc::Rc;

use serde_saphyr::Options;

use crate::policy::WholeMessage;

/// Beyond the input's own size.
const SPARE_BYTES: usize = 16 << 20;

pub(crate) const SPENT: &str = "this has too many values, once its aliases are expanded; give a smaller file, or use fewer aliases";

#[derive(Clone)]
pub(crate) struct Quota(Rc<Left>);

struct Left {
    nodes: Cell<usize>,
    bytes: Cell<usize>,
    is_spent: Cell<bool>,
    patterns: Cell<usize>,
}

impl Quota {
    /// For an input of `size` bytes, which may hold this many `nodes`.
    pub(crate) fn new(size: usize, nodes: usize) -> Self {
        Self(Rc::new(Left {
            nodes: nodes.into(),
            bytes: (2 * size + SPARE_BYTES).into(),
            is_spent: false.into(),
            patterns: WholeMessage::MAX_BYTES.into(),
        }))
    }

    /// `options`, for a parse that draws on this.
    pub(crate) fn limit(&self, mut options: Options) -> Options {
        let (left, mut budget) = (self.0.clone(), options.budget.take().unwrap_or_default());
        (budget.max_nodes, budget.max_total_scalar_bytes) = (left.nodes.get(), left.bytes.get());
        budget.max_events = 3 * left.nodes.get() + 1000;
        // Many rules may share one anchor.
        budget.enforce_alias_anchor_ratio = false;
        options.budget = Some(budget);
        options.with_budget_report(move |used| {
            left.is_spent
                .set(used.nodes > left.nodes.get() || used.total_scalar_bytes > left.bytes.get());
            left.nodes.set(left.nodes.get().saturating_sub(used.nodes));
            left.bytes.set(left.bytes.get().saturating_sub(used.total_scalar_bytes));
        })
    }

    /// Whether the latest parse failed for lack of it.
    pub(crate) fn is_spent(&self) -> bool {
        self.0.is_spent.get()
    }

    /// The bytes that are left for compiled patterns and expressions.
    pub(super) fn patterns(&self) -> &Cell<usize> {
        &self.0.patterns
    }
}

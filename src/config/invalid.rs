//! A value that parses but cannot be used, and the helpers that say where it is.

use std::time::Duration;

use super::value::Span;

#[derive(Debug)]
pub(super) struct Invalid {
    /// A path such as `rules[0].timeout`, from the value being checked. Empty for that value.
    pub(super) field: String,
    pub(super) remedy: String,
}

pub(super) type Checked<T = ()> = Result<T, Invalid>;

impl Invalid {
    pub(super) fn new(field: &str, remedy: &str) -> Self {
        Self { field: field.into(), remedy: remedy.into() }
    }
}

pub(super) fn require(holds: bool, field: &str, remedy: &str) -> Checked {
    if holds { Ok(()) } else { Err(Invalid::new(field, remedy)) }
}

pub(super) fn within<T>(parent: &str, checked: Checked<T>) -> Checked<T> {
    checked.map_err(|Invalid { field, remedy }| {
        let dot = if field.is_empty() { "" } else { "." };
        Invalid { field: format!("{parent}{dot}{field}"), remedy }
    })
}

/// Checks each entry of the list at `field`.
pub(super) fn each<T, U>(
    field: &str,
    list: impl IntoIterator<Item = T>,
    mut check: impl FnMut(T) -> Checked<U>,
) -> Checked<Vec<U>> {
    let entries = list.into_iter().enumerate();
    entries.map(|(index, entry)| within(&format!("{field}[{index}]"), check(entry))).collect()
}

pub(super) fn positive(span: Span, field: &str) -> Checked<Duration> {
    require(!span.0.is_zero(), field, "must be more than zero").map(|()| span.0)
}

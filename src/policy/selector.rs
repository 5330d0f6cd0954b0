//! Kubernetes label selectors.

use std::collections::BTreeMap;

pub(crate) type Labels = BTreeMap<String, String>;

/// Label keys, each with a test that its value must pass.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Selector(pub(crate) Vec<(String, LabelTest)>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum LabelTest {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
}

impl Selector {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn matches(&self, labels: Option<&Labels>) -> bool {
        self.holds(|key| labels?.get(key))
    }

    /// `label` gives a key's value.
    pub(super) fn holds<T: AsRef<str>>(&self, label: impl Fn(&str) -> Option<T>) -> bool {
        self.0.iter().all(|(key, test)| {
            let value = label(key);
            let is_in = |values: &[String]| {
                value.as_ref().is_some_and(|value| values.iter().any(|it| it == value.as_ref()))
            };
            match test {
                LabelTest::In(values) => is_in(values),
                LabelTest::NotIn(values) => !is_in(values),
                LabelTest::Exists => value.is_some(),
                LabelTest::DoesNotExist => value.is_none(),
            }
        })
    }
}

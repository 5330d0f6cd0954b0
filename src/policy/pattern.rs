//! The entries of a matcher's lists. Parsing rejects an entry that could never match.

use std::str::FromStr;

use crate::words::words;

words!(Operation { Create = "CREATE", Update = "UPDATE", Delete = "DELETE", Connect = "CONNECT", Any = "*" });

words!(#[derive(Default)] Scope { Cluster = "Cluster", Namespaced = "Namespaced", #[default] Any = "*" });

/// Text in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Glob {
    text: String,
    /// Where the first and the last `*` are.
    stars: Option<(usize, usize)>,
}

impl Glob {
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// No glob, not even `*`, matches an empty value, such as the namespace of a ClusterRole.
    #[inline(always)]
    pub(super) fn matches(&self, value: &str) -> bool {
        let Some((first, last)) = self.stars else { return self.text == value };
        !value.is_empty()
            && value.as_bytes().starts_with(&self.text.as_bytes()[..first])
            && self.matches_from_star(first, last, &value[first..])
    }

    #[inline(never)]
    fn matches_from_star(&self, first: usize, last: usize, value: &str) -> bool {
        let middle = value.strip_suffix(&self.text[last + 1..]);
        let mut parts = self.text[first..last].split('*');
        middle.is_some_and(|middle| {
            parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1)).is_some()
        })
    }
}

impl FromStr for Glob {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() {
            return Err("an empty entry matches nothing; write a value or \"*\"");
        }
        Ok(Self { text: text.into(), stars: text.find('*').zip(text.rfind('*')) })
    }
}

/// An API group, `""` for the core group, or `*`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ApiGroup(pub(super) String);

impl FromStr for ApiGroup {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, text.split_once('/')) {
            ("core" | "v1", _) => {
                Err(format!("`{text}` is not an API group; the core group is written \"\""))
            }
            (_, Some((group, version))) => Err(format!(
                "a group has no version; write `{group}` here and `{version}` in apiVersions"
            )),
            _ if text.is_empty() || is_word_or_star(text, ".-") => Ok(Self(text.into())),
            _ => Err(format!(
                "`{text}` is not an API group; write one in lower case, or \"*\" alone"
            )),
        }
    }
}

/// An API version or `*`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ApiVersion(pub(super) String);

impl FromStr for ApiVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        is_word_or_star(text, "-").then(|| Self(text.into())).ok_or_else(|| {
            format!("`{text}` is not an API version; write it like v1, and any group in apiGroups")
        })
    }
}

/// `pods`, `pods/exec`, `pods/*`, `*/status`, `*` or `*/*`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ResourcePattern {
    pub(crate) resource: String,
    pub(super) sub_resource: String,
}

impl ResourcePattern {
    pub(super) fn matches(&self, resource: &str, sub_resource: &str) -> bool {
        equals_or_star(&self.resource, resource) && equals_or_star(&self.sub_resource, sub_resource)
    }
}

impl FromStr for ResourcePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (resource, sub_resource) = text.split_once('/').unwrap_or((text, ""));
        if text.contains(char::is_uppercase) {
            return Err(format!(
                "`{text}` looks like a kind; write the resource's lower-case plural, such as `pods` (see `kubectl api-resources`)"
            ));
        }
        if let Some((name, group)) = resource.split_once('.') {
            return Err(format!("write `{name}` here and `{group}` in apiGroups"));
        }
        if !is_word_or_star(resource, "-")
            || (text.contains('/') && !is_word_or_star(sub_resource, "-"))
        {
            return Err(format!(
                "`{text}` is not a resource; write it like pods, pods/exec or \"*/*\", one per list entry"
            ));
        }
        Ok(Self { resource: resource.into(), sub_resource: sub_resource.into() })
    }
}

pub(super) fn equals_or_star(pattern: &str, value: &str) -> bool {
    pattern == value || pattern == "*"
}

fn is_word_or_star(text: &str, also: &str) -> bool {
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || also.contains(c);
    text == "*" || (!text.is_empty() && text.chars().all(fits))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

        #[test]
        fn a_glob_agrees_with_its_regular_expression(glob in "[abé*]{1,6}", value in "[abé]{1,7}") {
            let regex = regex::Regex::new(&format!("^{}$", glob.replace('*', ".*"))).unwrap();
            prop_assert_eq!(glob.parse::<Glob>().unwrap().matches(&value), regex.is_match(&value));
        }
    }
}

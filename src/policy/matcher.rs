//! Whether a review matches a rule.
//!
//! The keys shared with webhook configurations follow `webhook/predicates` in the apiserver.

use std::sync::Arc;

use super::outcome::Reason;
use super::pattern::{
    ApiGroup, ApiVersion, Glob, Operation, ResourcePattern, Scope, equals_or_star,
};
use super::pointer::Pointer;
use super::preset::{Home, Preset};
use super::selector::Selector;
use super::subject::{Parsed, Subject};
use crate::admission::{Request, Resource};

/// Every key that is set must match. A list matches if any entry does, or if it is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Matcher {
    pub(crate) preset: Option<Preset>,
    pub(crate) home: Option<Arc<Home>>,
    pub(crate) paths: Vec<Glob>,
    pub(crate) operations: Vec<Operation>,
    pub(crate) api_groups: Vec<ApiGroup>,
    pub(crate) api_versions: Vec<ApiVersion>,
    pub(crate) resources: Vec<ResourcePattern>,
    pub(crate) scope: Scope,
    pub(crate) namespaces: Vec<Glob>,
    pub(crate) names: Vec<Glob>,
    pub(crate) users: Vec<Glob>,
    pub(crate) groups: Vec<Glob>,
    pub(crate) dry_run: Option<bool>,
    pub(crate) object_selector: Option<Selector>,
    pub(crate) namespace_selector: Option<Selector>,
    pub(crate) changed: Vec<Pointer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fit {
    Holds,
    /// The named key does not match.
    Misses(&'static str),
    /// Whether it matches cannot be determined, for this reason.
    Unknown(Reason),
}

impl Fit {
    fn of(key: &'static str, holds: Result<bool, Reason>) -> Self {
        holds
            .map_or_else(Self::Unknown, |holds| if holds { Self::Holds } else { Self::Misses(key) })
    }

    /// Three-valued AND: `Misses` wins over `Unknown`.
    pub(super) fn and(self, next: impl FnOnce() -> Self) -> Self {
        match self {
            Self::Misses(_) => self,
            Self::Holds => next(),
            Self::Unknown(_) => {
                Some(next()).filter(|next| matches!(next, Self::Misses(_))).unwrap_or(self)
            }
        }
    }
}

/// True for an empty list too. Written as a loop because `Iterator::any` would not be inlined, and
/// this runs for each key of each rule.
#[inline(always)]
fn any<T>(list: &[T], holds: impl Fn(&T) -> bool) -> bool {
    for entry in list {
        if holds(entry) {
            return true;
        }
    }
    list.is_empty()
}

#[inline(always)]
fn globs(list: &[Glob], value: &str) -> bool {
    any(list, |glob| glob.matches(value))
}

impl Matcher {
    /// The keys that need the objects come last, so most reviews are never read that far.
    pub(super) fn fit(&self, parsed: &Parsed) -> Fit {
        self.missed_in_envelope(&parsed.subject).map_or_else(|| self.fit_rest(parsed), Fit::Misses)
    }

    /// Whether it may have to look past a review's envelope.
    pub(crate) fn reads_objects(&self) -> bool {
        !(self.names.is_empty() && self.changed.is_empty())
            || self.dry_run.is_some()
            || self.object_selector.is_some()
            || self.namespace_selector.is_some()
    }

    /// The first key that does not match, among those that need only the envelope.
    #[inline(always)]
    pub(super) fn missed_in_envelope(&self, subject: &Subject) -> Option<&'static str> {
        let request = &subject.review.request;
        let user = &request.user_info;
        if !self.takes_path(subject.path) {
            return Some("paths");
        }
        if !globs(&self.namespaces, &request.namespace) {
            return Some("namespaces");
        }
        if !any(&self.operations, |op| equals_or_star(op.as_str(), &request.operation)) {
            return Some("operations");
        }
        // As with `matchPolicy: Equivalent`, the version that the caller used counts too.
        if let Some(key) = self.missed_in_resource(&request.resource, request)
            && request
                .request_resource
                .as_ref()
                .is_none_or(|asked| self.missed_in_resource(asked, request).is_some())
        {
            return Some(key);
        }
        if self.scope != Scope::Any && (self.scope == Scope::Cluster) != is_cluster_scoped(request)
        {
            return Some("scope");
        }
        if !globs(&self.users, &user.username) {
            return Some("users");
        }
        if !any(&self.groups, |glob| user.groups.iter().any(|group| glob.matches(group))) {
            return Some("groups");
        }
        // Last, since a preset may read the objects of a small review.
        self.preset
            .is_some_and(|it| !it.holds(subject.review, self.home.as_deref()))
            .then_some("preset")
    }

    fn fit_rest(&self, parsed: &Parsed) -> Fit {
        let subject = &parsed.subject;
        let names = || {
            let name = subject.review.name().ok_or(Reason::ReviewUnreadable)?;
            Ok(globs(&self.names, &name))
        };
        let namespace =
            || given(&self.namespace_selector).map_or(Ok(true), |it| in_namespace(it, parsed));
        let dry_run = || self.dry_run.map_or(Ok(true), |it| Ok(subject.objects()?.dry_run == it));
        let labels = || {
            given(&self.object_selector).map_or(Ok(true), |it| {
                Ok(parsed.has_labels(it, false)? == Some(true)
                    || parsed.has_labels(it, true)? == Some(true))
            })
        };
        let changed =
            || Ok(self.changed.is_empty() || parsed.changed_field(&self.changed)?.is_some());
        Fit::of("names", if self.names.is_empty() { Ok(true) } else { names() })
            .and(|| Fit::of("namespaceSelector", namespace()))
            .and(|| Fit::of("dryRun", dry_run()))
            .and(|| Fit::of("objectSelector", labels()))
            .and(|| Fit::of("changed", changed()))
    }

    pub(crate) fn takes_path(&self, path: &str) -> bool {
        globs(&self.paths, path)
    }

    #[inline(always)]
    fn missed_in_resource(&self, resource: &Resource, request: &Request) -> Option<&'static str> {
        if !any(&self.resources, |r| r.matches(&resource.resource, &request.sub_resource)) {
            return Some("resources");
        }
        if !any(&self.api_groups, |g| equals_or_star(&g.0, &resource.group)) {
            return Some("apiGroups");
        }
        (!any(&self.api_versions, |v| equals_or_star(&v.0, &resource.version)))
            .then_some("apiVersions")
    }
}

fn given(selector: &Option<Selector>) -> Option<&Selector> {
    selector.as_ref().filter(|selector| !selector.is_empty())
}

fn is_cluster_scoped(request: &Request) -> bool {
    request.namespace.is_empty() || request.is_for_core("namespaces")
}

fn in_namespace(selector: &Selector, parsed: &Parsed) -> Result<bool, Reason> {
    let (subject, request) = (&parsed.subject, &parsed.subject.review.request);
    let is_namespace = request.is_for_core("namespaces");
    let written = request.sub_resource.is_empty()
        && matches!(request.operation.as_str(), "CREATE" | "UPDATE");
    if is_namespace && written {
        parsed.has_labels(selector, false)?.ok_or(Reason::ReviewUnreadable)
    } else if is_namespace || !request.namespace.is_empty() {
        Ok(selector.matches(Some(subject.namespace_labels.ok_or(Reason::NamespaceUnknown)?)))
    } else {
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Review;
    use crate::fixtures;

    fn fit(keys: &str, review: &Review) -> Fit {
        let subject =
            Subject { review, path: "/validate", namespace_labels: None, not_parsed: None };
        fixtures::rule(keys).fit(&subject)
    }

    #[test]
    fn keys_hold_and_miss_on_real_reviews() {
        for (name, matcher, holds) in [
            (
                "pod-create",
                "{paths: [/val*], namespaces: [s*p], users: ['*@example.com'], groups: [team-*]}",
                true,
            ),
            ("pod-create", "{paths: [/mutate]}", false),
            ("pod-create", "{resources: ['pods/*']}", true),
            ("pod-create", "{dryRun: true}", false),
            ("configmap-create-dry-run", "{dryRun: true}", true),
            ("pod-exec-connect", "{resources: ['*']}", false),
            (
                "pod-exec-connect",
                "{objectSelector: {matchExpressions: [{key: a, operator: DoesNotExist}]}}",
                false,
            ),
            (
                "deployment-scale-update",
                "{objectSelector: {matchExpressions: [{key: a, operator: DoesNotExist}]}}",
                true,
            ),
            ("deployment-scale-update", "{changed: [/spec/replicas]}", true),
            ("deployment-scale-update", "{changed: [/status]}", false),
            ("configmap-deletecollection", "{names: ['*']}", true),
            ("pod-create-generate-name", "{names: ['*']}", false),
            ("clusterrole-create", "{namespaces: ['*']}", false),
            ("clusterrole-create", "{namespaceSelector: {matchLabels: {a: b}}}", true),
            (
                "namespace-create",
                "{scope: Cluster, namespaceSelector: {matchLabels: {team: shop}}}",
                true,
            ),
            ("hpa-create-equivalent", "{apiVersions: [v1]}", true),
            ("hpa-create-equivalent", "{apiVersions: [v2]}", true),
            ("hpa-create-equivalent", "{apiVersions: [v3]}", false),
        ] {
            let fit = fit(&format!("match: {matcher}"), &fixtures::review(name));
            assert_eq!(fit == Fit::Holds, holds, "{name} {matcher}: {fit:?}");
            assert!(!matches!(fit, Fit::Unknown(_)));
        }
    }

    #[test]
    fn a_selector_holds_for_either_object_and_reads_no_further_than_their_labels() {
        let review = fixtures::edited("deployment-update", |request| {
            request["object"]["metadata"]["labels"] = serde_json::json!({"side": "new"});
            request["oldObject"]["metadata"]["labels"] = serde_json::json!({"side": "old"});
        });
        let fits = |end: &str| {
            let length = str::from_utf8(review.body()).unwrap().find(end).unwrap() + end.len();
            let cut = Review::read(&review.body().slice(..length)).unwrap();
            ["new", "old", "other"].map(|side| {
                fit(&format!("match: {{objectSelector: {{matchLabels: {{side: {side}}}}}}}"), &cut)
            })
        };
        let unknown = Fit::Unknown(Reason::ReviewUnreadable);
        assert_eq!(fits(r#""new"}"#), [Fit::Holds, unknown, unknown]);
        assert_eq!(fits(r#""old"}"#), [Fit::Holds, Fit::Holds, Fit::Misses("objectSelector")]);
    }

    #[test]
    fn fifty_rules_parse_a_large_review_within_one_allowance() {
        let review = fixtures::edited("deployment-update", |request| {
            for (side, last) in [("oldObject", 1), ("object", 2)] {
                let mut items = vec![serde_json::json!({"k": 1}); 175_000];
                items.push(serde_json::json!({"k": last}));
                request[side]["spec"]["items"] = items.into();
            }
        });
        let parsed = Parsed::new(&Subject {
            review: &review,
            path: "/",
            namespace_labels: None,
            not_parsed: None,
        });
        let fit = |key: &str| {
            fixtures::rule(&format!("match: {{changed: '/spec/items/*/{key}'}}"))
                .fit_parsed(&parsed)
        };
        assert!((0..49).all(|n| fit(&format!("f{n}")) == Fit::Misses("changed")));
        assert_eq!(fit("k"), Fit::Holds);
    }

    #[test]
    fn a_doubt_spreads_from_an_exception_but_yields_to_a_certain_miss() {
        let review = fixtures::review("pod-create");
        let unknown = "{namespaceSelector: {matchLabels: {a: b}}}";
        assert!(matches!(fit(&format!("except: [{unknown}]"), &review), Fit::Unknown(_)));
        assert_eq!(
            fit(&format!("match: {unknown}, except: [{{resources: pods}}]"), &review),
            Fit::Misses("except")
        );
    }
}

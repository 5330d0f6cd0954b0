//! Whether a review meets a rule.
//!
//! The keys shared with webhook configurations follow `webhook/predicates` in the apiserver.

use super::pattern::{
    ApiGroup, ApiVersion, Glob, Operation, ResourcePattern, Scope, equals_or_star,
};
use super::pointer::{Pointer, TooDeep};
use super::selector::{Labels, Selector};
use super::{Reason, Rule};
use crate::admission::{Objects, Request, Resource, Review};

/// Every key given must hold. A list holds if any entry does, or if it is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Matcher {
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

/// A review and what is known around it.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub(crate) review: &'a Review,
    pub(crate) path: &'a str,
    /// `None` if the namespace is not known.
    pub(crate) namespace_labels: Option<&'a Labels>,
    /// Larger than `limits.fallbackBytes`.
    pub(crate) oversized: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fit {
    Holds,
    /// This key does not hold.
    Misses(&'static str),
    /// It cannot be told, for this reason.
    Unknown(Reason),
}

impl Rule {
    pub(crate) fn fit(&self, subject: &Subject) -> Fit {
        let mut fit = self.matcher.fit(subject);
        for except in self.except.iter() {
            fit = fit.and(|| match except.fit(subject) {
                Fit::Holds => Fit::Misses("except"),
                Fit::Misses(_) => Fit::Holds,
                unknown => unknown,
            });
        }
        fit
    }
}

impl Fit {
    fn of(key: &'static str, holds: bool) -> Self {
        if holds { Self::Holds } else { Self::Misses(key) }
    }

    /// A certain miss outweighs a doubt.
    fn and(self, next: impl FnOnce() -> Self) -> Self {
        match self {
            Self::Misses(_) => self,
            Self::Holds => next(),
            Self::Unknown(_) => {
                Some(next()).filter(|next| matches!(next, Self::Misses(_))).unwrap_or(self)
            }
        }
    }
}

/// An empty list holds. `Iterator::any` would not be inlined, and this runs for each key of each rule.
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
    fn fit(&self, subject: &Subject) -> Fit {
        self.missed_in_envelope(subject).map_or_else(|| self.fit_rest(subject), Fit::Misses)
    }

    /// The first key that misses, of those that are never in doubt.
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
        (!any(&self.groups, |glob| user.groups.iter().any(|group| glob.matches(group))))
            .then_some("groups")
    }

    fn fit_rest(&self, subject: &Subject) -> Fit {
        let review = subject.review;
        let on_objects = |key, holds: &dyn Fn(&Objects) -> bool| {
            review.objects().map_or(Fit::Unknown(Reason::ReviewUnreadable), |objects| {
                Fit::of(key, holds(objects))
            })
        };
        let by_name = match self.names.is_empty() {
            true => Fit::Holds,
            false => review.name().map_or(Fit::Unknown(Reason::ReviewUnreadable), |name| {
                Fit::of("names", globs(&self.names, name))
            }),
        };
        by_name
            .and(|| {
                given(&self.namespace_selector)
                    .map_or(Fit::Holds, |selector| fit_namespace(selector, subject))
            })
            .and(|| {
                self.dry_run.map_or(Fit::Holds, |wanted| {
                    on_objects("dryRun", &|objects| objects.dry_run == wanted)
                })
            })
            .and(|| {
                given(&self.object_selector).map_or(Fit::Holds, |selector| {
                    on_objects("objectSelector", &|objects| {
                        objects.metadata().any(|m| selector.matches(m.labels.as_ref()))
                    })
                })
            })
            .and(|| match self.changed.is_empty() {
                true => Fit::Holds,
                false => self
                    .changed_field(subject)
                    .map_or_else(Fit::Unknown, |field| Fit::of("changed", field.is_some())),
            })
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

    /// The first field of `changed` that differs, or why that cannot be told.
    pub(super) fn changed_field(&self, subject: &Subject) -> Result<Option<Pointer>, Reason> {
        if subject.oversized {
            return Err(Reason::ReviewOversized);
        }
        let objects = subject.review.objects().ok_or(Reason::ReviewUnreadable)?;
        let [old, new] =
            [&objects.old, &objects.new].map(|object| object.as_ref().map(|o| o.json()));
        let mut outcome = Ok(None);
        for pointer in self.changed.iter() {
            match pointer.difference(old, new) {
                Ok(None) => {}
                Ok(found) => return Ok(found),
                Err(TooDeep) => outcome = Err(Reason::TooDeepToCompare),
            }
        }
        outcome
    }
}

fn given(selector: &Option<Selector>) -> Option<&Selector> {
    selector.as_ref().filter(|selector| !selector.is_empty())
}

fn is_cluster_scoped(request: &Request) -> bool {
    request.namespace.is_empty() || request.is_for_core("namespaces")
}

fn fit_namespace(selector: &Selector, subject: &Subject) -> Fit {
    let request = &subject.review.request;
    let is_namespace = request.is_for_core("namespaces");
    let written = request.sub_resource.is_empty()
        && matches!(request.operation.as_str(), "CREATE" | "UPDATE");
    let labels = if is_namespace && written {
        let metadata = subject.review.objects().and_then(|objects| objects.metadata().next());
        metadata.map(|metadata| metadata.labels.as_ref()).ok_or(Reason::ReviewUnreadable)
    } else if is_namespace || !request.namespace.is_empty() {
        subject.namespace_labels.map(Some).ok_or(Reason::NamespaceUnknown)
    } else {
        return Fit::Holds;
    };
    labels
        .map_or_else(Fit::Unknown, |labels| Fit::of("namespaceSelector", selector.matches(labels)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures;

    fn fit(keys: &str, review: &Review) -> Fit {
        let subject =
            Subject { review, path: "/validate", namespace_labels: None, oversized: false };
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

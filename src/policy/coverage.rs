//! Static analysis of matchers, for configuration warnings.

use std::cell::Cell;

use super::lasting::is_named_as_a_policy;
use super::matcher::Matcher;
use super::pattern::{ApiGroup, Glob, Operation, ResourcePattern, Scope};

/// Comparing rules takes quadratic time. This is enough for a thousand ordinary ones, and after
/// it no rule is known to cover another.
const MAX_COMPARISONS: usize = 1 << 21;

/// The matchers of earlier rules, to find one that covers another: that matches all that it does.
pub(crate) struct Earlier<T> {
    matchers: Vec<(Matcher, T)>,
    comparisons_left: Cell<usize>,
}

impl<T> Default for Earlier<T> {
    fn default() -> Self {
        Self { matchers: Vec::new(), comparisons_left: MAX_COMPARISONS.into() }
    }
}

impl<T> Earlier<T> {
    pub(crate) fn add(&mut self, matcher: &Matcher, value: T) {
        self.matchers.push((matcher.without_stars(), value));
    }

    /// The value of the first matcher that is certain to match every review that `other` matches.
    pub(crate) fn covering(&self, other: &Matcher) -> Option<&T> {
        let mut tried = self.matchers.iter().take_while(|_| self.comparisons_left.get() > 0);
        tried.find(|(matcher, _)| self.covers(matcher, other)).map(|(_, value)| value)
    }

    /// Whether one of a rule's `except` matchers is certain to match every review that `other` matches.
    pub(crate) fn is_excepted(&self, except: &[Matcher], other: &Matcher) -> bool {
        except.iter().any(|matcher| self.covers(&matcher.without_stars(), other))
    }

    /// Whether neither these nor a rule's `except` is certain to take all of `part` from that rule.
    pub(crate) fn leave(&self, part: &Matcher, except: &[Matcher]) -> bool {
        self.covering(part).is_none() && !self.is_excepted(except, part)
    }

    fn covers(&self, one: &Matcher, other: &Matcher) -> bool {
        let glob = |mine: &Glob, theirs: &Glob| mine.matches(theirs.as_str());
        self.spend(1)
            && self.list(&one.paths, &other.paths, glob)
            && self.list(&one.operations, &other.operations, PartialEq::eq)
            && self.list(&one.api_groups, &other.api_groups, PartialEq::eq)
            && self.list(&one.api_versions, &other.api_versions, PartialEq::eq)
            && self.list(&one.resources, &other.resources, |mine, theirs| {
                mine.matches(&theirs.resource, &theirs.sub_resource)
            })
            && self.list(&one.namespaces, &other.namespaces, glob)
            && self.list(&one.names, &other.names, glob)
            && self.list(&one.users, &other.users, glob)
            && self.list(&one.groups, &other.groups, glob)
            && self.list(&one.changed, &other.changed, PartialEq::eq)
            && (one.preset.is_none() || one.preset == other.preset)
            && (one.scope == Scope::Any || one.scope == other.scope)
            && (one.dry_run.is_none() || one.dry_run == other.dry_run)
            && (one.object_selector.is_none() || one.object_selector == other.object_selector)
            && (one.namespace_selector.is_none()
                || one.namespace_selector == other.namespace_selector)
    }

    fn list<E>(&self, mine: &[E], theirs: &[E], covers: impl Fn(&E, &E) -> bool) -> bool {
        let is_covered =
            |theirs| self.spend(mine.len()) && mine.iter().any(|it| covers(it, theirs));
        mine.is_empty() || (!theirs.is_empty() && theirs.iter().all(is_covered))
    }

    fn spend(&self, comparisons: usize) -> bool {
        self.comparisons_left.update(|left| left.saturating_sub(comparisons));
        self.comparisons_left.get() > 0
    }
}

impl Matcher {
    /// Whether this matches practically every write. Leaving out subresources, or having `*` as the
    /// namespace, does not count as narrowing it.
    pub(crate) fn is_universal(&self) -> bool {
        let mut me = self.without_stars();
        clear_if(&mut me.resources, |r| r.resource == "*" && r.sub_resource.is_empty());
        clear_if(&mut me.namespaces, |glob| glob.as_str() == "*");
        me == Self::default()
    }

    /// Whether anyone who may write an object can make this match, by choosing the object's name,
    /// labels or fields.
    pub(crate) fn depends_on_tenant_input(&self) -> bool {
        let me = self.without_stars();
        let chosen = !me.names.is_empty() || !me.changed.is_empty() || me.object_selector.is_some();
        let anchored = me.namespaces.iter().any(|glob| glob.as_str() != "*")
            || me.preset.is_some()
            || !me.users.is_empty()
            || !me.groups.is_empty()
            || me.namespace_selector.is_some();
        chosen && !anchored
    }

    /// This matcher narrowed to cluster-scoped objects, if it matches those by accident: a
    /// `namespaceSelector` always matches them.
    pub(crate) fn cluster_scoped_part(&self) -> Option<Self> {
        let me = self.without_stars();
        let is_open = me.namespace_selector.is_some()
            && me.namespaces.is_empty()
            && me.may_be_cluster_scoped();
        is_open.then_some(Self { scope: Scope::Cluster, ..me })
    }

    /// This matcher narrowed to Namespace objects, if its `namespaces` also matches those and not
    /// only the objects in them.
    pub(crate) fn namespace_objects_part(&self) -> Option<Self> {
        let me = self.without_stars();
        let is_open = !me.namespaces.is_empty()
            && me.may_be_cluster_scoped()
            && (me.api_groups.is_empty() || me.api_groups.iter().any(|group| group.0.is_empty()))
            && (me.operations.is_empty() || me.operations.contains(&Operation::Update));
        let resources =
            vec![ResourcePattern { resource: "namespaces".into(), sub_resource: String::new() }];
        is_open.then_some(Self { scope: Scope::Cluster, resources, ..me })
    }

    /// This matcher narrowed to each kind of lasting write that it can match, with a name for that kind.
    pub(crate) fn lasting_parts(&self) -> impl Iterator<Item = (&str, Self)> {
        const RBAC: &str = "rbac.authorization.k8s.io";
        let (me, is_open) =
            (self.without_stars(), self.preset.is_none() && self.dry_run != Some(true));
        let policies = self
            .resources
            .iter()
            .filter(|it| is_named_as_a_policy(&it.resource) && it.resource != "networkpolicies");
        let policies =
            policies.map(|it| (&*it.resource, Self { resources: vec![it.clone()], ..me.clone() }));
        let groups =
            self.api_groups.iter().filter(|it| is_named_as_a_policy(&it.0) && it.0.contains('.'));
        let groups = groups.map(|it| (&*it.0, Self { api_groups: vec![it.clone()], ..me.clone() }));
        let policies = Vec::from_iter(policies.chain(groups));
        let kinds = [
            ("Namespaces", "", "namespaces", Scope::Cluster),
            ("RBAC", RBAC, "rolebindings", Scope::Namespaced),
            ("RBAC", RBAC, "roles", Scope::Namespaced),
            ("RBAC", RBAC, "clusterrolebindings", Scope::Cluster),
            ("RBAC", RBAC, "clusterroles", Scope::Cluster),
            ("Secrets", "", "secrets", Scope::Namespaced),
            ("certificates", "certificates.k8s.io", "certificatesigningrequests", Scope::Cluster),
            ("APIs", "apiextensions.k8s.io", "customresourcedefinitions", Scope::Cluster),
            ("APIs", "apiregistration.k8s.io", "apiservices", Scope::Cluster),
        ];
        let built_in = kinds.into_iter().filter_map(move |(name, group, resource, scope)| {
            let can_match = (me.api_groups.is_empty()
                || me.api_groups.iter().any(|it| it.0 == group))
                && (me.resources.is_empty()
                    || me.resources.iter().any(|it| it.matches(resource, "")))
                && (me.scope == Scope::Any || me.scope == scope)
                && (me.namespaces.is_empty()
                    || scope == Scope::Namespaced
                    || resource == "namespaces");
            let resources =
                vec![ResourcePattern { resource: resource.into(), sub_resource: String::new() }];
            can_match.then(|| {
                (
                    name,
                    Self {
                        api_groups: vec![ApiGroup(group.into())],
                        resources,
                        scope,
                        ..me.clone()
                    },
                )
            })
        });
        built_in.chain(policies).filter(move |_| is_open)
    }

    /// False if the matcher names its resources: any cluster-scoped ones are then intentional.
    fn may_be_cluster_scoped(&self) -> bool {
        let is_any = |it: &ResourcePattern| {
            it.resource == "*" && matches!(it.sub_resource.as_str(), "" | "*")
        };
        self.scope == Scope::Any
            && self.preset.is_none()
            && (self.resources.is_empty() || self.resources.iter().any(is_any))
    }

    /// The same matcher without the keys that always hold.
    fn without_stars(&self) -> Self {
        let mut me = self.clone();
        clear_if(&mut me.paths, |glob| matches!(glob.as_str(), "*" | "/*"));
        clear_if(&mut me.users, |glob| glob.as_str() == "*");
        clear_if(&mut me.groups, |glob| matches!(glob.as_str(), "*" | "system:authenticated"));
        clear_if(&mut me.operations, |operation| *operation == Operation::Any);
        clear_if(&mut me.api_groups, |group| group.0 == "*");
        clear_if(&mut me.api_versions, |version| version.0 == "*");
        clear_if(&mut me.resources, |r| r.resource == "*" && r.sub_resource == "*");
        me.object_selector.take_if(|selector| selector.is_empty());
        me.namespace_selector.take_if(|selector| selector.is_empty());
        me
    }
}

fn clear_if<T>(list: &mut Vec<T>, always_holds: impl FnMut(&T) -> bool) {
    if list.iter().any(always_holds) {
        list.clear();
    }
}

//! What can be told of a matcher without a review, for warnings.

use super::Matcher;
use super::pattern::{Glob, Operation, Scope};

impl Matcher {
    /// Whether this surely holds wherever `other` does.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        fn list<T>(mine: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            mine.is_empty()
                || (!theirs.is_empty() && theirs.iter().all(|t| mine.iter().any(|m| covers(m, t))))
        }
        let glob = |mine: &Glob, theirs: &Glob| mine.matches(theirs.as_str());
        let (me, other) = (self.without_stars(), other);
        list(&me.paths, &other.paths, glob)
            && list(&me.operations, &other.operations, PartialEq::eq)
            && list(&me.api_groups, &other.api_groups, PartialEq::eq)
            && list(&me.api_versions, &other.api_versions, PartialEq::eq)
            && list(&me.resources, &other.resources, |m, t| m.matches(&t.resource, &t.sub_resource))
            && list(&me.namespaces, &other.namespaces, glob)
            && list(&me.names, &other.names, glob)
            && list(&me.users, &other.users, glob)
            && list(&me.groups, &other.groups, glob)
            && list(&me.changed, &other.changed, PartialEq::eq)
            && (me.scope == Scope::Any || me.scope == other.scope)
            && (me.dry_run.is_none() || me.dry_run == other.dry_run)
            && (me.object_selector.is_none() || me.object_selector == other.object_selector)
            && (me.namespace_selector.is_none()
                || me.namespace_selector == other.namespace_selector)
    }

    /// Whether it holds for every write that matters: subresources and a `*` namespace aside.
    pub(crate) fn is_universal(&self) -> bool {
        let mut me = self.without_stars();
        clear_if(&mut me.resources, |r| r.resource == "*" && r.sub_resource.is_empty());
        clear_if(&mut me.namespaces, |glob| glob.as_str() == "*");
        me == Self::default()
    }

    /// Whether anyone who may write an object can make it hold, by how they write it.
    pub(crate) fn rests_on_tenant_input(&self) -> bool {
        let me = self.without_stars();
        let chosen = !me.names.is_empty() || !me.changed.is_empty() || me.object_selector.is_some();
        let anchored = me.namespaces.iter().any(|glob| glob.as_str() != "*")
            || !me.users.is_empty()
            || !me.groups.is_empty()
            || me.namespace_selector.is_some();
        chosen && !anchored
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

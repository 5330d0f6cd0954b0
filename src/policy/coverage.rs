//! Static analysis of matchers, for configuration warnings.

use std::collections::HashMap;

use super::pattern::{Glob, Operation, ResourcePattern, Scope};
use super::{Matcher, Selector};

/// Of matchers that the index cannot tell apart. Trying them all would take quadratic time.
const MAX_TRIED: usize = 128;
/// Of the entries of two lists, likewise.
const MAX_PAIRS: usize = 1 << 16;

/// An index of matchers, to find one that covers another (matches all that it does) without trying
/// them all.
#[derive(Default)]
pub(crate) struct Coverage<T> {
    matchers: Vec<(Matcher, T)>,
    /// Positions in `matchers`, by key and stem (see `Matcher::stems`). Each matcher is indexed by
    /// one of its keys, or by the empty key if it has no stems.
    by_stem: HashMap<(&'static str, String), Vec<usize>>,
}

impl<T> Coverage<T> {
    pub(crate) fn add(&mut self, matcher: &Matcher, value: T) {
        let matcher = matcher.without_stars();
        let bucket_size =
            |key, stem: &String| self.by_stem.get(&(key, stem.clone())).map_or(0, Vec::len);
        let keys = matcher.stems().into_iter().filter(|(_, stems)| !stems.is_empty());
        let rarest =
            keys.min_by_key(|(key, stems)| stems.iter().map(|it| bucket_size(*key, it)).max());
        let (key, stems) = rarest.unwrap_or(("", vec![String::new()]));
        for stem in stems {
            self.by_stem.entry((key, stem)).or_default().push(self.matchers.len());
        }
        self.matchers.push((matcher, value));
    }

    /// The value of the first matcher that is certain to match every review that `other` matches.
    pub(crate) fn covering(&self, other: &Matcher) -> Option<&T> {
        let firsts = other
            .stems()
            .into_iter()
            .filter_map(|(key, stems)| Some((key, stems.into_iter().next()?)));
        let places = firsts.chain([("", String::new())]).flat_map(|(key, stem)| {
            (0..=stem.len()).filter_map(move |end| Some((key, stem.get(..end)?.to_owned())))
        });
        let candidates = places.filter_map(|place| self.by_stem.get(&place));
        let covers = |index: &&usize| self.matchers[**index].0.covers_as_written(other);
        candidates
            .filter_map(|indexes| indexes.iter().take(MAX_TRIED).find(covers))
            .min()
            .map(|index| &self.matchers[*index].1)
    }
}

impl Matcher {
    /// The stems of each indexed key. An entry's stem is its text up to the first `*`. An entry can
    /// only cover entries whose stem starts with its own.
    fn stems(&self) -> [(&'static str, Vec<String>); 12] {
        let stem = |text: &str| text.split('*').next().unwrap_or_default().to_owned();
        let globs = |list: &[Glob]| list.iter().map(|glob| stem(glob.as_str())).collect();
        let ends = |list: &[Glob]| {
            list.iter().map(|glob| stem(&glob.as_str().chars().rev().collect::<String>())).collect()
        };
        let whole =
            |selector: &Option<Selector>| selector.iter().map(|it| format!("{:?}", it.0)).collect();
        [
            ("paths", globs(&self.paths)),
            ("namespaces", globs(&self.namespaces)),
            ("namespaces, backwards", ends(&self.namespaces)),
            ("names", globs(&self.names)),
            ("users", globs(&self.users)),
            ("users, backwards", ends(&self.users)),
            ("groups", globs(&self.groups)),
            ("resources", self.resources.iter().map(|it| stem(&it.resource)).collect()),
            ("apiGroups", self.api_groups.iter().map(|it| stem(&it.0)).collect()),
            ("changed", self.changed.iter().map(ToString::to_string).collect()),
            ("objectSelector", whole(&self.object_selector)),
            ("namespaceSelector", whole(&self.namespace_selector)),
        ]
    }

    /// Whether this is certain to match every review that `other` matches.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.without_stars().covers_as_written(other)
    }

    fn covers_as_written(&self, other: &Self) -> bool {
        fn list<T>(mine: &[T], theirs: &[T], covers: impl Fn(&T, &T) -> bool) -> bool {
            mine.is_empty()
                || ((1..=MAX_PAIRS).contains(&(mine.len() * theirs.len()))
                    && theirs.iter().all(|t| mine.iter().any(|m| covers(m, t))))
        }
        let glob = |mine: &Glob, theirs: &Glob| mine.matches(theirs.as_str());
        list(&self.paths, &other.paths, glob)
            && list(&self.operations, &other.operations, PartialEq::eq)
            && list(&self.api_groups, &other.api_groups, PartialEq::eq)
            && list(&self.api_versions, &other.api_versions, PartialEq::eq)
            && list(&self.resources, &other.resources, |m, t| {
                m.matches(&t.resource, &t.sub_resource)
            })
            && list(&self.namespaces, &other.namespaces, glob)
            && list(&self.names, &other.names, glob)
            && list(&self.users, &other.users, glob)
            && list(&self.groups, &other.groups, glob)
            && list(&self.changed, &other.changed, PartialEq::eq)
            && (self.preset.is_none() || self.preset == other.preset)
            && (self.scope == Scope::Any || self.scope == other.scope)
            && (self.dry_run.is_none() || self.dry_run == other.dry_run)
            && (self.object_selector.is_none() || self.object_selector == other.object_selector)
            && (self.namespace_selector.is_none()
                || self.namespace_selector == other.namespace_selector)
    }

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matcher() -> impl Strategy<Value = Matcher> {
        let globs = || prop::collection::vec("[ab*]{1,3}".prop_map(|it| it.parse().unwrap()), 0..3);
        let resource = "(a|ab|\\*)(/(s|\\*))?".prop_map(|it| it.parse().unwrap());
        (globs(), globs(), prop::collection::vec(resource, 0..2)).prop_map(
            |(namespaces, users, resources)| Matcher {
                namespaces,
                users,
                resources,
                ..Matcher::default()
            },
        )
    }

    proptest! {
        #![proptest_config(crate::fixtures::seeded())]

        #[test]
        fn the_index_finds_what_trying_every_matcher_would(matchers in prop::collection::vec(matcher(), 0..20)) {
            let mut coverage = Coverage::default();
            for (index, matcher) in matchers.iter().enumerate() {
                let expected = matchers[..index].iter().position(|earlier| earlier.covers(matcher));
                prop_assert_eq!(coverage.covering(matcher).copied(), expected);
                coverage.add(matcher, index);
            }
        }
    }
}

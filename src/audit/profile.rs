//! A bounded summary of the traffic, for `suggest`. It holds no name of an object or a user.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::context::Context;
use super::outcome::Own;
use crate::net::peer::{Holdings, Origin};
use crate::policy::Actor;
use crate::policy::preset::control_plane;
use crate::text;

/// Past this, new flows lose their namespace, and past twice as many they are only counted.
const MAX_FLOWS: usize = 1024;
const LONGEST_TEXT: usize = 128;

pub(crate) struct Profile {
    started: Instant,
    flows: Mutex<Flows>,
    hasher: RandomState,
}

#[derive(Default)]
struct Flows {
    /// By the hash of the flow's kind, so that a review need not build one. Each is held by the origin
    /// of its first review.
    by_kind: HashMap<u64, (Origin, Flow), RandomState>,
    held: Holdings<Origin>,
    omitted: u64,
}

/// A profile, as one proxy sends it.
#[derive(Deserialize, Serialize)]
pub(crate) struct Traffic {
    pub(crate) seconds: u64,
    pub(crate) flows: Vec<Flow>,
    /// Reviews for which there was no room.
    pub(crate) omitted: u64,
}

/// The reviews of one kind.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Flow {
    pub(crate) kind: Kind<String>,
    pub(crate) tally: Tally,
    /// The latest minute with a review, counted from the start, and how many it has had.
    #[serde(skip)]
    minute: (u64, u64),
}

#[derive(Clone, Copy, Deserialize, Hash, Serialize)]
pub(crate) struct Kind<Text> {
    pub(crate) path: Text,
    pub(crate) group: Text,
    pub(crate) resource: Text,
    pub(crate) sub_resource: Text,
    pub(crate) operation: Text,
    /// `*` for those that found no room of their own.
    pub(crate) namespace: Text,
    pub(crate) actor: Text,
    pub(crate) meets_preset: bool,
    /// The rule that they met, or "". `None` if the rules have changed since.
    pub(crate) rule: Option<Text>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Tally {
    pub(crate) reviews: u64,
    pub(crate) denied: u64,
    /// The most in one minute. Of several flows, the sum of theirs.
    pub(crate) peak: u64,
    /// Verdicts by the time that they took: see [`Tally::bound`].
    times: [u64; 32],
}

impl Default for Profile {
    fn default() -> Self {
        Self { started: Instant::now(), flows: Mutex::default(), hasher: RandomState::default() }
    }
}

impl Profile {
    pub(crate) fn add(
        &self,
        Context { review, head, peer, rule, elapsed, .. }: &Context,
        own: Own,
    ) {
        let (request, minute) = (&review.request, self.started.elapsed().as_secs() / 60);
        // The operator's commands send reviews that stand for no write.
        if request.uid.starts_with("failopen-") {
            return;
        }
        let actor = Actor::of(&request.user_info);
        let mut kind = Kind::<&str> {
            path: head.uri.path(),
            group: &request.resource.group,
            resource: &request.resource.resource,
            sub_resource: &request.sub_resource,
            operation: &request.operation,
            namespace: &request.namespace,
            actor: actor.as_str(),
            meets_preset: control_plane::holds(request),
            rule: Some(rule.map_or("", |rule| &rule.name)),
        };
        let mut key = self.hasher.hash_one(kind);
        let (flows, origin) = (&mut *self.flows.lock(), peer.on(kind.path));
        if !flows.has_room(key, origin, MAX_FLOWS) {
            kind.namespace = if kind.namespace.is_empty() { "" } else { "*" };
            key = self.hasher.hash_one(kind);
            if !flows.has_room(key, origin, 2 * MAX_FLOWS) {
                return flows.omitted += 1;
            }
        }
        let (_, flow) = flows.by_kind.entry(key).or_insert_with(|| {
            flows.held.add(origin, 1);
            (origin, Flow::new(&kind))
        });
        flow.minute = (minute, if flow.minute.0 == minute { flow.minute.1 + 1 } else { 1 });
        let tally = &mut flow.tally;
        tally.reviews += 1;
        tally.denied += u64::from(own == Own::Denied);
        tally.peak = tally.peak.max(flow.minute.1);
        if own != Own::Passed {
            // Twice the logarithm, rounded up.
            let squared = (elapsed.as_millis() as u64 + 1).saturating_pow(2);
            tally.times[(u64::BITS - (squared - 1).leading_zeros()).min(31) as usize] += 1;
        }
    }

    /// Keeps the traffic, but not which rules it met.
    pub(crate) fn forget_rules(&self) {
        let Flows { by_kind, held, .. } = &mut *self.flows.lock();
        for (origin, mut flow) in std::mem::take(by_kind).into_values() {
            flow.kind.rule = None;
            let key = self.hasher.hash_one(&flow.kind);
            if let Some((merged, Flow { tally, .. })) = by_kind.get(&key) {
                let peak = flow.tally.peak.max(tally.peak);
                flow.tally.add(tally);
                flow.tally.peak = peak;
                held.remove(*merged, 1);
            }
            by_kind.insert(key, (origin, flow));
        }
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Flows { by_kind, omitted, .. } = &*self.flows.lock();
        let flows = by_kind.values().map(|(_, flow)| flow.clone()).collect();
        Traffic { seconds: self.started.elapsed().as_secs(), flows, omitted: *omitted }
    }
}

impl Flows {
    /// Past `most`, a new flow takes the place of the least used one of an origin that has far more.
    fn has_room(&mut self, key: u64, newcomer: Origin, most: usize) -> bool {
        if self.by_kind.len() < most || self.by_kind.contains_key(&key) {
            return true;
        }
        let Some(origin) = self.held.displaced_by(newcomer) else { return false };
        let theirs = self.by_kind.iter().filter(|(_, it)| it.0 == origin);
        let least = theirs.min_by_key(|(_, it)| it.1.tally.reviews).map(|(key, _)| *key);
        let Some((_, flow)) = least.and_then(|key| self.by_kind.remove(&key)) else { return false };
        self.held.remove(origin, 1);
        self.omitted += flow.tally.reviews;
        true
    }
}

impl Flow {
    fn new(kind: &Kind<&str>) -> Self {
        let own = |text: &str| text::clip(text, LONGEST_TEXT).into_owned();
        let kind = Kind {
            path: own(kind.path),
            group: own(kind.group),
            resource: own(kind.resource),
            sub_resource: own(kind.sub_resource),
            operation: own(kind.operation),
            namespace: own(kind.namespace),
            actor: own(kind.actor),
            meets_preset: kind.meets_preset,
            rule: kind.rule.map(own),
        };
        Self { kind, tally: Tally::default(), minute: (0, 0) }
    }
}

impl Tally {
    pub(crate) fn add(&mut self, other: &Self) {
        self.reviews += other.reviews;
        self.denied += other.denied;
        self.peak += other.peak;
        self.times.iter_mut().zip(other.times).for_each(|(mine, theirs)| *mine += theirs);
    }

    pub(crate) fn verdicts(&self) -> u64 {
        self.times.iter().sum()
    }

    /// The milliseconds within which this share of the verdicts came, up to 1.4 times too high.
    pub(crate) fn quantile(&self, share: f64) -> u64 {
        let (wanted, mut seen) = ((self.verdicts() as f64 * share).ceil() as u64, 0);
        let index = self.times.iter().position(|count| {
            seen += count;
            seen >= wanted
        });
        Self::bound(index.unwrap_or(0))
    }

    /// The verdicts at `index` took less than this many milliseconds.
    fn bound(index: usize) -> u64 {
        2f64.powf(index as f64 / 2.0) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::admission::Review;
    use crate::net::peer::Peer;

    fn add(profile: &Profile, resource: &str, namespace: &str, millis: u64, own: Own) {
        let review = &Review::of_write("alice", "CREATE", resource, namespace);
        let peer = Peer::for_test(u8::from(namespace == "another"));
        let elapsed = Duration::from_millis(millis);
        Context::for_test(review, peer, |context| {
            profile.add(&Context { elapsed, ..*context }, own)
        });
    }

    #[tokio::test(start_paused = true)]
    async fn it_keeps_the_busiest_minute_and_the_tail_through_a_change_of_rules() {
        let profile = Profile::default();
        for (count, millis, own) in [
            (30, 10, Own::Denied),
            (69, 10, Own::Allowed),
            (1, 700, Own::Allowed),
            (5, 9000, Own::Passed),
        ] {
            (0..count).for_each(|_| add(&profile, "/pods", "team", millis, own));
            tokio::time::advance(Duration::from_secs(60)).await;
            profile.forget_rules();
        }
        let [Flow { kind, tally, .. }] = &profile.traffic().flows[..] else { panic!() };
        assert_eq!((kind.actor.as_str(), &kind.rule), ("user", &None));
        assert_eq!((tally.reviews, tally.verdicts(), tally.denied, tally.peak), (105, 100, 30, 69));
        assert_eq!([0.5, 0.99, 1.0].map(|share| tally.quantile(share)), [11, 11, 724]);
    }

    #[test]
    fn requests_cannot_grow_it_without_bound_and_none_goes_uncounted() {
        let profile = Profile::default();
        (0..3000).for_each(|n| {
            add(&profile, "/pods", &format!("{n}{}", "a".repeat(999)), 1, Own::Allowed)
        });
        assert_eq!((profile.traffic().flows.len(), profile.traffic().omitted), (MAX_FLOWS + 1, 0));
        (0..3000).for_each(|n| add(&profile, &format!("/r{n}"), "team", 1, Own::Allowed));
        let Traffic { flows, omitted, .. } = profile.traffic();
        assert!(
            flows.len() == 2 * MAX_FLOWS && flows.iter().all(|it| it.kind.namespace.len() < 140)
        );
        assert_eq!(flows.iter().map(|it| it.tally.reviews).sum::<u64>() + omitted, 6000);
        add(&profile, "/pods", "another", 1, Own::Allowed);
        assert!(profile.traffic().flows.iter().any(|it| it.kind.namespace == "another"));
    }
}

//! Keeps the webhook's recent verdicts, for `remember`.

use std::collections::HashMap;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::net::peer::{Holdings, Origin, Peer};
use crate::policy::{Key, Remembered};

/// One rule's remembered verdicts. Each peer's allows and denials on each path are kept apart, so that a
/// flood of one of those evicts only its own oldest.
#[derive(Default)]
pub(crate) struct Memory(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    verdicts: HashMap<Origin, LruCache<Key, (Remembered, Instant)>>,
    held: Holdings<Origin>,
    bytes: usize,
}

impl Entries {
    fn remove(&mut self, origin: Origin, key: &Key) {
        let Some(verdicts) = self.verdicts.get_mut(&origin) else { return };
        let size = verdicts.pop(key).map_or(0, |(old, _)| old.size());
        if verdicts.is_empty() {
            self.verdicts.remove(&origin);
        }
        self.held.remove(origin, size);
        self.bytes -= size;
    }
}

impl Memory {
    /// The byte limit for each rule, when this many rules have `remember`.
    pub(crate) fn share(rules: usize) -> usize {
        (32 << 20) / rules.max(8)
    }

    pub(crate) fn forget_allows(&self) {
        let entries = &mut *self.0.lock();
        let all = entries.verdicts.iter().flat_map(|(origin, verdicts)| {
            verdicts.iter().filter(|(_, it)| it.0.allows()).map(|(key, _)| (*origin, *key))
        });
        Vec::from_iter(all).iter().for_each(|(origin, key)| entries.remove(*origin, key));
    }

    /// Replaces the entry under `key`. Any allow, and the peer's own denial, is removed even if
    /// `verdict` is `None` or too large. Another peer's denial stays, though a newer verdict hides it.
    pub(crate) fn store(
        &self,
        (peer, path): (Peer, &str),
        key: Key,
        verdict: Option<Remembered>,
        most_bytes: usize,
    ) {
        let (entries, of) = (&mut *self.0.lock(), |allows: bool| peer.on((path, allows)));
        let allows =
            entries.verdicts.iter().filter(|(_, it)| it.peek(&key).is_some_and(|it| it.0.allows()));
        for origin in Vec::from_iter(allows.map(|(origin, _)| *origin).chain([of(false)])) {
            entries.remove(origin, &key);
        }
        let Some(verdict) = verdict.filter(|verdict| verdict.size() <= most_bytes / 4) else {
            return;
        };
        let own = of(verdict.allows());
        entries.bytes += verdict.size();
        entries.held.add(own, verdict.size());
        entries
            .verdicts
            .entry(own)
            .or_insert_with(LruCache::unbounded)
            .put(key, (verdict, Instant::now()));
        while entries.bytes > most_bytes
            && let origin = entries.held.displaced_by(own).unwrap_or(own)
            && let Some((&oldest, _)) = entries.verdicts.get(&origin).and_then(LruCache::peek_lru)
        {
            entries.remove(origin, &oldest);
        }
    }

    pub(crate) fn find(&self, key: &Key, within: Duration) -> Option<Remembered> {
        let entries = self.0.lock();
        let all = entries.verdicts.values().filter_map(|verdicts| verdicts.peek(key));
        let (verdict, stored) = all.max_by_key(|(_, stored)| *stored)?;
        (stored.elapsed() <= within).then(|| verdict.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::Verdict;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn verdicts_go_when_they_are_old_replaced_or_in_the_way() {
        let memory = Memory::default();
        for n in 0..100 {
            let large = Verdict { message: "y".repeat(100_000), ..Verdict::default() };
            memory.store((Peer::PROXY, "/"), [n; 32], Some(large.into()), Memory::share(1));
        }
        memory.store((Peer::PROXY, "/"), [98; 32], None, Memory::share(1));
        assert!(memory.0.lock().bytes <= 4 << 20);
        let kept = || [0, 98, 99].map(|n| memory.find(&[n; 32], MINUTE).is_some());
        tokio::time::advance(MINUTE).await;
        assert_eq!(kept(), [false, false, true]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(kept(), [false; 3]);
    }

    #[test]
    fn no_flood_of_another_peer_path_or_verdict_evicts_a_denial() {
        let [apiserver, stray] = [1, 2].map(Peer::for_test);
        for (flooder, allowed) in
            [((stray, "/"), false), ((apiserver, "/x"), false), ((apiserver, "/"), true)]
        {
            let memory = Memory::default();
            let store = |from, n, allowed| {
                memory.store(
                    from,
                    [n; 32],
                    Some(Verdict { allowed, ..Verdict::default() }.into()),
                    20_000,
                )
            };
            store((apiserver, "/"), 0, false);
            // Nor can it be made the flooder's own, by sending the same review.
            store(flooder, 0, false);
            (1..=255).for_each(|n| store(flooder, n, allowed));
            assert_eq!(
                [0, 1, 255].map(|n| memory.find(&[n; 32], MINUTE).is_some()),
                [true, false, true]
            );
        }
    }
}

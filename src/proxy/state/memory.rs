//! Keeps the webhook's recent verdicts, for `remember`.

use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::policy::{Key, Remembered};

/// One rule's remembered verdicts. The oldest is evicted first.
pub(crate) struct Memory(Mutex<Entries>);

struct Entries {
    verdicts: LruCache<Key, (Remembered, Instant)>,
    bytes: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self(Mutex::new(Entries { verdicts: LruCache::unbounded(), bytes: 0 }))
    }
}

impl Memory {
    /// The byte limit for each rule, when this many rules have `remember`.
    pub(crate) fn share(rules: usize) -> usize {
        (32 << 20) / rules.max(8)
    }

    pub(crate) fn forget_allows(&self) {
        let Entries { verdicts, bytes } = &mut *self.0.lock();
        let allows = verdicts.iter().filter(|(_, (verdict, _))| verdict.allows());
        for key in allows.map(|(key, _)| *key).collect::<Vec<_>>() {
            *bytes -= verdicts.pop(&key).map_or(0, |(old, _)| old.size());
        }
    }

    /// Replaces the entry under `key`. The old one is removed even if `verdict` is `None` or too
    /// large.
    pub(crate) fn store(&self, key: Key, verdict: Option<Remembered>, most_bytes: usize) {
        let Entries { verdicts, bytes } = &mut *self.0.lock();
        *bytes -= verdicts.pop(&key).map_or(0, |(old, _)| old.size());
        let Some(verdict) = verdict.filter(|verdict| verdict.size() <= most_bytes / 4) else {
            return;
        };
        *bytes += verdict.size();
        verdicts.put(key, (verdict, Instant::now()));
        while *bytes > most_bytes
            && let Some((_, (oldest, _))) = verdicts.pop_lru()
        {
            *bytes -= oldest.size();
        }
    }

    pub(crate) fn find(&self, key: &Key, within: Duration) -> Option<Remembered> {
        let entries = self.0.lock();
        let (verdict, stored) = entries.verdicts.peek(key)?;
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
            memory.store([n; 32], Some(large.into()), Memory::share(1));
        }
        memory.store([98; 32], None, Memory::share(1));
        assert!(memory.0.lock().bytes <= 4 << 20);
        let kept = || [0, 98, 99].map(|n| memory.find(&[n; 32], MINUTE).is_some());
        tokio::time::advance(MINUTE).await;
        assert_eq!(kept(), [false, false, true]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(kept(), [false; 3]);
    }
}

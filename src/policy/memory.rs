//! Keeps the webhook's recent verdicts, for `remember`.

use std::time::Duration;

use lru::LruCache;

use super::protect;
use super::sibling::Identity;
use crate::admission::Verdict;

/// For each rule that remembers. The oldest verdict goes first.
const MOST_BYTES: usize = 4 << 20;

pub(super) struct Memory {
    entries: LruCache<[u8; 32], Entry>,
    bytes: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0 }
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    verdict: Verdict,
    token_volume: Option<String>,
    stored: Duration,
}

impl Memory {
    pub(super) fn store(&mut self, identity: Identity, verdict: &Verdict, now: Duration) {
        self.forget(&identity.key);
        // A patch may have worked the name into anything, such as a hash.
        if identity.generated_name && !verdict.patch.is_empty() {
            return;
        }
        let entry =
            Entry { verdict: verdict.clone(), token_volume: identity.token_volume, stored: now };
        if entry.size() > MOST_BYTES / 4 {
            return;
        }
        self.bytes += entry.size();
        self.entries.put(identity.key, entry);
        while self.bytes > MOST_BYTES
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.bytes -= oldest.size();
        }
    }

    pub(super) fn find(
        &self,
        identity: &Identity,
        within: Duration,
        now: Duration,
    ) -> Option<Entry> {
        self.entries
            .peek(&identity.key)
            .filter(|entry| now.saturating_sub(entry.stored) <= within)
            .cloned()
    }

    fn forget(&mut self, key: &[u8; 32]) {
        if let Some(entry) = self.entries.pop(key) {
            self.bytes -= entry.size();
        }
    }
}

impl Entry {
    /// The verdict as it fits a sibling; `None` if its patch does not apply there.
    pub(super) fn fit_to(self, mut sibling: Identity) -> Option<Verdict> {
        let mut verdict = self.verdict;
        if verdict.patch.is_empty() {
            return Some(verdict);
        }
        if let (Some(theirs), Some(ours)) = (&self.token_volume, &sibling.token_volume) {
            verdict.patch = str::from_utf8(&verdict.patch).ok()?.replace(theirs, ours).into_bytes();
        }
        protect::apply(&mut sibling.object, serde_json::from_slice(&verdict.patch).ok()?)?;
        Some(verdict)
    }

    fn size(&self) -> usize {
        let Verdict { reason, message, patch, warnings, annotations, .. } = &self.verdict;
        let texts = warnings.iter().chain(annotations.keys()).chain(annotations.values());
        512 + patch.len()
            + texts.chain([reason, message]).map(|text| 48 + text.len()).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn identity(n: u8, token_volume: &str) -> Identity {
        let object = json!({"mounts": []});
        Identity {
            key: [n; 32],
            token_volume: Some(token_volume.into()),
            generated_name: false,
            object,
        }
    }

    fn patched(path: &str, value: &str) -> Verdict {
        Verdict {
            patch: json!([{"op": "add", "path": path, "value": value}]).to_string().into(),
            ..Verdict::allow()
        }
    }

    fn recall(memory: &Memory, sibling: Identity, at: u64) -> Option<Verdict> {
        memory.find(&sibling, Duration::from_secs(60), Duration::from_secs(at))?.fit_to(sibling)
    }

    #[test]
    fn a_patch_is_refitted_and_must_still_apply_in_time() {
        let mut memory = Memory::default();
        memory.store(identity(1, "volume-a"), &patched("/mounts/-", "volume-a"), Duration::ZERO);
        memory.store(identity(2, "volume-a"), &patched("/absent/-", "x"), Duration::ZERO);
        assert_eq!(
            recall(&memory, identity(1, "volume-b"), 60),
            Some(patched("/mounts/-", "volume-b"))
        );
        assert_eq!(recall(&memory, identity(1, "volume-b"), 61), None);
        assert_eq!(recall(&memory, identity(2, "volume-b"), 0), None);
    }

    #[test]
    fn the_oldest_verdicts_make_room() {
        let mut memory = Memory::default();
        for n in 0..100 {
            memory.store(identity(n, "v"), &patched("/x", &"y".repeat(100_000)), Duration::ZERO);
        }
        assert!(memory.bytes <= MOST_BYTES);
        assert!(
            recall(&memory, identity(0, "v"), 0).is_none()
                && recall(&memory, identity(99, "v"), 0).is_some()
        );
    }
}

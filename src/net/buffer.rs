//! Holds bodies in memory, all of them together within `limits.bufferBytes`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::config::Limits;

/// Larger bodies get a mapping of their own, which returns to the system when it is dropped.
/// The allocator would keep the high-water mark of a burst.
const LARGE: usize = 128 << 10;

/// Mappings kept for the next large body, which saves it the page faults.
const MOST_SPARE_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Buffers {
    used: AtomicUsize,
    spare: Mutex<Vec<MmapMut>>,
    spare_in_demand: AtomicBool,
}

/// A body as it arrives. It is charged for what has come and not for what was announced, so a
/// stalled sender holds only what it sent.
pub(crate) struct Collector {
    buffers: Arc<Buffers>,
    limits: Limits,
    expected: usize,
    charged: usize,
    store: Store,
}

enum Store {
    /// The usual body comes in one piece and is never copied.
    Whole(Bytes),
    Small(Vec<u8>),
    Large(MmapMut, usize),
}

/// There is no room for more of this body.
#[derive(Debug)]
pub(crate) struct Full;

impl Buffers {
    /// `expected` is the announced length, or 0.
    pub(crate) fn collector(self: &Arc<Self>, limits: Limits, expected: u64) -> Collector {
        let expected =
            usize::try_from(expected).ok().filter(|n| *n <= limits.buffer_bytes.0).unwrap_or(0);
        Collector {
            buffers: self.clone(),
            limits,
            expected,
            charged: 0,
            store: Store::Small(Vec::new()),
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Frees the spare mappings if none was wanted since the last call.
    pub(crate) fn trim(&self) {
        if !self.spare_in_demand.swap(false, Relaxed) {
            self.spare.lock().clear();
        }
    }

    fn take_spare(&self, size: usize) -> Option<MmapMut> {
        self.spare_in_demand.store(true, Relaxed);
        let mut spare = self.spare.lock();
        let fits = spare.iter().rposition(|map| (size..=size + size / 4).contains(&map.len()))?;
        Some(spare.remove(fits))
    }
}

impl Collector {
    pub(crate) fn push(&mut self, chunk: Bytes) -> Result<(), Full> {
        let size = self.as_ref().len() + chunk.len();
        self.charge_for(size)?;
        if size == chunk.len() && size == self.expected {
            self.store = Store::Whole(chunk);
            return Ok(());
        }
        if size == chunk.len() && self.expected >= LARGE {
            let spare = self
                .buffers
                .take_spare(self.expected)
                .filter(|map| self.charge_for(map.len()).is_ok());
            let map =
                spare.or_else(|| MmapMut::map_anon(self.expected.next_multiple_of(64 << 10)).ok());
            self.store = Store::Large(map.ok_or(Full)?, 0);
        }
        match &mut self.store {
            Store::Large(map, filled) if size <= map.len() => {
                map[*filled..size].copy_from_slice(&chunk);
                *filled = size;
            }
            Store::Small(bytes) => {
                bytes.reserve(self.expected.saturating_sub(bytes.len()));
                bytes.extend_from_slice(&chunk);
            }
            _ => self.store = Store::Small([self.as_ref(), &chunk].concat()),
        }
        Ok(())
    }

    /// The charge lasts as long as any clone of the result.
    pub(crate) fn finish(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// A body must leave room in proportion to its size, so large ones cannot crowd out small.
    fn charge_for(&mut self, size: usize) -> Result<(), Full> {
        let more = size.saturating_sub(self.charged);
        let (limit, largest) = (self.limits.buffer_bytes.0, self.limits.body_bytes.0);
        let headroom =
            size.max(self.expected).saturating_mul(64).min(limit.saturating_sub(largest) / 8);
        let grow =
            |used: usize| (more == 0 || used + more + headroom <= limit).then_some(used + more);
        self.buffers.used.fetch_update(Relaxed, Relaxed, grow).map_err(|_| Full)?;
        self.charged += more;
        Ok(())
    }
}

impl AsRef<[u8]> for Collector {
    fn as_ref(&self) -> &[u8] {
        match &self.store {
            Store::Whole(bytes) => bytes,
            Store::Small(bytes) => bytes,
            Store::Large(map, filled) => &map[..*filled],
        }
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.buffers.used.fetch_sub(self.charged, Relaxed);
        if let Store::Large(map, _) = std::mem::replace(&mut self.store, Store::Small(Vec::new())) {
            let mut spare = self.buffers.spare.lock();
            let room = MOST_SPARE_BYTES.min(self.limits.buffer_bytes.0 / 8);
            if spare.iter().map(|map| map.len()).sum::<usize>() + map.len() <= room {
                spare.push(map);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::value::Size;

    fn hold(buffers: &Arc<Buffers>, size: usize, fill: u8) -> Result<Bytes, Full> {
        let limits =
            Limits { buffer_bytes: Size(8 << 20), body_bytes: Size(1 << 20), ..Limits::default() };
        let mut collector = buffers.collector(limits, size as u64);
        vec![fill; size]
            .chunks(5000)
            .try_for_each(|chunk| collector.push(Bytes::copy_from_slice(chunk)))?;
        Ok(collector.finish())
    }

    #[test]
    fn large_bodies_leave_room_for_small_ones_and_give_all_back() {
        let buffers = &Arc::default();
        let large: Vec<Bytes> = (0..100).map_while(|_| hold(buffers, 200_000, 1).ok()).collect();
        assert!((30..=41).contains(&large.len()), "{}", large.len());
        assert_eq!(hold(buffers, 7000, 2).unwrap(), vec![2; 7000]);
        drop(large);
        assert_eq!(buffers.used(), 0);
    }

    #[test]
    fn a_reused_mapping_shows_nothing_of_its_last_body() {
        let buffers = &Arc::default();
        drop(hold(buffers, 500_000, 1));
        assert_eq!(hold(buffers, 490_000, 2).unwrap(), vec![2; 490_000]);
        assert_eq!(buffers.spare.lock().len(), 1);
    }
}

//! Holds bodies in memory, all of them together within `limits.bufferBytes`.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::peer::{Holdings, Peer};
use crate::config::Limits;

/// A body's buffer grows by this factor, up to its announced length. So a sender that stalls
/// reserves memory in proportion to what it has sent, and few bytes are copied twice.
const GROWTH: usize = 8;

/// From this size the allocator maps fresh pages, which use no memory until they are written
/// (`oversize_threshold` in `main.rs`). So such a body is allocated in full at once.
/// Growing it in steps would briefly keep the smaller buffers resident too.
const FRESH_PAGES: usize = 2 << 20;

/// What a connection's TLS and HTTP buffers hold while a body is on its way, once it is past `SMALL_START`.
const UPLOAD_BYTES: usize = 48 << 10;
const SMALL_START: usize = 4 << 10;

/// How many bodies that have found no room may be kept, each with such buffers, which are not counted.
const MAX_ROOMLESS: usize = 340;

/// A peer may hold up to this multiple of the room that is still free.
const MAX_HELD_PER_FREE: usize = 3;

#[derive(Default)]
pub(crate) struct Buffers {
    /// In all, and by peer.
    used: Mutex<(usize, Holdings<Peer>)>,
    /// How many there are, and by peer.
    roomless: Mutex<(usize, Holdings<Peer>)>,
    freed: Notify,
}

/// A part of `limits.bufferBytes`, until it is dropped.
pub(crate) struct Charge {
    buffers: Arc<Buffers>,
    peer: Peer,
    bytes: usize,
}

/// The right to wait for room, or to read a refused body to its end, until it is dropped.
pub(crate) struct Roomless<'a>(&'a Buffers, Peer);

/// A body as it arrives.
pub(crate) struct Collector {
    charge: Charge,
    limits: Limits,
    expected: usize,
    /// The part of the charge that is for the body itself.
    capacity: usize,
    store: Store,
}

enum Store {
    /// The usual body comes in one piece and is never copied.
    Whole(Bytes),
    Growing(Vec<u8>),
}

/// There is no room for more.
#[derive(Debug)]
pub(crate) struct Full;

impl Buffers {
    /// `expected` is the announced length, or 0.
    pub(crate) fn collector(
        self: &Arc<Self>,
        peer: Peer,
        limits: Limits,
        expected: u64,
    ) -> Collector {
        let expected =
            usize::try_from(expected).ok().filter(|n| *n <= limits.buffer_bytes.0).unwrap_or(0);
        let charge = Charge { buffers: self.clone(), peer, bytes: 0 };
        Collector { charge, limits, expected, capacity: 0, store: Store::Growing(Vec::new()) }
    }

    /// Counts memory that is held elsewhere.
    pub(crate) fn charge(
        self: &Arc<Self>,
        peer: Peer,
        limits: Limits,
        bytes: usize,
    ) -> Result<Charge, Full> {
        let mut charge = Charge { buffers: self.clone(), peer, bytes: 0 };
        charge.grow(bytes, bytes, limits).map(|()| charge)
    }

    pub(crate) fn roomless(&self, peer: Peer) -> Option<Roomless<'_>> {
        let (count, by_peer) = &mut *self.roomless.lock();
        if by_peer.of(peer) >= (MAX_ROOMLESS - *count) * MAX_HELD_PER_FREE {
            return None;
        }
        *count += 1;
        by_peer.add(peer, 1);
        Some(Roomless(self, peer))
    }

    pub(crate) fn used(&self) -> usize {
        self.used.lock().0
    }
}

impl Charge {
    /// Grows the charge to `to` bytes. A body must leave free headroom in proportion to its `whole`
    /// size, so that large bodies cannot crowd out small ones. All the rest of it must fit too, so
    /// that half-read bodies cannot fill the room and then wait for one another. And a peer must leave
    /// room for the others, and for the webhook's answers.
    fn grow(&mut self, to: usize, whole: usize, limits: Limits) -> Result<(), Full> {
        let (more, rest) = (to.saturating_sub(self.bytes), whole.saturating_sub(self.bytes));
        let (limit, largest) = (limits.buffer_bytes.0, limits.body_bytes.0);
        let headroom = whole.saturating_mul(64).min(limit.saturating_sub(largest) / 8);
        let (used, by_peer) = &mut *self.buffers.used.lock();
        let others = if self.peer == Peer::PROXY { 0 } else { by_peer.of(self.peer) - self.bytes };
        let share = others / MAX_HELD_PER_FREE;
        if more > 0 && *used + rest + headroom + share > limit {
            return Err(Full);
        }
        *used += more;
        by_peer.add(self.peer, more);
        self.bytes += more;
        Ok(())
    }

    fn shrink(&mut self, to: usize) {
        let less = self.bytes - to;
        if less > 0 {
            let (used, by_peer) = &mut *self.buffers.used.lock();
            (self.bytes, *used) = (to, *used - less);
            by_peer.remove(self.peer, less);
            self.buffers.freed.notify_waiters();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(0);
    }
}

impl Drop for Roomless<'_> {
    fn drop(&mut self) {
        let (count, by_peer) = &mut *self.0.roomless.lock();
        *count -= 1;
        by_peer.remove(self.1, 1);
    }
}

impl Collector {
    pub(crate) fn push(&mut self, chunk: Bytes) -> Result<(), Full> {
        let size = self.as_ref().len() + chunk.len();
        let capacity = match size {
            _ if size <= self.capacity => self.capacity,
            _ if size <= self.expected => size.saturating_mul(GROWTH).min(self.expected),
            _ => size + size / 4,
        };
        let is_upload = size != self.expected && self.charge.peer != Peer::PROXY;
        let upload = if is_upload { UPLOAD_BYTES.min(self.limits.buffer_bytes.0 / 512) } else { 0 };
        let charged = capacity + if size > SMALL_START { upload } else { 0 };
        if charged > self.charge.bytes {
            self.charge.grow(charged, capacity.max(self.expected) + upload, self.limits)?;
        }
        self.capacity = capacity;
        match &mut self.store {
            _ if size == chunk.len() && size == self.expected => self.store = Store::Whole(chunk),
            Store::Growing(bytes) => {
                let at_once = if self.expected >= FRESH_PAGES { self.expected } else { 0 };
                bytes.reserve_exact(capacity.max(at_once) - bytes.len());
                bytes.extend_from_slice(&chunk);
            }
            Store::Whole(start) => self.store = Store::Growing([&start[..], &chunk].concat()),
        }
        Ok(())
    }

    /// Pushes `chunk` once there is room for it, unless too many others are waiting. A body of
    /// unknown length does not wait, since it might hold the room that the others wait for.
    pub(crate) async fn push_by(&mut self, chunk: &Bytes, by: Instant) -> Result<(), Full> {
        let buffers = self.charge.buffers.clone();
        let (Some(_roomless), 1..) = (buffers.roomless(self.charge.peer), self.expected) else {
            return Err(Full);
        };
        while let (freed, Err(Full)) = (buffers.freed.notified(), self.push(chunk.clone())) {
            timeout_at(by, freed).await.map_err(|_| Full)?;
        }
        Ok(())
    }

    /// The charge lasts as long as any clone of the result.
    pub(crate) fn finish(mut self) -> Bytes {
        self.charge.shrink(self.capacity);
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Collector {
    fn as_ref(&self) -> &[u8] {
        match &self.store {
            Store::Whole(bytes) => bytes,
            Store::Growing(bytes) => bytes,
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
        let mut collector = buffers.collector(Peer::for_test(fill), limits, size as u64);
        vec![fill; size]
            .chunks(5000)
            .try_for_each(|chunk| collector.push(Bytes::copy_from_slice(chunk)))?;
        Ok(collector.finish())
    }

    #[test]
    fn large_bodies_leave_room_for_small_ones_and_give_all_back() {
        let buffers = &Arc::default();
        let large: Vec<Bytes> = (0..100).map_while(|_| hold(buffers, 200_000, 1).ok()).collect();
        assert!((25..=33).contains(&large.len()), "{}", large.len());
        assert_eq!(hold(buffers, 7000, 2).unwrap(), vec![2; 7000]);
        drop(large);
        assert_eq!(buffers.used(), 0);
    }

    #[test]
    fn one_peer_leaves_room_for_the_largest_body_of_another() {
        let buffers = &Arc::default();
        let small: Vec<Bytes> = (0..9999).map_while(|_| hold(buffers, 1000, 1).ok()).collect();
        assert!(small.len() < 9999 && hold(buffers, 1 << 20, 2).is_ok());
    }

    #[test]
    fn a_sender_that_stalls_is_not_given_what_it_announced() {
        let buffers = Arc::<Buffers>::default();
        let mut collector = buffers.collector(Peer::PROXY, Limits::default(), 30_000_000);
        collector.push(vec![0; 100].into()).unwrap();
        assert_eq!(buffers.used(), 800);
    }
}

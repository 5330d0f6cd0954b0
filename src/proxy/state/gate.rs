//! Shares the webhook's capacity fairly among rules.
//!
//! A freed slot goes to the waiting rule with the fewest calls in flight. That alone is too late
//! when one rule's calls all hang, so the last slots are kept for rules that hold few.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Default)]
pub(crate) struct Gate(Mutex<State>);

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Capacity {
    slots: usize,
    /// The last slots, open only to a rule that holds fewer than this many.
    reserved: usize,
}

pub(crate) enum Entry {
    Now(Permit),
    Later(oneshot::Receiver<Permit>),
    Never,
}

/// One slot, until it is dropped.
pub(crate) struct Permit {
    gate: Arc<Gate>,
    share: u64,
}

#[derive(Default)]
struct State {
    capacity: Capacity,
    in_flight: usize,
    /// Only the shares in use.
    shares: Vec<Share>,
}

/// One rule's calls.
struct Share {
    id: u64,
    in_flight: usize,
    queue: VecDeque<oneshot::Sender<Permit>>,
}

impl Capacity {
    /// Without rules there is one share, and nobody to reserve for.
    pub(crate) fn new(slots: usize, shared: bool) -> Self {
        Self { slots, reserved: if shared { slots.div_ceil(8) } else { 0 } }
    }

    fn admits(self, in_flight: usize, of_share: usize) -> bool {
        in_flight + self.reserved < self.slots
            || (in_flight < self.slots && of_share < self.reserved)
    }

    /// For each share, so that a flood fills only its own queue.
    fn longest_queue(self) -> usize {
        (4 * self.slots).max(32)
    }
}

impl Gate {
    pub(crate) fn enter(self: &Arc<Self>, id: u64, capacity: Capacity) -> Entry {
        let mut state = self.0.lock();
        state.capacity = capacity;
        let State { in_flight, shares, .. } = &mut *state;
        let index = shares.iter().position(|share| share.id == id).unwrap_or_else(|| {
            shares.push(Share { id, in_flight: 0, queue: VecDeque::new() });
            shares.len() - 1
        });
        let share = &mut shares[index];
        if share.queue.is_empty() && capacity.admits(*in_flight, share.in_flight) {
            share.in_flight += 1;
            *in_flight += 1;
            return Entry::Now(Permit { gate: self.clone(), share: id });
        }
        if share.queue.len() >= capacity.longest_queue() {
            share.queue.retain(|waiter| !waiter.is_closed());
        }
        let (waiter, turn) = oneshot::channel();
        let has_room = share.queue.len() < capacity.longest_queue();
        if has_room {
            share.queue.push_back(waiter);
        }
        // A reload may have raised the capacity.
        self.hand_out(state);
        if has_room { Entry::Later(turn) } else { Entry::Never }
    }

    /// Calls in flight, and calls waiting.
    pub(crate) fn load(&self) -> (usize, usize) {
        let state = self.0.lock();
        let waiting =
            state.shares.iter().flat_map(|share| &share.queue).filter(|waiter| !waiter.is_closed());
        (state.in_flight, waiting.count())
    }

    fn hand_out(self: &Arc<Self>, mut state: parking_lot::MutexGuard<'_, State>) {
        let State { capacity, in_flight, shares } = &mut *state;
        let mut granted = Vec::new();
        while let Some(index) = (0..shares.len())
            .filter(|i| !shares[*i].queue.is_empty())
            .min_by_key(|i| shares[*i].in_flight)
            && capacity.admits(*in_flight, shares[index].in_flight)
        {
            let share = &mut shares[index];
            if let Some(waiter) = share.queue.pop_front().filter(|waiter| !waiter.is_closed()) {
                share.in_flight += 1;
                *in_flight += 1;
                granted.push((waiter, Permit { gate: self.clone(), share: share.id }));
                // To the back, so that rules with equal shares take turns.
                shares[index..].rotate_left(1);
            }
        }
        shares.retain(|share| share.in_flight > 0 || !share.queue.is_empty());
        // A permit whose waiter has just left is dropped here, and that takes the lock.
        drop(state);
        for (waiter, permit) in granted {
            let _ = waiter.send(permit);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.gate.0.lock();
        state.in_flight -= 1;
        if let Some(share) = state.shares.iter_mut().find(|share| share.id == self.share) {
            share.in_flight -= 1;
        }
        self.gate.hand_out(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_fills_only_its_own_share_and_queue() {
        let gate = Arc::<Gate>::default();
        let enter = |share| gate.enter(share, Capacity::new(16, true));
        let mut flood: Vec<Entry> = (0..100).map(|_| enter(1)).collect();
        assert_eq!(gate.load(), (14, 64));
        assert!(matches!(flood[99], Entry::Never));

        let others = [enter(2), enter(2)];
        assert!(matches!(others, [Entry::Now(_), Entry::Now(_)]));
        let Entry::Later(mut third) = enter(3) else { panic!("all 16 slots are taken") };
        drop(flood.remove(0));
        assert!(third.try_recv().is_ok(), "a freed slot skips the flood's queue");

        drop((flood, others));
        assert_eq!(gate.load(), (0, 0));
        assert!(gate.0.lock().shares.is_empty());
    }
}

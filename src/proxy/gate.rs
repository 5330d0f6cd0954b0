//! Shares the webhook's capacity fairly among rules.
//!
//! A freed slot goes to the waiting rule with the fewest calls in flight. That alone is too late
//! when one rule's calls all hang, so the last slots are kept for rules that hold few.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Default)]
pub(crate) struct Gate(Mutex<State>);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Capacity {
    slots: usize,
    /// The last slots, open only to a lane that holds fewer than this many.
    reserved: usize,
}

pub(super) enum Entry {
    Now(Permit),
    Later(oneshot::Receiver<Permit>),
    Never,
}

/// One slot, until it is dropped.
pub(super) struct Permit {
    gate: &'static Gate,
    lane: u64,
}

#[derive(Default)]
struct State {
    capacity: Capacity,
    in_flight: usize,
    /// Only the lanes in use.
    lanes: Vec<Lane>,
}

struct Lane {
    id: u64,
    in_flight: usize,
    queue: VecDeque<oneshot::Sender<Permit>>,
}

impl Capacity {
    /// Without rules there is one lane, and nobody to reserve for.
    pub(super) fn new(slots: usize, shared: bool) -> Self {
        Self { slots, reserved: if shared { slots.div_ceil(8) } else { 0 } }
    }

    fn admits(self, in_flight: usize, of_lane: usize) -> bool {
        in_flight + self.reserved < self.slots
            || (in_flight < self.slots && of_lane < self.reserved)
    }

    /// For each lane, so that a flood fills only its own queue.
    fn longest_queue(self) -> usize {
        (4 * self.slots).max(32)
    }
}

impl Gate {
    pub(super) fn enter(&'static self, id: u64, capacity: Capacity) -> Entry {
        let mut state = self.0.lock();
        state.capacity = capacity;
        let State { in_flight, lanes, .. } = &mut *state;
        let index = lanes.iter().position(|lane| lane.id == id).unwrap_or_else(|| {
            lanes.push(Lane { id, in_flight: 0, queue: VecDeque::new() });
            lanes.len() - 1
        });
        let lane = &mut lanes[index];
        if lane.queue.is_empty() && capacity.admits(*in_flight, lane.in_flight) {
            lane.in_flight += 1;
            *in_flight += 1;
            return Entry::Now(Permit { gate: self, lane: id });
        }
        if lane.queue.len() >= capacity.longest_queue() {
            lane.queue.retain(|waiter| !waiter.is_closed());
        }
        let (waiter, turn) = oneshot::channel();
        let has_room = lane.queue.len() < capacity.longest_queue();
        if has_room {
            lane.queue.push_back(waiter);
        }
        // A reload may have raised the capacity.
        self.hand_out(state);
        if has_room { Entry::Later(turn) } else { Entry::Never }
    }

    /// Calls in flight, and calls waiting.
    pub(crate) fn load(&self) -> (usize, usize) {
        let state = self.0.lock();
        let waiting =
            state.lanes.iter().flat_map(|lane| &lane.queue).filter(|waiter| !waiter.is_closed());
        (state.in_flight, waiting.count())
    }

    fn hand_out(&'static self, mut state: parking_lot::MutexGuard<'_, State>) {
        let State { capacity, in_flight, lanes } = &mut *state;
        let mut granted = Vec::new();
        while let Some(index) = (0..lanes.len())
            .filter(|i| !lanes[*i].queue.is_empty())
            .min_by_key(|i| lanes[*i].in_flight)
            && capacity.admits(*in_flight, lanes[index].in_flight)
        {
            let lane = &mut lanes[index];
            if let Some(waiter) = lane.queue.pop_front().filter(|waiter| !waiter.is_closed()) {
                lane.in_flight += 1;
                *in_flight += 1;
                granted.push((waiter, Permit { gate: self, lane: lane.id }));
                // To the back, so that lanes with equal shares take turns.
                lanes[index..].rotate_left(1);
            }
        }
        lanes.retain(|lane| lane.in_flight > 0 || !lane.queue.is_empty());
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
        if let Some(lane) = state.lanes.iter_mut().find(|lane| lane.id == self.lane) {
            lane.in_flight -= 1;
        }
        self.gate.hand_out(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_fills_only_its_own_share_and_queue() {
        let gate: &Gate = Box::leak(Box::default());
        let enter = |lane| gate.enter(lane, Capacity::new(16, true));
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
        assert!(gate.0.lock().lanes.is_empty());
    }
}

//! Shares the webhook's capacity, and the room to wait for it, fairly among rules.
//!
//! A freed slot goes to the waiting rule with the fewest calls in flight. That alone is too late
//! when one rule's calls all hang, so no rule may take the last of anything: slots, connections or
//! memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// About what a waiting call's connection and state take.
pub(crate) const WAITING_BYTES: usize = 32 << 10;

/// A rule may hold up to this multiple of the connections, and of the memory, that are still free.
const MAX_HELD_PER_FREE: usize = 3;
/// A rule may queue this many calls whatever the connection limit, since HTTP/2 needs only one.
const MIN_QUEUE_LIMIT: usize = 32;

#[derive(Default)]
pub(crate) struct Gate(Mutex<State>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub(crate) slots: usize,
    pub(crate) connections: usize,
    /// What is left of `limits.bufferBytes`.
    pub(crate) free_bytes: usize,
    /// False without rules: all calls are then in one share, so nothing needs to be reserved.
    pub(crate) is_shared: bool,
}

/// A call that asks for a slot.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) share: u64,
    pub(crate) bytes: usize,
    /// The call may skip the queue and take a reserved slot.
    pub(crate) is_urgent: bool,
}

/// A slot or a place in the queue, until it is dropped.
pub(crate) struct Place {
    gate: Arc<Gate>,
    claim: Claim,
    number: u64,
    /// Set if the call has to wait. It resolves when the call gets a slot.
    pub(crate) turn: Option<oneshot::Receiver<()>>,
    /// Set if the call timed out at the webhook. Its slot then goes to the newest waiter, because
    /// the oldest has too little time left to use it.
    pub(crate) ran_out: bool,
}

#[derive(Default)]
struct State {
    capacity: Capacity,
    in_flight: usize,
    waiting: usize,
    next_number: u64,
    /// Only the shares in use.
    shares: Vec<Share>,
}

/// One rule's calls.
#[derive(Default)]
struct Share {
    id: u64,
    in_flight: usize,
    bytes: usize,
    queue: BTreeMap<u64, oneshot::Sender<()>>,
    /// The last call that found no slot although the rule held many. A rule that holds few is kept
    /// waiting by the others.
    flooded_at: Option<u64>,
}

impl Capacity {
    fn reserved(self) -> usize {
        if self.is_shared { self.slots.div_ceil(8) } else { 0 }
    }

    /// Whether a rule with `of_share` calls in flight may take a slot. It may take a reserved slot
    /// only if it holds fewer slots than are free.
    fn admits(self, in_flight: usize, of_share: usize) -> bool {
        self.slots.saturating_sub(in_flight) > self.reserved().min(of_share)
    }
}

impl Gate {
    /// `None` if the rule holds its whole share already.
    pub(crate) fn enter(self: &Arc<Self>, mut claim: Claim, capacity: Capacity) -> Option<Place> {
        let state = &mut *self.0.lock();
        state.capacity = capacity;
        // A reload may have raised the capacity.
        state.hand_out(false);
        let State { in_flight, waiting, next_number, shares, .. } = state;
        let index = shares.iter().position(|share| share.id == claim.share).unwrap_or_else(|| {
            shares.push(Share { id: claim.share, ..Share::default() });
            shares.len() - 1
        });
        let share = &mut shares[index];
        let has_room = |held: usize, free: usize| {
            !capacity.is_shared || held <= free.saturating_mul(MAX_HELD_PER_FREE)
        };
        let has_memory = has_room(share.bytes, capacity.free_bytes);
        let free_connections = capacity.connections.saturating_sub(*in_flight + *waiting + 1);

        let number = *next_number;
        *next_number += 1;
        let has_slot =
            has_memory && share.queue.is_empty() && capacity.admits(*in_flight, share.in_flight);
        if !has_slot && share.in_flight > capacity.reserved() {
            share.flooded_at = Some(number);
        }

        let mut turn = None;
        if has_slot || (claim.is_urgent && capacity.admits(*in_flight, capacity.reserved() / 4)) {
            share.in_flight += 1;
            *in_flight += 1;
        } else if has_memory
            && (share.queue.len() < MIN_QUEUE_LIMIT
                || has_room(share.in_flight + share.queue.len(), free_connections))
        {
            let (waiter, receiver) = oneshot::channel();
            share.queue.insert(number, waiter);
            *waiting += 1;
            claim.bytes += WAITING_BYTES;
            turn = Some(receiver);
        } else {
            return None;
        }
        share.bytes += claim.bytes;
        Some(Place { gate: self.clone(), claim, number, turn, ran_out: false })
    }

    /// Calls in flight, and calls waiting.
    pub(crate) fn load(&self) -> (usize, usize) {
        let state = self.0.lock();
        (state.in_flight, state.waiting)
    }
}

impl State {
    fn hand_out(&mut self, to_newest: bool) {
        let Self { capacity, in_flight, waiting, shares, .. } = self;
        while *waiting > 0
            && let Some(index) = (0..shares.len())
                .filter(|i| !shares[*i].queue.is_empty())
                .min_by_key(|i| shares[*i].in_flight)
            && capacity.admits(*in_flight, shares[index].in_flight)
        {
            let share = &mut shares[index];
            let next = if to_newest { share.queue.pop_last() } else { share.queue.pop_first() };
            // If the waiter has just gone, dropping its `Place` frees the slot again.
            let _ = next.map(|(_, waiter)| waiter.send(()));
            share.in_flight += 1;
            (*in_flight, *waiting) = (*in_flight + 1, *waiting - 1);
            // To the back, so that rules with equal shares take turns.
            shares[index..].rotate_left(1);
        }
        shares.retain(|share| share.in_flight > 0 || !share.queue.is_empty());
    }
}

impl Place {
    /// Whether the rule has had more calls than it has slots for, since this one came.
    pub(crate) fn is_in_a_flood(&self) -> bool {
        let state = self.gate.0.lock();
        state
            .shares
            .iter()
            .any(|it| it.id == self.claim.share && it.flooded_at >= Some(self.number))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let state = &mut *self.gate.0.lock();
        let Some(share) = state.shares.iter_mut().find(|it| it.id == self.claim.share) else {
            return;
        };
        share.bytes -= self.claim.bytes;
        if share.queue.remove(&self.number).is_some() {
            state.waiting -= 1;
        } else {
            share.in_flight -= 1;
            state.in_flight -= 1;
        }
        state.hand_out(self.ran_out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: Capacity =
        Capacity { slots: 32, connections: 400, free_bytes: 1 << 30, is_shared: true };

    fn claim(share: u64) -> Claim {
        Claim { share, bytes: 1000, is_urgent: false }
    }

    fn has_slot(place: &mut Place) -> bool {
        place.turn.take_if(|turn| turn.try_recv().is_ok());
        place.turn.is_none()
    }

    #[test]
    fn a_flood_leaves_slots_and_connections_to_each_further_rule() {
        let gate = Arc::<Gate>::default();
        let flood = |share| -> Vec<Place> {
            (0..1000).map_while(|_| gate.enter(claim(share), CAPACITY)).collect()
        };
        let mut floods = [1, 2, 3].map(flood);
        let held = floods
            .each_mut()
            .map(|places| (places.iter_mut().map(has_slot).filter(|it| *it).count(), places.len()));
        assert_eq!(held, [(28, 300), (2, 75), (1, 33)]);

        let mut others = [4, 5].map(|share| gate.enter(claim(share), CAPACITY).unwrap());
        assert_eq!(others.each_mut().map(has_slot), [true, false]);
        drop(floods[0].remove(0));
        assert!(has_slot(&mut others[1]), "a freed slot skips the flood's queue");

        drop((floods, others));
        assert_eq!(gate.load(), (0, 0));
        assert!(gate.0.lock().shares.is_empty());
    }

    #[test]
    fn a_flood_is_its_own_rules_and_is_remembered_by_the_calls_that_were_in_it() {
        let gate = Arc::<Gate>::default();
        let enter = |share, count| -> Vec<Place> {
            (0..count).map(|_| gate.enter(claim(share), CAPACITY).unwrap()).collect()
        };
        let mut flood = enter(1, 28);
        assert!(!flood[0].is_in_a_flood());
        flood.extend(enter(1, 1));
        let mut bystanders = enter(2, 4);
        assert!(!has_slot(&mut bystanders[3]) && !bystanders[0].is_in_a_flood());
        flood.truncate(1);
        assert!(flood[0].is_in_a_flood() && !enter(1, 1)[0].is_in_a_flood());
    }

    #[test]
    fn large_reviews_leave_memory_to_other_rules() {
        let (gate, capacity) = (Arc::<Gate>::default(), Capacity { free_bytes: 1000, ..CAPACITY });
        let held: Vec<Place> = (0..20).map_while(|_| gate.enter(claim(1), capacity)).collect();
        assert!(held.len() == 4 && gate.enter(claim(2), capacity).is_some());
    }

    #[test]
    fn the_oldest_goes_next_unless_the_last_call_ran_out_of_time() {
        let (gate, capacity) = (Arc::<Gate>::default(), Capacity { slots: 1, ..CAPACITY });
        let [first, mut oldest, mut middle, mut newest] =
            [1; 4].map(|share| gate.enter(claim(share), capacity).unwrap());
        drop(first);
        assert!(has_slot(&mut oldest));
        oldest.ran_out = true;
        drop(oldest);
        assert_eq!([&mut middle, &mut newest].map(has_slot), [false, true]);
    }
}

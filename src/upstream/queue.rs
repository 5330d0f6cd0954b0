//! Shares one replica's capacity fairly among rules.
//!
//! A freed slot goes to the waiting rule with the fewest calls in flight. That alone is too late
//! when one rule's calls all hang, so no rule may take the last slots, and each may always have one.
//! Peers share it in the same way, however many rules and paths each of them uses.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::clock::{Clock, Time};
use super::limit::{CallEnd, Limit, Ticket};
use crate::net::peer::{Holdings, Peer};

#[derive(Default)]
pub(super) struct Queue(Mutex<QueueState>);

/// A call that asks for a slot.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    /// The calls of one rule have the same.
    pub(crate) share: u64,
    pub(crate) peer: Peer,
    /// `upstream.maxInFlight`.
    pub(crate) ceiling: usize,
    /// Without rules there is nothing to keep slots for, and no harm in a webhook that looks hung.
    pub(crate) has_rules: bool,
    /// False for what is no review, since no rule answers for that, and under a rule that does not
    /// confirm, where waiting for the limit would itself bring the rule's action.
    pub(crate) is_limited: bool,
    /// The most calls that can wait, since each holds a connection.
    pub(crate) connections: usize,
}

/// A slot or a place in the queue, until it is dropped.
pub(super) struct QueueGuard<'a> {
    queue: &'a Queue,
    clock: &'a Clock,
    share: ShareId,
    /// A slot's ticket, or else the call's number in the queue and what will bring its ticket.
    turn: Result<Ticket, (u64, oneshot::Receiver<Ticket>)>,
    pub(super) ending: CallEnd,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Load {
    pub(crate) in_flight: usize,
    pub(crate) waiting: usize,
}

#[derive(Default)]
struct QueueState {
    load: Load,
    /// The calls in flight.
    by_peer: Holdings<Peer>,
    ceiling: usize,
    reserved: usize,
    limit: Limit,
    next_number: u64,
    /// Only the shares in use, or with a claim on what the limit has earned.
    shares: Vec<Share>,
}

/// The rule's, the path's and the peer.
type ShareId = (u64, usize, Peer);

/// One peer's calls under one rule on one path.
#[derive(Default)]
struct Share {
    id: ShareId,
    is_limited: bool,
    in_flight: usize,
    /// The most that it has had in flight at the start of a call that got a verdict.
    proved: usize,
    /// Oldest first, each with the time at which its caller leaves.
    waiting: BTreeMap<u64, (Time, oneshot::Sender<Ticket>)>,
}

impl Queue {
    pub(super) fn enter<'a>(
        &'a self,
        claim: Claim,
        path: usize,
        leaves: Instant,
        clock: &'a Clock,
    ) -> QueueGuard<'a> {
        let id = (claim.share, path, claim.peer);
        let (now, state) = (clock.now(), &mut *self.0.lock());
        state.ceiling = claim.ceiling;
        state.reserved = if claim.has_rules { claim.ceiling.div_ceil(8) } else { 0 };
        // A reload may have made room.
        state.hand_out(now);
        let index = state.shares.iter().position(|it| it.id == id).unwrap_or_else(|| {
            state.shares.push(Share { id, ..Share::default() });
            state.shares.len() - 1
        });
        state.shares[index].is_limited = claim.has_rules && claim.is_limited;
        let turn =
            if state.admits(&state.shares[index], now) && state.shares[index].waiting.is_empty() {
                Ok(state.begin(index, now))
            } else {
                let (sender, receiver) = oneshot::channel();
                let leaves = now + leaves.saturating_duration_since(Instant::now());
                (state.next_number, state.load.waiting) =
                    (state.next_number + 1, state.load.waiting + 1);
                state.shares[index].waiting.insert(state.next_number, (leaves, sender));
                Err((state.next_number, receiver))
            };
        QueueGuard { queue: self, clock, share: id, turn, ending: CallEnd::Failed }
    }

    pub(super) fn load(&self) -> Load {
        self.0.lock().load
    }

    /// How long a healthy replica could now take over a probe that takes `unloaded` when it is idle,
    /// and whether calls wait for a limit that only a probe can lift.
    pub(super) fn pressure(&self, unloaded: Duration, now: Time) -> (Duration, bool) {
        let state = &mut *self.0.lock();
        // Room for one comes with time alone.
        state.hand_out(now);
        let is_held_back = |share: &Share| !share.waiting.is_empty() && state.has_slot(share);
        let wants_room =
            state.limit.is_stalled(unloaded, now) && state.shares.iter().any(is_held_back);
        (state.limit.worst_latency(unloaded, now), wants_room)
    }

    /// For a probe, which passes the queue.
    pub(super) fn ticket(&self, now: Time) -> Ticket {
        self.0.lock().limit.ticket(now)
    }

    pub(super) fn probed(&self, ticket: Ticket, is_prompt: bool, now: Time) {
        let state = &mut *self.0.lock();
        state.limit.probed(ticket, is_prompt);
        state.hand_out(now);
    }
}

impl QueueState {
    /// A rule may take one of the last eighth of the slots only if it holds fewer than are free, and a
    /// peer likewise one of the last few.
    fn has_slot(&self, share: &Share) -> bool {
        let for_peers = (self.ceiling / 64).min(self.by_peer.of(share.id.2));
        self.ceiling.saturating_sub(self.load.in_flight)
            > self.reserved.min(share.in_flight).max(for_peers)
    }

    fn admits(&self, share: &Share, now: Time) -> bool {
        let is_first = share.in_flight == 0 && self.limit.has_room_for_one(now);
        let has_room = self.limit.has_room_for(share.in_flight, share.proved);
        self.has_slot(share) && (!share.is_limited || is_first || has_room)
    }

    fn begin(&mut self, share: usize, now: Time) -> Ticket {
        self.shares[share].in_flight += 1;
        self.load.in_flight += 1;
        self.by_peer.add(self.shares[share].id.2, 1);
        let mut ticket = self.limit.begin(now);
        ticket.of_its_share = self.shares[share].in_flight;
        ticket
    }

    fn hand_out(&mut self, now: Time) {
        while self.load.waiting > 0
            && let Some((index, _)) = (self.shares.iter().enumerate())
                .filter(|(_, share)| !share.waiting.is_empty() && self.admits(share, now))
                .min_by_key(|(_, share)| (self.by_peer.of(share.id.2), share.in_flight))
        {
            // The oldest that can still be answered in time. In a long overload, strict order would
            // spend every slot on a caller who is about to leave.
            let (waiting, needed) = (&mut self.shares[index].waiting, self.limit.latency * 3 / 2);
            let next = waiting.iter().find(|(_, (leaves, _))| *leaves > now + needed);
            let next = next.or(waiting.last_key_value()).map(|(number, _)| *number);
            if let Some((_, waiter)) = next.and_then(|number| waiting.remove(&number)) {
                self.load.waiting -= 1;
                // Its `QueueGuard` keeps the receiver for as long as it is in the queue.
                let _ = waiter.send(self.begin(index, now));
            }
            // To the back, so that rules with equal shares take turns.
            self.shares[index..].rotate_left(1);
        }
        let has_earned = self.limit.has_earned();
        self.shares.retain(|share| {
            share.in_flight > 0 || !share.waiting.is_empty() || (has_earned && share.proved > 1)
        });
    }
}

impl QueueGuard<'_> {
    pub(super) fn has_slot(&self) -> bool {
        self.turn.is_ok()
    }

    pub(super) async fn turn(&mut self) {
        if let Err((_, receiver)) = &mut self.turn
            && let Ok(ticket) = receiver.await
        {
            self.turn = Ok(ticket);
        }
    }
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let (now, state) = (self.clock.now(), &mut *self.queue.0.lock());
        let Some(share) = state.shares.iter_mut().find(|it| it.id == self.share) else { return };
        let turn = match &mut self.turn {
            Ok(ticket) => Ok(*ticket),
            Err((number, receiver)) => receiver.try_recv().map_err(|_| *number),
        };
        match turn {
            Ok(ticket) => {
                (share.in_flight, state.load.in_flight) =
                    (share.in_flight - 1, state.load.in_flight - 1);
                state.by_peer.remove(self.share.2, 1);
                if matches!(self.ending, CallEnd::Verdict { .. }) {
                    share.proved = share.proved.max(ticket.of_its_share);
                }
                state.limit.end(ticket, self.ending, now, state.ceiling);
            }
            Err(number) => {
                state.load.waiting -= usize::from(share.waiting.remove(&number).is_some())
            }
        }
        state.hand_out(now);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn stuck_calls_give_way_to_a_prompt_probe_and_leave_slots_to_each_further_rule() {
        let (queue, clock) = (Queue::default(), Clock::new());
        let claim = |share| Claim {
            share,
            peer: Peer::PROXY,
            ceiling: 32,
            has_rules: true,
            is_limited: true,
            connections: 400,
        };
        let flood = |share| {
            Vec::from_iter((0..40).map(|_| {
                queue.enter(claim(share), 0, Instant::now() + Duration::from_secs(60), &clock)
            }))
        };
        let slots = |places: &mut Vec<QueueGuard>| {
            places.iter_mut().filter_map(|place| place.turn().now_or_never()).count()
        };
        let wants_room = || queue.pressure(Duration::ZERO, Duration::from_secs(60)).1;
        let mut first = flood(1);
        assert_eq!((slots(&mut first), wants_room()), (8, true));
        (0..9).for_each(|_| queue.probed(queue.ticket(clock.now()), true, clock.now()));
        assert_eq!((slots(&mut first), wants_room()), (28, false));

        let mut others = [2, 3, 4, 5].map(flood);
        assert_eq!(others.each_mut().map(slots), [2, 1, 1, 0]);
        drop(first.remove(0));
        assert_eq!(slots(&mut others[3]), 1, "a freed slot skips the flood's queue");
        drop((first, others));
        assert!(
            queue.0.lock().shares.is_empty() && queue.load().in_flight + queue.load().waiting == 0
        );
    }
}

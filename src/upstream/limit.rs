//! How many calls one replica is given at once. Pure: it takes results and the time.
//!
//! A CPU-bound webhook that gets hundreds of reviews at once finishes none for seconds, and looks
//! hung. So the limit starts low, and is set anew after each *round*, which is as many verdicts as
//! the limit. It grows fast while their latency stays flat, and halves when that rises.

use std::time::Duration;

use super::clock::{Time, spans_stall};

const FLOOR: usize = 8;
/// A latency that is low whatever it was before.
const QUICK: Duration = Duration::from_millis(100);
/// A latency up to this multiple of the unloaded one is flat.
const FLAT: f64 = 1.4;
/// An unused limit is kept for this many unloaded latencies, or for a second. It says little about a later
/// burst, but a slow webhook takes long to earn it again.
const KEPT_FOR: u32 = 40;
const KEPT_AT_LEAST: Duration = Duration::from_secs(1);
/// It never grows so far that, if the replica had no more room, a call would take longer than this.
const LONGEST_RISKED: Duration = Duration::from_millis(4500);
/// A busy round says what to expect of the replica for this long.
const BUSY_FOR: Duration = Duration::from_secs(10);
/// A sidecar and two standbys each have a limit, and none sees the others' calls.
const PROXIES: u32 = 3;

#[derive(Default)]
pub(super) struct Limit {
    /// Above the floor.
    earned: usize,
    kept_until: Time,
    in_flight: usize,
    /// The calls in flight that began in this round, and in the one before. Any that have outlasted
    /// a whole round, or a prompt probe, are stuck and take no room.
    counted: [usize; 2],
    /// Counts the prompt probes.
    epoch: u64,
    /// A webhook may go on working when its caller has left. So an abandoned call takes room until
    /// a later call is answered. Both are running totals.
    abandoned: usize,
    overtaken: usize,
    round: Round,
    /// When a call last got a verdict, or began with no other counted.
    moved_at: Time,
    began_at: Time,
    /// The latency of the latest verdict, and the mean of the latest round at the floor.
    pub(super) latency: Duration,
    floor_latency: Duration,
    /// When the latest round with many calls in flight ended, and its mean latency.
    busy: Option<(Time, Duration)>,
}

#[derive(Default)]
struct Round {
    number: u64,
    start: Time,
    /// The verdicts on calls that began in this round, and the sum of their latencies.
    verdicts: u32,
    latencies: Duration,
    /// The time within this round of every call that got a verdict in it.
    worked: Duration,
    /// Its latest probe was prompt, so its calls are slow by themselves and not for lack of room.
    had_room: bool,
}

/// The limit's state when a call or a probe began.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    at: Time,
    epoch: u64,
    round: u64,
    abandoned: usize,
    /// How many calls of its rule and path were then in flight.
    pub(super) of_its_share: usize,
}

#[derive(Clone, Copy)]
pub(super) enum CallEnd {
    /// `unloaded` is the latency of the probe's trial.
    Verdict {
        took: Duration,
        unloaded: Duration,
    },
    Failed,
    Abandoned,
}

impl Limit {
    /// The calls that the webhook may be working on.
    fn load(&self) -> usize {
        self.counted[0] + self.counted[1] + self.abandoned - self.overtaken
    }

    /// How long a healthy replica could take over one more call. It may have one core, and calls as
    /// costly as the probe, which takes `unloaded`. And if it is busy, every limit may have just grown.
    pub(super) fn worst_latency(&self, unloaded: Duration, now: Time) -> Duration {
        let on_one_core = unloaded * PROXIES * self.load().clamp(1, FLOOR) as u32;
        let round =
            self.busy.filter(|(at, _)| now < *at + BUSY_FOR).map(|(_, latency)| latency * 8);
        let is_busy = self.load() >= FLOOR / 2 && now < self.moved_at + self.latency * 4;
        on_one_core.max(round.max(is_busy.then(|| self.latency * 4)).unwrap_or_default())
    }

    /// Whether verdicts have stopped, so that only a probe can show if there is room.
    pub(super) fn is_stalled(&self, unloaded: Duration, now: Time) -> bool {
        now >= self.moved_at + QUICK / 2 + unloaded
    }

    fn has_room(&self) -> bool {
        self.load() < FLOOR + self.earned
    }

    /// What cheap reviews have earned says nothing of costly ones. So those of each rule and path
    /// grow into it by rounds of their own, from what they have `proved`.
    pub(super) fn has_room_for(&self, in_flight: usize, proved: usize) -> bool {
        self.load() < FLOOR || (self.has_room() && in_flight < FLOOR + 3 * proved)
    }

    pub(super) fn has_earned(&self) -> bool {
        self.earned > 0
    }

    /// Whether a rule with nothing in flight may have one call, though there is no room. Callers who
    /// keep leaving must not pile up work that way.
    pub(super) fn has_room_for_one(&self, now: Time) -> bool {
        self.abandoned - self.overtaken < FLOOR / 2 || now >= self.began_at + KEPT_AT_LEAST
    }

    pub(super) fn ticket(&self, at: Time) -> Ticket {
        Ticket {
            at,
            epoch: self.epoch,
            round: self.round.number,
            abandoned: self.abandoned,
            of_its_share: 0,
        }
    }

    pub(super) fn begin(&mut self, now: Time) -> Ticket {
        if self.load() < FLOOR && now > self.kept_until {
            self.earned = 0;
        }
        self.began_at = now;
        if self.in_flight == 0 {
            self.next_round(now);
        }
        if self.counted == [0; 2] {
            self.moved_at = now;
        }
        (self.in_flight, self.counted[0]) = (self.in_flight + 1, self.counted[0] + 1);
        self.ticket(now)
    }

    pub(super) fn end(&mut self, ticket: Ticket, ending: CallEnd, now: Time, ceiling: usize) {
        self.in_flight -= 1;
        let age = (self.round.number - ticket.round) as usize;
        if ticket.epoch == self.epoch
            && let Some(counted) = self.counted.get_mut(age)
        {
            *counted -= 1;
            self.abandoned += usize::from(matches!(ending, CallEnd::Abandoned));
        }
        let CallEnd::Verdict { took, unloaded } = ending else { return };
        (self.moved_at, self.overtaken) = (now, self.overtaken.max(ticket.abandoned));
        if spans_stall(took, ticket.at, now) {
            return;
        }
        self.latency = took;
        let round = &mut self.round;
        round.worked += took.min(now.saturating_sub(round.start));
        if ticket.round == round.number {
            (round.verdicts, round.latencies) = (round.verdicts + 1, round.latencies + took);
        }
        if round.verdicts as usize >= FLOOR + self.earned {
            self.resize(unloaded, now, ceiling);
        }
    }

    /// A probe was answered. If that was prompt, the calls in flight are not what the webhook is
    /// working on, however many they are.
    pub(super) fn probed(&mut self, ticket: Ticket, is_prompt: bool) {
        self.overtaken = self.overtaken.max(ticket.abandoned);
        self.round.had_room = is_prompt && !self.has_room();
        if is_prompt && ticket.epoch == self.epoch {
            (self.epoch, self.counted) = (self.epoch + 1, [0; 2]);
        }
    }

    fn resize(&mut self, unloaded: Duration, now: Time, ceiling: usize) {
        let Round { start, verdicts, latencies, worked, had_room, .. } = self.round;
        let is_at_floor = self.earned == 0;
        let latency = latencies / verdicts;
        if is_at_floor && (!had_room || self.floor_latency.is_zero()) {
            self.floor_latency = latency;
        }
        // If more calls take less time, the floor was measured under other proxies' load.
        self.floor_latency = self.floor_latency.min(latency);
        let flat = if is_at_floor { unloaded } else { self.floor_latency }.mul_f64(FLAT);
        let factor = match had_room || latency <= flat.max(QUICK) {
            true => 4.0,
            // Only trying more shows whether it is slow because of these calls, or slow anyway.
            false if is_at_floor => 2.0,
            false => 0.5,
        };
        // Only what was used has been proved: the mean number in flight, by Little's law.
        let used = worked.div_duration_f64(now.saturating_sub(start));
        if used >= (FLOOR / 2) as f64 {
            self.busy = Some((now, latency));
        }
        let size = LONGEST_RISKED.div_duration_f64(latency).max(1.5).min(factor)
            * used.min((FLOOR + self.earned) as f64);
        self.earned = (size.round() as usize).min(ceiling).saturating_sub(FLOOR);
        self.kept_until = now + KEPT_AT_LEAST.max(unloaded * KEPT_FOR);
        self.next_round(now);
    }

    fn next_round(&mut self, start: Time) {
        self.counted = [0, self.counted[0]];
        self.round = Round { number: self.round.number + 1, start, ..Round::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many calls fit in each of five full batches, when `n` at once take `millis(n)`.
    fn batches(millis: fn(u64) -> u64) -> [usize; 5] {
        let (mut limit, mut now) = (Limit::default(), Time::ZERO);
        [(); 5].map(|()| {
            let tickets: Vec<_> =
                std::iter::from_fn(|| limit.has_room().then(|| limit.begin(now))).collect();
            let [took, unloaded] = [tickets.len() as u64, 1].map(millis).map(Duration::from_millis);
            now += took;
            let ending = CallEnd::Verdict { took, unloaded };
            tickets.iter().for_each(|ticket| limit.end(*ticket, ending, now, 256));
            tickets.len()
        })
    }

    #[test]
    fn it_grows_while_latency_is_flat_and_no_further() {
        assert_eq!(batches(|_| 1500), [8, 24, 72, 216, 256]);
        assert_eq!(batches(|n| 75 * n.div_ceil(4)), [8, 16, 8, 16, 8]);
        assert_eq!(batches(|n| if n == 1 { 10 } else { 1500 }), [8, 16, 48, 144, 256]);
    }
}

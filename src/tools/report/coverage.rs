//! The period and the pods that a report's input covers, and its gaps.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::record::Record;
use crate::text::counted;

/// A proxy writes a checkpoint each minute.
const SLACK: SignedDuration = SignedDuration::from_secs(90);
/// Audit events are not numbered, so a silence longer than this is the only sign that some are missing.
const AUDIT_SILENCE: SignedDuration = SignedDuration::from_mins(10);
const MAX_RUNS: usize = 100_000;
const MAX_GAPS: usize = 1000;

/// The period that was asked for.
#[derive(Clone, Copy)]
pub(crate) struct Period {
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) now: Timestamp,
}

#[derive(Default, Serialize)]
pub(super) struct Coverage {
    pub(super) from: Option<Timestamp>,
    pub(super) to: Option<Timestamp>,
    pub(super) sources: Vec<LogSource>,
    pub(super) gaps: Vec<Gap>,
}

/// One process's log, or a file of audit events.
#[derive(Serialize)]
pub(super) struct LogSource {
    /// `pod` or `audit`.
    pub(super) kind: &'static str,
    pub(super) name: String,
    pub(super) from: Timestamp,
    pub(super) to: Timestamp,
}

#[derive(Serialize)]
pub(super) struct Gap {
    pub(super) from: Option<Timestamp>,
    pub(super) to: Option<Timestamp>,
    pub(super) what: String,
}

/// Builds a [`Coverage`] from records in any order.
#[derive(Default)]
pub(super) struct Survey {
    /// By kind, name and process. In place of a process, audit events have a slice of time.
    logs: BTreeMap<(&'static str, String, String), Log>,
    runs: usize,
}

struct Log {
    from: Timestamp,
    to: Timestamp,
    /// Stretches with no number missing, by their first.
    runs: BTreeMap<u64, Run>,
}

#[derive(Clone, Copy)]
struct Run {
    last: u64,
    from: Timestamp,
    to: Timestamp,
    end: End,
}

/// The last record of a run.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Stopped,
    Checkpoint,
    Other,
}

impl Period {
    pub(super) fn holds(&self, time: Option<Timestamp>) -> bool {
        self.overlaps(time, time)
    }

    /// `None` leaves that end open.
    fn overlaps(&self, from: Option<Timestamp>, to: Option<Timestamp>) -> bool {
        let is_in_order = |a: Option<Timestamp>, b| a.zip(b).is_none_or(|(a, b)| a <= b);
        is_in_order(self.since, to) && is_in_order(from, self.until)
    }
}

impl Survey {
    pub(super) fn add_audit(&mut self, file: &str, time: Timestamp) {
        let slice = time.as_second() / AUDIT_SILENCE.as_secs();
        self.log(("audit", file.into(), format!("{slice:012}")), time);
    }

    /// False if it has seen this record before.
    pub(super) fn add(&mut self, file: &str, record: &Record) -> bool {
        let name =
            if record.pod.is_empty() { format!("(in {file})") } else { record.pod.to_string() };
        let Some(time) = record.time else { return true };
        let has_room = self.runs < MAX_RUNS;
        let log = self.log(("pod", name, record.process.to_string()), time);
        let Some((runs, seq)) = log.map(|log| &mut log.runs).zip(record.seq) else { return true };
        let before = runs.range(..=seq).next_back().map(|(first, run)| (*first, *run));
        if before.is_some_and(|(_, run)| run.last >= seq) {
            return false;
        }
        let end = match &*record.event {
            "stopped" => End::Stopped,
            "checkpoint" => End::Checkpoint,
            _ => End::Other,
        };
        let (count, own) = (runs.len(), Run { last: seq, from: time, to: time, end });
        let after = runs.remove(&seq.saturating_add(1));
        let before = before.filter(|(_, run)| run.last + 1 == seq);
        if has_room || before.is_some() || after.is_some() {
            let (first, from) = before.map_or((seq, time), |(first, run)| (first, run.from));
            runs.insert(first, Run { from, ..after.unwrap_or(own) });
        }
        self.runs = (runs.len() + self.runs).saturating_sub(count);
        true
    }

    /// Also how many numbered records are missing in the period.
    pub(super) fn finish(self, period: Period) -> (Coverage, u64) {
        let (mut coverage, mut missing) = (Coverage::default(), 0u64);
        let end = period.until.unwrap_or(period.now);
        let is_long = |from: Timestamp, to| from.duration_until(to) > SLACK;
        let mut gap = |from, to, what: String| {
            let matters = period.overlaps(from, to);
            coverage.gaps.extend((matters && coverage.gaps.len() < MAX_GAPS).then_some(Gap {
                from,
                to,
                what,
            }));
            matters
        };
        for ((kind, name, _), Log { from, to, runs }) in self.logs {
            if let Some(((first, _), (_, last))) = runs.first_key_value().zip(runs.last_key_value())
            {
                if *first > 1 {
                    gap(
                        None,
                        Some(from),
                        format!(
                            "the log of {name} lacks its first {}; is it rotated, or read without --tail=-1?",
                            counted(first - 1, "record")
                        ),
                    );
                }
                for (before, (first, after)) in runs.values().zip(runs.iter().skip(1)) {
                    let lost = first - before.last - 1;
                    if gap(
                        Some(before.to),
                        Some(after.from),
                        format!("the log of {name} lacks {}", counted(lost, "record")),
                    ) {
                        missing = missing.saturating_add(lost);
                    }
                }
                if last.end == End::Other || (last.end == End::Checkpoint && is_long(to, end)) {
                    gap(
                        Some(to),
                        None,
                        format!(
                            "the log of {name} breaks off: it is still busy, was killed, lost its last records, or was saved earlier"
                        ),
                    );
                }
            } else if kind == "pod" {
                gap(
                    Some(from),
                    Some(to),
                    format!(
                        "the records of {name} are not numbered, so a loss would not show; upgrade its image"
                    ),
                );
            }
            match coverage.sources.last_mut().filter(|last| kind == "audit" && last.name == name) {
                Some(last) => {
                    if last.to.duration_until(from) > AUDIT_SILENCE {
                        gap(Some(last.to), Some(from), format!("{name} has no audit event"));
                    }
                    last.to = to;
                }
                None => coverage.sources.push(LogSource { kind, name, from, to }),
            }
        }

        coverage.sources.sort_by_key(|source| source.from);
        coverage.from = coverage.sources.first().map(|source| source.from);
        let mut covered = period.since;
        for source in &coverage.sources {
            let is_start = coverage.to.is_none();
            if covered.is_some_and(|to| to < source.from && (is_start || is_long(to, source.from)))
            {
                gap(covered, Some(source.from), UNCOVERED.into());
            }
            (covered, coverage.to) =
                (covered.max(Some(source.to)), coverage.to.max(Some(source.to)));
        }
        let has_end = period.since.or(period.until).is_some();
        if coverage.sources.is_empty() || covered.is_some_and(|to| has_end && is_long(to, end)) {
            gap(covered, Some(end), UNCOVERED.into());
        }
        (coverage, missing)
    }

    fn log(&mut self, key: (&'static str, String, String), time: Timestamp) -> Option<&mut Log> {
        if self.logs.len() >= MAX_RUNS && !self.logs.contains_key(&key) {
            return None;
        }
        let log =
            self.logs.entry(key).or_insert(Log { from: time, to: time, runs: BTreeMap::new() });
        (log.from, log.to) = (log.from.min(time), log.to.max(time));
        Some(log)
    }
}

const UNCOVERED: &str = "no log here covers this time";

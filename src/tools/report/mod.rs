//! What got in unchecked, from the proxy's logs and the apiserver's audit logs.

mod audit;
mod coverage;
mod gzip;
mod json;
mod merge;
mod record;
mod search;
mod table;
mod tally;

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use encoding_rs_io::DecodeReaderBytes;
use serde_json::Value;

use self::audit::Write;
pub(crate) use self::coverage::Period;
use self::coverage::{Gap, Survey};
use self::gzip::Gzip;
use self::json::Found;
use self::merge::{MAX_HELD, Merge};
use self::record::Record;
use self::search::Search;
pub(crate) use self::table::render;
use self::tally::{Report, Tally};
use super::{Error, input};
use crate::text::counted;

/// Adds up these logs. `limit` is the most objects to list of each kind.
pub(crate) fn of(files: &[PathBuf], limit: usize, period: Period) -> Result<Report, Error> {
    let mut reading = Reading::new(limit, period);
    for file in files {
        let (name, reader) = input::open(file)?;
        reading.file(&name, reader).map_err(|error| format!("{name}: {error}"))?;
    }
    Ok(reading.finish())
}

struct Reading {
    period: Period,
    merge: Merge,
    survey: Survey,
    lines: u64,
    records: u64,
    audit_events: u64,
    damaged: u64,
    untimed: u64,
    /// What `log_dropped` records tell of, where no numbering does.
    dropped: u64,
    /// Files with no record and no audit event.
    unread: Vec<String>,
}

impl Reading {
    fn new(limit: usize, period: Period) -> Self {
        let (merge, survey) = (Merge::new(Tally::new(limit)), Survey::default());
        Self {
            period,
            merge,
            survey,
            lines: 0,
            records: 0,
            audit_events: 0,
            damaged: 0,
            untimed: 0,
            dropped: 0,
            unread: Vec::new(),
        }
    }

    fn file(&mut self, name: &str, reader: impl Read) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        let is_gzip = reader.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let reader: Box<dyn Read> =
            if is_gzip { Box::new(Gzip::new(reader)) } else { Box::new(reader) };
        let (records_before, events_before) = (self.records, self.audit_events);
        let mut add = |found| match found {
            Found::Record(record) => self.add(name, record),
            Found::Audit(event) => self.add_audit(name, event),
            Found::Damaged => self.damaged += 1,
        };
        let lines = Search::new(&mut add).file(BufReader::new(DecodeReaderBytes::new(reader)))?;
        self.lines += lines;
        if (self.records, self.audit_events) == (records_before, events_before) {
            self.unread.push(name.into());
        }
        Ok(())
    }

    fn add(&mut self, file: &str, mut record: Box<Record>) {
        self.records += 1;
        self.untimed += u64::from(record.time.is_none());
        if !self.survey.add(file, &record) || !record.counts() {
            return;
        }
        record.is_outside_period = !self.period.holds(record.time);
        match &*record.event {
            // It may be the late verdict on something that got in within the period.
            "recheck" | "recheck_dropped" => self.merge.add_logged(*record),
            _ if record.is_outside_period => {}
            "log_dropped" if record.seq.is_some() => {}
            "log_dropped" => self.dropped = self.dropped.saturating_add(record.lines),
            _ => self.merge.add_logged(*record),
        }
    }

    fn add_audit(&mut self, file: &str, event: Value) {
        if let Some(write) = Write::of(event) {
            self.audit_events += 1;
            write.time.into_iter().for_each(|time| self.survey.add_audit(file, time));
            if self.period.holds(write.time) {
                self.merge.add_audited(write);
            }
        }
    }

    fn finish(self) -> Report {
        let ((tally, is_overfull), (mut coverage, missing)) =
            (self.merge.finish(), self.survey.finish(self.period));
        let unplaced = [
            (
                self.damaged > 0,
                format!("{} cut off or not in JSON", counted(self.damaged, "record")),
            ),
            (
                self.untimed > 0,
                format!(
                    "{} with no time, so a loss would not show",
                    counted(self.untimed, "record")
                ),
            ),
            (self.dropped > 0, format!("{} dropped by a proxy", counted(self.dropped, "record"))),
            (
                is_overfull && self.records > 0 && self.audit_events > 0,
                format!(
                    "past {MAX_HELD} reviews, one that is in both kinds of log may count twice; give one kind, or use --since"
                ),
            ),
        ];
        let unread = self
            .unread
            .iter()
            .map(|file| format!("{file} holds no record and no audit event in a known format"));
        let unplaced = unplaced.into_iter().filter_map(|(holds, what)| holds.then_some(what));
        coverage.gaps.extend(unplaced.chain(unread).map(|what| Gap { from: None, to: None, what }));
        let mut report = Report {
            lines: self.lines,
            records: self.records,
            audit_events: self.audit_events,
            coverage,
            ..tally.finish()
        };
        // A damaged record leaves a number missing too.
        report.totals.lost_records = missing.max(self.damaged).saturating_add(self.dropped);
        report
    }
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(log: &[u8]) {
    let mut reading =
        Reading::new(10, Period { since: None, until: None, now: jiff::Timestamp::now() });
    let _ = reading.file("-", log);
    table::render(&reading.finish());
}

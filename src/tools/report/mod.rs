//! What got in unchecked, from the proxy's logs and the apiserver's audit logs.

mod audit;
mod coverage;
mod export;
mod line;
mod merge;
mod table;
mod tally;

use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;
use serde::de::DeserializeSeed;
use serde_json::Value;

use self::audit::Write;
pub(crate) use self::coverage::Period;
use self::coverage::{Gap, Survey};
use self::export::Events;
use self::line::Line;
use self::merge::{MAX_HELD, Merge};
pub(crate) use self::table::render;
use self::tally::{Report, Tally};
use super::{Error, input};
use crate::text::{self, counted};

/// No record of ours comes near this. A longer line is streamed.
const LONGEST_LINE: u64 = 64 << 10;

/// Adds up these logs. `limit` is the most objects to list of each kind.
pub(crate) fn of(files: &[PathBuf], limit: usize, period: Period) -> Result<Report, Error> {
    let mut reading = Reading::new(limit, period);
    for file in files {
        let (name, reader) = input::open(file)?;
        reading.file(&name, reader).map_err(|error| format!("{name}: {error}; is it whole?"))?;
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
            dropped: 0,
            unread: Vec::new(),
        }
    }

    fn file(&mut self, name: &str, reader: impl Read) -> io::Result<()> {
        let mut reader = BufReader::new(reader);
        let is_gzip = reader.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let reader: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) };
        let (mut reader, mut buffer) = (BufReader::new(DecodeReaderBytes::new(reader)), Vec::new());
        let (records_before, events_before) = (self.records, self.audit_events);
        while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut buffer)? > 0 {
            self.lines += 1;
            let line = text::decode(&buffer).0;
            let (json, is_whole) = (line::without_prefixes(&line), buffer.ends_with(b"\n"));
            // An export may be one document of many lines. Among our records, a lone brace is another program's.
            let opens = matches!(json.trim(), "{" | "[") && self.records == records_before;
            match line::parse(&line) {
                Line::Other if opens || (!is_whole && json.starts_with(['{', '['])) => {
                    // The bytes, since the line may end within a character.
                    let start = &buffer[(line.len() - json.len()).min(buffer.len())..];
                    self.documents(name, start.chain(&mut reader), is_audit(json))?;
                }
                Line::Other if json.starts_with(['{', '[']) => {
                    self.documents(name, json.as_bytes(), is_audit(json))?
                }
                parsed => {
                    self.damaged +=
                        u64::from(matches!(parsed, Line::Other) && is_part_of_an_event(json));
                    self.add(name, parsed);
                    if !is_whole {
                        reader.skip_until(b'\n')?;
                    }
                }
            }
            buffer.clear();
        }
        if (self.records, self.audit_events) == (records_before, events_before) {
            self.unread.push(name.into());
        }
        Ok(())
    }

    /// Reads JSON documents up to the end of a line. A flaw is a loss if they hold audit events.
    fn documents(
        &mut self,
        file: &str,
        mut reader: impl BufRead,
        is_audit: bool,
    ) -> io::Result<()> {
        let events_before = self.audit_events;
        while matches!(reader.fill_buf()?.first(), Some(b'{' | b'[')) {
            let mut found = |event| self.add_audit(file, event);
            match Events::new(&mut found)
                .deserialize(&mut serde_json::Deserializer::from_reader(&mut reader))
            {
                Ok(()) => {}
                Err(error) if error.is_io() => return Err(error.into()),
                Err(_) => {
                    self.damaged += u64::from(is_audit || self.audit_events > events_before);
                    break;
                }
            }
        }
        reader.skip_until(b'\n').map(drop)
    }

    fn add(&mut self, file: &str, line: Line) {
        self.records += u64::from(!matches!(line, Line::Other));
        match line {
            Line::Other => {}
            Line::Damaged => self.damaged += 1,
            Line::Aside(record) => drop(self.survey.add(file, &record)),
            Line::Record(record) if !self.survey.add(file, &record) => {}
            Line::Record(mut record) if !self.period.holds(record.time) => {
                // It may be the late verdict on something that got in within the period.
                record.is_outside_period = true;
                if record.event.starts_with("recheck") {
                    self.merge.add_logged(*record);
                }
            }
            Line::Record(record) if record.event != "log_dropped" => self.merge.add_logged(*record),
            Line::Record(record) if record.seq.is_none() => {
                self.dropped = self.dropped.saturating_add(record.lines)
            }
            Line::Record(_) => {}
        }
    }

    fn add_audit(&mut self, file: &str, event: Value) {
        if event.is_null() {
            self.damaged += 1;
        } else if let Some(write) = Write::of(event) {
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

/// By the first keys of an event, in any of its shapes.
fn is_audit(start: &str) -> bool {
    ["auditID", "AuditId", "insertId"].iter().any(|key| start.contains(key))
}

/// For a line that is not JSON, such as an event that has lost its start.
fn is_part_of_an_event(line: &str) -> bool {
    is_audit(line) || ["failed-open.", "/failopen-action"].iter().any(|key| line.contains(key))
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(log: &[u8]) {
    let mut reading =
        Reading::new(10, Period { since: None, until: None, now: jiff::Timestamp::now() });
    let _ = reading.file("-", log);
    table::render(&reading.finish());
}

//! Log records on standard output, written by a thread of their own so that none blocks a request.
//!
//! Each record is numbered, and a `checkpoint` follows every burst, so that `report` can detect
//! lost records.
//!
//! Only this module writes them. No dependency has a logger, so none can print an object or a key.

use std::fmt::Write as _;
use std::io::{IsTerminal, Write};
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::telemetry::metrics::METRICS;
use crate::text;

/// The most bytes that may wait for a blocked output. Further lines are dropped and counted.
const MAX_PENDING_BYTES: usize = 4 << 20;
/// A checkpoint is written this long after the last other record, and then at this interval.
const AFTER_A_BURST: Duration = Duration::from_secs(1);
const BETWEEN_CHECKPOINTS: Duration = Duration::from_secs(60);
const LONGEST_FIELD: usize = 2048;

#[derive(Clone, Copy, PartialEq, PartialOrd, clap::ValueEnum)]
pub(crate) enum Level {
    Debug,
    Info,
    Warn,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Format {
    /// Text on a terminal, JSON anywhere else
    Auto,
    Json,
    Text,
}

struct Logger {
    level: Level,
    as_text: bool,
    /// The JSON fields that identify this process in each record.
    origin: String,
    pending: Mutex<Pending>,
    changed: Condvar,
}

#[derive(Default)]
struct Pending {
    lines: String,
    /// The latest record's number.
    seq: u64,
    dropped: u64,
    /// Total lines lost since the start: dropped, or in a write that failed.
    lost: u64,
    /// How many lines the writer thread is writing now.
    writing: u64,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Starts logging; earlier records are discarded. Returns the writer loop, which the caller must
/// run on a thread of its own.
pub(crate) fn start(level: Level, format: Format) -> impl FnOnce() + Send {
    let as_text = match format {
        Format::Auto => std::io::stdout().is_terminal(),
        Format::Json => false,
        Format::Text => true,
    };
    let pod = std::env::var("FAILOPEN_POD_NAME")
        .or_else(|_| std::env::var("HOSTNAME"))
        .unwrap_or_default();
    let logger = LOGGER.get_or_init(|| Logger {
        level,
        as_text,
        origin: format!(
            r#""pod":{},"process":"{:08x}""#,
            text::inert(&json!(pod).to_string()),
            fastrand::u32(..)
        ),
        pending: Mutex::default(),
        changed: Condvar::new(),
    });
    // A panic's own message may quote the text that caused it, which may be part of an object.
    std::panic::set_hook(Box::new(|panic| {
        warn("panic", json!({"location": panic.location().map(ToString::to_string)}));
    }));
    || logger.write_forever()
}

pub(crate) fn is_debug() -> bool {
    LOGGER.get().is_some_and(|logger| logger.level == Level::Debug)
}

pub(crate) fn info(event: &str, fields: Value) {
    emit(Level::Info, event, fields);
}

/// Never filtered out. Every record of a request that bypassed the webhook has this level.
pub(crate) fn warn(event: &str, fields: Value) {
    emit(Level::Warn, event, fields);
}

pub(crate) fn emit(level: Level, event: &str, fields: Value) {
    let Some(logger) = LOGGER.get().filter(|logger| level >= logger.level) else { return };
    let line = render(level, event, fields, logger.as_text);
    let mut pending = logger.pending.lock();
    if pending.lines.len() + line.len() > MAX_PENDING_BYTES {
        (pending.seq, pending.dropped) = (pending.seq + 1, pending.dropped + 1);
        pending.lose(1);
    } else {
        logger.push(&mut pending, &line);
        logger.changed.notify_all();
    }
}

/// Ends the log with a `stopped` record, and waits briefly for it to be written. Returns how many
/// records may not have been.
pub(crate) fn finish() -> u64 {
    let Some(logger) = LOGGER.get() else { return 0 };
    let mut pending = logger.pending.lock();
    logger.push(&mut pending, &render(Level::Info, "stopped", json!({}), logger.as_text));
    logger.changed.notify_all();
    let busy = |pending: &mut Pending| pending.writing > 0 || !pending.lines.is_empty();
    logger.changed.wait_while_for(&mut pending, busy, Duration::from_secs(1));
    pending.lost + pending.writing + pending.lines.lines().count() as u64
}

impl Pending {
    fn lose(&mut self, lines: u64) {
        self.lost += lines;
        METRICS.log_lines_dropped.inc_by(lines);
    }
}

impl Logger {
    fn push(&self, pending: &mut Pending, line: &str) {
        pending.seq += 1;
        let _ = match line.strip_suffix("}\n") {
            Some(members) if !self.as_text => {
                writeln!(pending.lines, r#"{members},{},"seq":{}}}"#, self.origin, pending.seq)
            }
            _ => pending.lines.write_str(line),
        };
    }

    fn write_forever(&self) {
        let (mut quiet, mut was_cut_off) = (AFTER_A_BURST, false);
        let mut pending = self.pending.lock();
        loop {
            self.changed.wait_while_for(&mut pending, |pending| pending.lines.is_empty(), quiet);
            quiet = if pending.lines.is_empty() { BETWEEN_CHECKPOINTS } else { AFTER_A_BURST };
            if pending.lines.is_empty() && !self.as_text {
                self.push(&mut pending, &render(Level::Info, "checkpoint", json!({}), false));
            }
            if let dropped @ 1.. = std::mem::take(&mut pending.dropped) {
                let line =
                    render(Level::Warn, "log_dropped", json!({"lines": dropped}), self.as_text);
                self.push(&mut pending, &line);
            }
            let lines = std::mem::take(&mut pending.lines);
            pending.writing = lines.lines().count() as u64;
            was_cut_off = MutexGuard::unlocked(&mut pending, || {
                // A failed write may have left half a line, which must not swallow the next.
                let start: &[u8] = if was_cut_off { b"\n" } else { b"" };
                let mut out = std::io::stdout().lock();
                out.write_all(start).and_then(|()| out.write_all(lines.as_bytes())).is_err()
            });
            let written = std::mem::take(&mut pending.writing);
            pending.lose(if was_cut_off { written } else { 0 });
            self.changed.notify_all();
        }
    }
}

fn render(level: Level, event: &str, fields: Value, as_text: bool) -> String {
    let time = format!("{:.3}", Timestamp::now());
    let level = ["debug", "info", "warn"][level as usize];
    let Value::Object(mut fields) = fields else { return String::new() };
    for value in fields.values_mut() {
        if let Some(long) = value.as_str().filter(|text| text.len() > LONGEST_FIELD) {
            *value = text::clip(long, LONGEST_FIELD).into();
        }
    }
    let line = if as_text {
        let is_plain = |text: &&str| !text.contains([' ', '"', '=', '\\']);
        let shown = fields.iter().filter(|(_, value)| !value.is_null() && *value != "");
        let pairs = shown.map(|(key, value)| match value.as_str().filter(is_plain) {
            Some(word) => format!(" {key}={word}"),
            None => format!(" {key}={value}"),
        });
        format!("{time} {:5} {event}{}", level.to_uppercase(), pairs.collect::<String>())
    } else {
        let head = [("time", time.as_str()), ("level", level), ("event", event)];
        let head = head.into_iter().map(|(key, value)| (key.to_owned(), Value::from(value)));
        Value::from_iter(head.chain(fields)).to_string()
    };
    text::inert(&line).into_owned() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_text_cannot_forge_a_line_or_drive_the_terminal() {
        let name = "a\n{\"event\":\"fallback\"}\u{1b}[2J\u{9b}\u{202e}\u{7f}\r";
        for as_text in [false, true] {
            let line = render(Level::Warn, "e", json!({"name": name, "bare": "\u{1b}c"}), as_text);
            assert!(
                line.strip_suffix('\n').unwrap().chars().all(|c| matches!(c, ' '..='~')),
                "{line}"
            );
        }
        let line = render(Level::Warn, "e", json!({"name": name}), false);
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["name"], name);
    }
}

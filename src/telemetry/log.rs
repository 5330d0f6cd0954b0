//! Log records on standard output, written by a thread of their own so that none blocks a request.
//!
//! Only this module writes them. No dependency has a logger, so none can print an object or a key.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

use crate::telemetry::metrics::METRICS;
use crate::text;

/// Lines waiting for a blocked output. Past this they are dropped and counted.
const MOST_PENDING_BYTES: usize = 4 << 20;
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
    pending: Mutex<Pending>,
    changed: Condvar,
}

#[derive(Default)]
struct Pending {
    lines: String,
    dropped: u64,
    writing: bool,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();

/// Until this is called, records are discarded. What it returns writes them, and needs a thread.
pub(crate) fn start(level: Level, format: Format) -> impl FnOnce() + Send {
    let as_text = match format {
        Format::Auto => std::io::stdout().is_terminal(),
        Format::Json => false,
        Format::Text => true,
    };
    let logger = LOGGER.get_or_init(|| Logger {
        level,
        as_text,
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

/// Always written: whatever tells of a bypass is at this level.
pub(crate) fn warn(event: &str, fields: Value) {
    emit(Level::Warn, event, fields);
}

pub(crate) fn emit(level: Level, event: &str, fields: Value) {
    let Some(logger) = LOGGER.get().filter(|logger| level >= logger.level) else { return };
    let line = render(level, event, fields, logger.as_text);
    let mut pending = logger.pending.lock();
    if pending.lines.len() + line.len() > MOST_PENDING_BYTES {
        pending.dropped += 1;
        METRICS.log_lines_dropped.inc();
    } else {
        pending.lines.push_str(&line);
        logger.changed.notify_all();
    }
}

/// Waits briefly for the last lines to be written.
pub(crate) fn flush() {
    if let Some(logger) = LOGGER.get() {
        let busy = |pending: &mut Pending| pending.writing || !pending.lines.is_empty();
        logger.changed.wait_while_for(&mut logger.pending.lock(), busy, Duration::from_secs(1));
    }
}

impl Logger {
    fn write_forever(&self) {
        loop {
            let mut pending = self.pending.lock();
            pending.writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut pending, |pending| pending.lines.is_empty());
            let Pending { mut lines, dropped, .. } = std::mem::take(&mut *pending);
            pending.writing = true;
            drop(pending);
            if dropped > 0 {
                lines +=
                    &render(Level::Warn, "log_dropped", json!({"lines": dropped}), self.as_text);
            }
            if std::io::stdout().write_all(lines.as_bytes()).is_err() {
                METRICS.log_lines_dropped.inc_by(lines.lines().count() as u64);
            }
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

//! Finds the proxy's records and the apiserver's audit events in text, whatever has wrapped them.
//!
//! One rule serves every export: a record is a JSON object of a record's shape, wherever it stands in a
//! line, in a JSON value, or in a string that is itself such text. What is left over and still looks
//! like a record has been damaged.

use std::cell::Cell;
use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::de::DeserializeSeed;

use super::json::{Found, LARGEST_VALUE, Part, Seen, Walk};
use super::record::{EVENTS, Record};

/// No record of ours comes near this. A longer line is streamed.
const LONGEST_LINE: u64 = 64 << 10;
/// How often a record may have been put in a string.
const MAX_QUOTINGS: usize = 4;

pub(super) struct Search<'a> {
    found: &'a mut dyn FnMut(Found),
    count: u64,
    /// The pod that `kubectl logs --prefix` names on this line.
    pod: Option<String>,
    quotings: usize,
}

/// Fails once `left` bytes have been read.
struct Bounded<'a, R> {
    reader: R,
    left: &'a Cell<usize>,
}

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?-u){source}")).expect("a constant pattern")
}

/// An object, or a string with an escaped one in it.
static START: LazyLock<Regex> = LazyLock::new(|| pattern(r#"\{\s*("|\z)|"[^"{]*\{\\+""#));
/// The first line of a document of many.
static OPENER: LazyLock<Regex> = LazyLock::new(|| pattern(r"\A[\s\[]*[\[{]\s*\z"));
/// Text without any of these holds nothing to find.
static MARK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"event|fallback|recheck|WARN|auditID|AuditId|insertId|failed-open\.|/failopen-action")
});
/// A record in any syntax, even one without keys, or a part of an audit event.
static TRACE: LazyLock<Regex> = LazyLock::new(|| {
    let (events, uid) = (EVENTS.join("|"), "[0-9a-f]{8}(-[0-9a-f]{4}){3}-");
    pattern(&format!(
        r#"event\\*["':=]\W{{0,32}}({events})\b|\bWARN +({events}) \w+=|\b(fallback|recheck)\b.*{uid}|{uid}.*\b(fallback|recheck)\b|auditID|AuditId|protoPayload|failed-open\.|/failopen-action"#
    ))
});

impl<'a> Search<'a> {
    pub(super) fn new(found: &'a mut dyn FnMut(Found)) -> Self {
        Self { found, count: 0, pod: None, quotings: 0 }
    }

    /// Returns the number of lines, in which a document of many counts once.
    pub(super) fn file(&mut self, mut reader: impl BufRead) -> io::Result<u64> {
        let (mut lines, mut line) = (0, Vec::new());
        while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
            lines += 1;
            let named =
                line.strip_prefix(b"[pod/").and_then(|it| it.split(|byte| *byte == b'/').next());
            self.pod = named.map(|pod| String::from_utf8_lossy(pod).into());
            let is_whole = line.ends_with(b"\n") || (line.len() as u64) < LONGEST_LINE;
            if !is_whole || (line.len() > 1 && OPENER.is_match(&line)) {
                self.text(&line, Some(&mut reader))?;
            } else if let Some(record) = Record::as_written(&line) {
                self.add(Found::Record(record));
            } else if MARK.is_match(&line) {
                self.text(&line, None)?;
            }
            line.clear();
        }
        Ok(lines)
    }

    /// For a string in a JSON value.
    fn string(&mut self, text: &str) {
        if !MARK.is_match(text.as_bytes()) {
            return;
        } else if self.quotings >= MAX_QUOTINGS {
            return self.add_traces(text.as_bytes());
        }
        self.quotings += 1;
        // Reading from memory cannot fail.
        let _ = self.text(text.as_bytes(), None);
        self.quotings -= 1;
    }

    fn add(&mut self, mut found: Found) {
        if let (Found::Record(record), Some(pod)) = (&mut found, &self.pod)
            && record.pod.is_empty()
        {
            record.pod = pod.into();
        }
        self.count += 1;
        (self.found)(found);
    }

    /// A value that starts in `text` may go on in `tail`.
    fn text(&mut self, text: &[u8], mut tail: Option<&mut dyn BufRead>) -> io::Result<()> {
        // CSV doubles each quote.
        let unquoted = (START.find(text).is_some_and(|it| text[it.end()..].starts_with(b"\"")))
            .then(|| String::from_utf8_lossy(text).replace("\"\"", "\""));
        let (mut rest, mut unread) = (unquoted.as_ref().map_or(text, String::as_bytes), Vec::new());
        let mut is_broken = false;
        let opener = (tail.is_some() && OPENER.is_match(text)).then_some(0);
        let mut next = opener.or_else(|| Some(START.find(rest)?.start()));
        while let Some(at) = next {
            let (before, count, left) = (rest, self.count, Cell::new(LARGEST_VALUE));
            rest = &rest[at..];
            let mut nothing = io::empty();
            let more: &mut dyn BufRead = tail.as_deref_mut().map_or(&mut nothing, |it| it as _);
            let reader = Bounded { reader: (&mut rest).chain(more), left: &left };
            let mut report = |part: Part| match part {
                Part::Found(found) => self.add(found),
                Part::Text(text) => self.string(text),
            };
            let walked = Walk::new(&mut report, &left)
                .deserialize(&mut serde_json::Deserializer::from_reader(reader));
            let end = match walked {
                Ok(found) => {
                    if let Seen::Untimed(record) = found {
                        self.add(Found::Record(record));
                    }
                    if self.count > count { at } else { before.len() - rest.len() }
                }
                Err(error) if error.is_io() && left.get() > 0 => return Err(error.into()),
                Err(error) => {
                    is_broken |= self.count > count || (tail.is_some() && !error.is_syntax());
                    before.len() - rest.len()
                }
            };
            unread.extend_from_slice(&before[..end]);
            next = START.find(rest).map(|it| it.start());
        }
        unread.extend_from_slice(rest);
        if is_broken {
            self.add(Found::Damaged)
        } else {
            self.add_traces(&unread)
        }
        Ok(())
    }

    fn add_traces(&mut self, text: &[u8]) {
        if TRACE.is_match(text) {
            self.add(Found::Damaged);
        }
    }
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.get() == 0 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let count = self.reader.read(buffer)?;
        self.left.set(self.left.get().saturating_sub(count));
        Ok(count)
    }
}

//! One of the proxy's log records.

use compact_str::CompactString;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Record {
    pub(super) time: Option<Timestamp>,
    pub(super) event: CompactString,
    pub(super) rule: Option<CompactString>,
    pub(super) action: CompactString,
    pub(super) cause: CompactString,
    pub(super) verdict: CompactString,
    pub(super) uid: String,
    pub(super) operation: CompactString,
    pub(super) api_group: CompactString,
    pub(super) resource: CompactString,
    pub(super) sub_resource: CompactString,
    pub(super) namespace: CompactString,
    pub(super) name: CompactString,
    pub(super) generate_name: CompactString,
    pub(super) user: CompactString,
    pub(super) message: Option<String>,
    pub(super) reason: Option<String>,
    pub(super) dry_run: bool,
    pub(super) allowed: bool,
    pub(super) recheck: bool,
    pub(super) lines: u64,
    /// Records of the first release lack these three.
    pub(super) pod: CompactString,
    pub(super) process: CompactString,
    pub(super) seq: Option<u64>,
    #[serde(skip)]
    pub(super) is_outside_period: bool,
}

/// Those about a review, or about lost records.
pub(super) const EVENTS: [&str; 6] =
    ["fallback", "recheck", "recheck_dropped", "abandoned", "shadow", "log_dropped"];

impl Record {
    /// For a line as the proxy wrote it, which is the usual case, and much quicker to read.
    pub(super) fn as_written(line: &[u8]) -> Option<Box<Self>> {
        let record: Box<Self> = serde_json::from_slice(line).ok()?;
        (line.starts_with(br#"{"time":"#)
            && record.seq.is_some()
            && !record.process.is_empty()
            && !record.event.is_empty())
        .then_some(record)
    }

    /// Whether an object with these fields is one of ours. Those of the first release have no number.
    pub(super) fn has_shape(fields: &Map<String, Value>) -> bool {
        let has = |keys: &[&str]| keys.iter().all(|key| fields.contains_key(*key));
        let Some(event) = fields.get("event").and_then(Value::as_str) else { return false };
        let quotes_one = |value: &Value| value.as_str().is_some_and(|text| text.contains("event"));
        match EVENTS.contains(&event) {
            true => has(&["uid"]) || has(&["lines"]),
            false => {
                has(&["seq", "pod"])
                    || (has(&["time", "level"]) && !fields.values().any(quotes_one))
            }
        }
    }

    /// Whether it tells of more than that its proxy was running.
    pub(super) fn counts(&self) -> bool {
        EVENTS.contains(&&*self.event)
    }
}

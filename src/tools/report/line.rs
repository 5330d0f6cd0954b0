//! Finds one of the proxy's records in a line of `kubectl logs`.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Deserialize;

pub(super) enum Line<'a> {
    Record(Box<Record<'a>>),
    /// It was one of ours, but it is cut off or in the text format.
    Damaged,
    /// One of ours, about something else.
    Aside,
    Other,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Record<'a> {
    pub(super) time: Option<Timestamp>,
    #[serde(borrow)]
    pub(super) event: Cow<'a, str>,
    pub(super) rule: Option<String>,
    #[serde(borrow)]
    pub(super) action: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) cause: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) verdict: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) uid: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) operation: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) resource: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) sub_resource: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) name: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) generate_name: Cow<'a, str>,
    #[serde(borrow)]
    pub(super) user: Cow<'a, str>,
    pub(super) message: Option<String>,
    pub(super) reason: Option<String>,
    pub(super) dry_run: bool,
    pub(super) allowed: bool,
    pub(super) recheck: bool,
    pub(super) lines: u64,
}

const EVENTS: [&str; 6] =
    ["fallback", "recheck", "recheck_dropped", "abandoned", "shadow", "log_dropped"];

pub(super) fn parse(line: &str) -> Line<'_> {
    let line = without_prefixes(line);
    if !line.starts_with('{') {
        let event = line.strip_prefix("WARN").and_then(|rest| rest.split_whitespace().next());
        return if event.is_some_and(|event| EVENTS.contains(&event)) {
            Line::Damaged
        } else {
            Line::Other
        };
    }
    match serde_json::from_str::<Record>(line) {
        Ok(record)
            if record.event == "log_dropped"
                || (EVENTS.contains(&&*record.event) && !record.uid.is_empty()) =>
        {
            Line::Record(Box::new(record))
        }
        Ok(record) if record.time.is_some() && !record.event.is_empty() => Line::Aside,
        Err(_) if EVENTS.iter().any(|event| line.contains(&format!(r#""event":"{event}""#))) => {
            Line::Damaged
        }
        _ => Line::Other,
    }
}

/// Strips only what kubectl and container runtimes add. Another program's line that merely
/// quotes a record, perhaps from an object's name, must not pass for one.
fn without_prefixes(mut line: &str) -> &str {
    while let Some((word, rest)) = line.split_once(' ').filter(|_| !line.starts_with('{')) {
        let is_prefix = (word.starts_with('[') && word.ends_with(']'))
            || matches!(word, "stdout" | "F")
            || word.parse::<Timestamp>().is_ok();
        if !is_prefix {
            break;
        }
        line = rest;
    }
    line
}

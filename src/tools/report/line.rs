//! Finds one of the proxy's records in a line of `kubectl logs`.

use compact_str::CompactString;
use jiff::Timestamp;
use serde::Deserialize;

pub(super) enum Line {
    /// About a review, or about lost records.
    Record(Box<Record>),
    /// One of ours, about something else.
    Aside(Box<Record>),
    /// It was one of ours, but it is cut off or in the text format.
    Damaged,
    Other,
}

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

const EVENTS: [&str; 6] =
    ["fallback", "recheck", "recheck_dropped", "abandoned", "shadow", "log_dropped"];

pub(super) fn parse(whole: &str) -> Line {
    let line = without_prefixes(whole);
    if !line.starts_with('{') {
        let event = line.strip_prefix("WARN").and_then(|rest| rest.split_whitespace().next());
        return if event.is_some_and(|event| EVENTS.contains(&event)) {
            Line::Damaged
        } else {
            Line::Other
        };
    }
    let Ok(mut record) = serde_json::from_str::<Box<Record>>(line) else {
        // An audit event may quote anything.
        let is_ours = line.starts_with(r#"{"time":"#)
            && EVENTS.iter().any(|event| line.contains(&format!(r#""event":"{event}""#)));
        return if is_ours { Line::Damaged } else { Line::Other };
    };
    if let Some((pod, _)) = whole.strip_prefix("[pod/").and_then(|rest| rest.split_once('/')) {
        record.pod = pod.into();
    }
    if record.event == "log_dropped" || (EVENTS.contains(&&*record.event) && !record.uid.is_empty())
    {
        Line::Record(record)
    } else if record.time.is_some() && !record.event.is_empty() {
        Line::Aside(record)
    } else {
        Line::Other
    }
}

/// Strips only what kubectl, container runtimes and `aws logs tail` add. Another program's line that merely
/// quotes a record, perhaps from an object's name, must not pass for one.
pub(super) fn without_prefixes(mut line: &str) -> &str {
    while let Some((word, rest)) = line.split_once(' ').filter(|_| !line.starts_with('{')) {
        let is_prefix = (word.starts_with('[') && word.ends_with(']'))
            || matches!(word, "stdout" | "F")
            || word.starts_with("kube-apiserver-audit")
            || word.parse::<Timestamp>().is_ok();
        if !is_prefix {
            break;
        }
        line = rest;
    }
    line
}

//! Joins the proxy's records with audit events about the same reviews, in whichever order they come.

use std::collections::{HashMap, HashSet};

use jiff::SignedDuration;

use super::audit::{FAILED_OPEN, Write};
use super::record::Record;
use super::tally::Tally;

/// Of each kind. Past this, the rest are counted as they come.
pub(super) const MAX_HELD: usize = 50_000;
/// From a request's arrival to its record, with some room for clocks that differ.
const DELAY: [SignedDuration; 2] = [SignedDuration::from_secs(-5), SignedDuration::from_secs(65)];

pub(super) struct Merge {
    pub(super) tally: Tally,
    logged: Vec<Record>,
    /// By [`key`], each with whether its write was rejected.
    audited: HashMap<String, Vec<(Record, bool)>>,
    /// An event can come once for each stage, and in more than one file.
    ids: HashSet<String>,
    is_overfull: bool,
}

impl Merge {
    pub(super) fn new(tally: Tally) -> Self {
        Self {
            tally,
            logged: Vec::new(),
            audited: HashMap::new(),
            ids: HashSet::new(),
            is_overfull: false,
        }
    }

    pub(super) fn add_logged(&mut self, record: Record) {
        if self.logged.len() >= MAX_HELD {
            self.is_overfull = true;
            self.settle_logged();
        }
        self.logged.push(record);
    }

    pub(super) fn add_audited(&mut self, Write { id, is_rejected, records, .. }: Write) {
        if records.is_empty() || self.ids.contains(&id) {
            return;
        } else if self.ids.len() >= MAX_HELD {
            self.is_overfull = true;
            return records
                .into_iter()
                .for_each(|record| self.tally.add_audited(record, is_rejected));
        }
        self.ids.insert(id);
        for record in records {
            let key = if record.uid.is_empty() { key(&record) } else { record.uid.clone() };
            self.audited.entry(key).or_default().push((record, is_rejected));
        }
    }

    /// Also whether there were too many to join them all.
    pub(super) fn finish(mut self) -> (Tally, bool) {
        self.settle_logged();
        let mut rest: Vec<_> = self.audited.into_values().flatten().collect();
        rest.sort_by_key(|(record, _)| record.time);
        rest.into_iter()
            .for_each(|(record, is_rejected)| self.tally.add_audited(record, is_rejected));
        (self.tally, self.is_overfull)
    }

    fn settle_logged(&mut self) {
        let (mut logged, mut rejected) = (std::mem::take(&mut self.logged), HashSet::new());
        // So that a recheck comes after its fallback.
        logged.sort_by_key(|record| record.event.starts_with("recheck"));
        for mut record in logged {
            match self.take_twin(&record) {
                Some((twin, true)) if record.allowed || twin.action == FAILED_OPEN => {
                    rejected.insert(record.uid.clone());
                    self.tally.add_audited(record, true);
                }
                Some((twin, false)) if twin.action == FAILED_OPEN => {
                    (record.action, record.message) = (twin.action, twin.message);
                    record.cause = if record.cause.is_empty() { twin.cause } else { record.cause };
                    self.tally.add(&record);
                }
                None if rejected.contains(&record.uid) => {}
                _ => self.tally.add(&record),
            }
        }
    }

    /// By its uid or, since Kubernetes' own annotation and the first release's have none, by who
    /// wrote what, and when.
    fn take_twin(&mut self, record: &Record) -> Option<(Record, bool)> {
        if self.audited.is_empty() || !matches!(&*record.event, "fallback" | "abandoned") {
            return None;
        } else if let Some(twin) = self.audited.get_mut(&record.uid).and_then(Vec::pop) {
            return Some(twin);
        }
        let is_twin = |(audited, _): &(Record, bool)| {
            let delay = audited.time.zip(record.time).map(|(from, to)| from.duration_until(to));
            delay.is_some_and(|delay| (DELAY[0]..DELAY[1]).contains(&delay))
        };
        // A name that is generated may be in only one of the two.
        [record.name.as_str(), ""].into_iter().find_map(|name| {
            let twins = self.audited.get_mut(&key_with(record, name))?;
            Some(twins.remove(twins.iter().position(is_twin)?))
        })
    }
}

fn key(record: &Record) -> String {
    key_with(record, if record.generate_name.is_empty() { &record.name } else { "" })
}

fn key_with(record: &Record, name: &str) -> String {
    let Record { user, resource, sub_resource, namespace, dry_run, .. } = record;
    let action = if matches!(&*record.action, "defer" | "") { FAILED_OPEN } else { &record.action };
    format!("{action} {dry_run} {resource}/{sub_resource} {namespace} {user:?} {name}")
}

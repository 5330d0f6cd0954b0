//! Adds records up, in memory that does not grow with the log.

use std::collections::{BTreeMap, HashMap, HashSet};

use compact_str::CompactString;
use jiff::Timestamp;
use serde::Serialize;

use super::audit::FAILED_OPEN;
use super::coverage::Coverage;
use super::record::Record;

/// Failures further apart than this belong to different outages.
const GAP_SECONDS: i64 = 60;
const MAX_KEYS: usize = 10_000;
const MAX_WINDOWS: usize = 100_000;
/// Objects held while they wait for their recheck. Beyond this they are only counted.
const MAX_WAITING: usize = 50_000;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report {
    pub(super) lines: u64,
    /// The lines that came from a proxy.
    pub(super) records: u64,
    pub(super) audit_events: u64,
    pub(super) coverage: Coverage,
    pub(super) totals: Totals,
    pub(super) outages: Vec<Window>,
    /// Of all fallbacks but dry runs.
    pub(super) by_action: Counts,
    pub(super) by_rule: Counts,
    pub(super) by_cause: Counts,
    pub(super) by_namespace: Counts,
    pub(super) by_user: Counts,
    /// By `rule action`.
    pub(super) shadows: Counts,
    pub(super) denied: Vec<Object>,
    pub(super) mutated: Vec<Object>,
    pub(super) never_rechecked: Vec<Object>,
    pub(super) left_to_failure_policy: Vec<Object>,
    pub(super) waived: Vec<Object>,
    pub(super) protected: Vec<Object>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Totals {
    pub(super) admitted: u64,
    pub(super) later_allowed: u64,
    pub(super) denied: u64,
    pub(super) mutated: u64,
    pub(super) never_rechecked: u64,
    pub(super) left_to_failure_policy: u64,
    pub(super) waived: u64,
    pub(super) protected: u64,
    pub(super) dry_runs: u64,
    /// Let through by a fallback, and then refused by something else. Only an audit log tells.
    pub(super) rejected_later: u64,
    /// Dropped by the proxy, or damaged since.
    pub(super) lost_records: u64,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Window {
    pub(super) start: Timestamp,
    pub(super) end: Timestamp,
    pub(super) failures: u64,
    pub(super) admitted: u64,
}

#[derive(Default, Serialize)]
pub(super) struct Counts(pub(super) BTreeMap<String, u64>);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Object {
    pub(super) time: Option<Timestamp>,
    pub(super) uid: String,
    pub(super) rule: Option<String>,
    pub(super) operation: String,
    pub(super) api_group: String,
    pub(super) resource: String,
    pub(super) namespace: String,
    pub(super) name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(super) generate_name: String,
    pub(super) user: String,
    /// The webhook's denial, or why there was no recheck.
    pub(super) message: Option<String>,
}

pub(super) struct Tally {
    report: Report,
    limit: usize,
    /// By the minute in which their failures fell.
    windows: BTreeMap<i64, Window>,
    /// By uid, each with the process that admitted it.
    waiting: HashMap<String, (CompactString, Object)>,
    /// Admitted and queued for a recheck, but not held in `waiting`.
    unlisted: u64,
    /// Rechecks whose fallback has not been read: it was rotated away, or comes in a later file.
    orphans: HashSet<String>,
}

impl Tally {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            report: Report::default(),
            limit,
            windows: BTreeMap::new(),
            waiting: HashMap::new(),
            unlisted: 0,
            orphans: HashSet::new(),
        }
    }

    pub(super) fn add(&mut self, record: &Record) {
        match &*record.event {
            "shadow" => {
                self.report.shadows.add(&format!(
                    "{} {}",
                    record.rule.as_deref().unwrap_or_default(),
                    record.action
                ));
            }
            "recheck" | "recheck_dropped" => self.recheck(record),
            _ if record.dry_run => self.report.totals.dry_runs += 1,
            _ => self.fallback(record),
        }
    }

    /// A write that the apiserver went on to reject did not get in, whatever the proxy said.
    pub(super) fn add_audited(&mut self, record: Record, is_rejected: bool) {
        if is_rejected && !record.dry_run && record.action != "deny" {
            self.report.totals.rejected_later += 1;
        } else {
            self.add(&record);
        }
    }

    fn fallback(&mut self, record: &Record) {
        let (report, abandoned) =
            (&mut self.report, record.event == "abandoned" && record.action.is_empty());
        report.by_action.add(if abandoned { "abandoned" } else { &record.action });
        report.by_rule.add(record.rule.as_deref().unwrap_or("(none)"));
        report.by_cause.add(if abandoned { "(caller left)" } else { &record.cause });
        report.by_namespace.add(if record.namespace.is_empty() {
            "(cluster)"
        } else {
            &record.namespace
        });
        report.by_user.add(&record.user);
        let admitted = matches!(&*record.action, "allow" | FAILED_OPEN)
            || (record.action == "remembered" && record.allowed);
        let totals = &mut report.totals;
        totals.admitted += u64::from(admitted && !self.orphans.contains(&*record.uid));
        let listed = match &*record.action {
            "waive" => Some((&mut totals.waived, &mut report.waived)),
            "protect" => Some((&mut totals.protected, &mut report.protected)),
            // Deferred, these two fail the request whatever the failurePolicy.
            "defer" | "" if !matches!(&*record.cause, "internalError" | "badPatch") => {
                Some((&mut totals.left_to_failure_policy, &mut report.left_to_failure_policy))
            }
            _ if !admitted || self.orphans.remove(&*record.uid) => None,
            _ if !record.recheck => {
                Some((&mut totals.never_rechecked, &mut report.never_rechecked))
            }
            _ => {
                if self.waiting.len() >= MAX_WAITING
                    || self
                        .waiting
                        .insert(
                            record.uid.to_string(),
                            (record.process.clone(), Object::of(record)),
                        )
                        .is_some()
                {
                    self.unlisted += 1;
                }
                None
            }
        };
        if let Some((count, list)) = listed {
            *count += 1;
            list.extend((list.len() < self.limit).then(|| Object::of(record)));
        }
        if !matches!(&*record.cause, "denial" | "patch")
            && let Some(time) = record.time
        {
            self.note_failure(time, admitted);
        }
    }

    fn recheck(&mut self, record: &Record) {
        // Another program's line may quote a recheck that a tenant has made up.
        let is_other =
            |(process, _): &(CompactString, _)| !process.is_empty() && *process != record.process;
        if self.waiting.get(&record.uid).is_some_and(is_other) {
            return;
        }
        let (report, admission) =
            (&mut self.report, self.waiting.remove(&record.uid).map(|it| it.1));
        let totals = &mut report.totals;
        if admission.is_none() && record.is_outside_period {
            return;
        } else if admission.is_none() && self.unlisted > 0 {
            self.unlisted -= 1;
        } else if admission.is_none() {
            totals.admitted += 1;
            self.orphans.extend((self.orphans.len() < MAX_WAITING).then(|| record.uid.to_string()));
        }
        let (count, list) = match &*record.verdict {
            "allowed" => return totals.later_allowed += 1,
            "denied" => (&mut totals.denied, &mut report.denied),
            "mutated" => (&mut totals.mutated, &mut report.mutated),
            _ => (&mut totals.never_rechecked, &mut report.never_rechecked),
        };
        *count += 1;
        if list.len() < self.limit {
            let rechecked = Object::of(record);
            list.push(Object {
                message: rechecked.message.clone(),
                ..admission.unwrap_or(rechecked)
            });
        }
    }

    fn note_failure(&mut self, time: Timestamp, admitted: bool) {
        let one = Window { start: time, end: time, failures: 1, admitted: admitted.into() };
        let minute = time.as_second().div_euclid(GAP_SECONDS);
        if let Some(window) = self.windows.get_mut(&minute) {
            window.absorb(&one);
        } else if self.windows.len() < MAX_WINDOWS {
            self.windows.insert(minute, one);
        }
    }

    pub(super) fn finish(self) -> Report {
        let mut report = self.report;
        for window in self.windows.into_values() {
            match report
                .outages
                .last_mut()
                .filter(|last| window.start.as_second() - last.end.as_second() <= GAP_SECONDS)
            {
                Some(last) => last.absorb(&window),
                None => report.outages.push(window),
            }
        }
        report.totals.never_rechecked += self.waiting.len() as u64 + self.unlisted;
        let still_waiting =
            |(_, object)| Object { message: Some("no recheck in these logs".into()), ..object };
        report.never_rechecked.extend(self.waiting.into_values().map(still_waiting));
        for list in [
            &mut report.denied,
            &mut report.mutated,
            &mut report.never_rechecked,
            &mut report.left_to_failure_policy,
        ] {
            list.sort_by(|a, b| (a.time, &a.uid).cmp(&(b.time, &b.uid)));
            list.truncate(self.limit);
        }
        report
    }
}

impl Report {
    /// Whether all that got in has since been allowed by the webhook, and nothing is missing.
    pub(crate) fn is_clear(&self) -> bool {
        let Totals { denied, mutated, never_rechecked, left_to_failure_policy, .. } = self.totals;
        denied + mutated + never_rechecked + left_to_failure_policy == 0
            && self.coverage.gaps.is_empty()
    }
}

impl Window {
    fn absorb(&mut self, other: &Self) {
        (self.start, self.end) = (self.start.min(other.start), self.end.max(other.end));
        self.failures += other.failures;
        self.admitted += other.admitted;
    }
}

impl Counts {
    fn add(&mut self, key: &str) {
        let key =
            if self.0.len() < MAX_KEYS || self.0.contains_key(key) { key } else { "(others)" };
        match self.0.get_mut(key) {
            Some(count) => *count += 1,
            None => drop(self.0.insert(key.into(), 1)),
        }
    }
}

impl Object {
    fn of(record: &Record) -> Self {
        let slash = if record.sub_resource.is_empty() { "" } else { "/" };
        Self {
            time: record.time,
            uid: record.uid.to_string(),
            rule: record.rule.as_deref().map(String::from),
            operation: record.operation.to_string(),
            api_group: record.api_group.to_string(),
            resource: format!("{}{slash}{}", record.resource, record.sub_resource),
            namespace: record.namespace.to_string(),
            name: record.name.to_string(),
            generate_name: record.generate_name.to_string(),
            user: record.user.to_string(),
            message: record.message.clone().or(record.reason.clone()),
        }
    }
}

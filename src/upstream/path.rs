//! What is kept for each path that reviews come to: its health, its probe, and what `status` shows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use super::callers::Callers;
use super::clock::Time;
use super::failure::{Failed, Failure};
use super::health::PathHealth;
use super::probe::Probe;
use crate::admission::Doubt;
use crate::net::peer::Holdings;
use crate::policy::Cause;
use crate::telemetry::log;

/// Paths come from requests, so there is a bound on them.
const MAX_PATHS: usize = 256;
const LONGEST_PATH: usize = 1024;
/// A path that is no longer called gets no verdict to clear its trouble, nor does a verdict clear
/// that of one which fails in part.
const SHOWN_FOR: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub(super) struct Paths(Mutex<HashMap<String, Arc<Path>, foldhash::fast::RandomState>>);

#[derive(Default)]
pub(super) struct Path {
    pub(super) name: String,
    pub(super) state: Mutex<PathState>,
    /// Wakes the reviews that wait, so that they look at the health again.
    pub(super) changed: Notify,
}

#[derive(Default)]
pub(super) struct PathState {
    pub(super) health: PathHealth,
    /// The webhook has given a verdict here.
    pub(super) is_served: bool,
    pub(super) callers: Callers,
    pub(super) probe: Option<Arc<Probe>>,
    /// Until then, or until the probe's first trial has ended, reviews are not sent.
    pub(super) held_until: Option<Time>,
    /// The replicas that have been logged as ejected.
    pub(super) ejected: Vec<u64>,
    pub(super) outage: Option<Outage>,
    /// The latest tick at which there was one.
    pub(super) outage_at: Option<Time>,
    pub(super) trouble: Option<Trouble>,
}

/// What has been done about the present outage.
#[derive(Default)]
pub(super) struct Outage {
    pub(super) failed_reviews: usize,
    /// When a review was last sent to look for the recovery, or else when the outage began.
    pub(super) tried_at: Time,
    /// The rules that answer at once.
    pub(super) open: Vec<String>,
}

/// The reviews that have lately got no verdict.
#[derive(Clone)]
pub(crate) struct Trouble {
    pub(crate) since: Timestamp,
    pub(crate) latest: Timestamp,
    pub(crate) reviews: u64,
    pub(crate) why: String,
    /// The webhook has answered something else since the latest one began, with no outage between.
    pub(crate) is_partial: bool,
    was_outage: bool,
}

impl Paths {
    pub(super) fn of(&self, name: &str) -> Arc<Path> {
        let (name, paths) = (&name[..name.floor_char_boundary(LONGEST_PATH)], &mut *self.0.lock());
        if let Some(path) = paths.get(name) {
            return path.clone();
        }
        if paths.len() >= MAX_PATHS {
            // A path that the webhook serves outlasts any number that it does not. Among those, one goes
            // that only the caller with the most paths uses.
            let mut held = Holdings::default();
            for path in paths.values() {
                path.state.lock().callers.peers().for_each(|peer| held.add(peer, 1));
            }
            let worth = |path: &&Arc<Path>| {
                let state = path.state.lock();
                let fewest = state.callers.peers().map(|peer| held.of(peer)).min();
                (
                    Arc::strong_count(path) > 1,
                    state.is_served,
                    fewest.map(Reverse),
                    state.health.used_at,
                )
            };
            let least = paths.values().min_by_key(worth).map(|path| path.name.clone());
            paths.remove(&least.unwrap_or_default());
        }
        let path = Arc::new(Path { name: name.into(), ..Path::default() });
        paths.insert(name.into(), path.clone());
        path
    }

    /// Anyone can post to a path that the webhook does not have, and a healthy webhook then answers with
    /// a 404, or with whatever else it serves there. That is no failure of the webhook's.
    pub(super) fn judge(&self, path: &Path, failed: Failed) -> Failed {
        let is_served = |path: &Path| path.state.lock().is_served;
        let is_unknown = match failed.failure {
            Failure::BadAnswer { status, .. } if !is_served(path) => {
                status == StatusCode::NOT_FOUND
                    || (status.as_u16() < 400 && self.all().iter().any(|it| is_served(it)))
            }
            _ => false,
        };
        if is_unknown { failed.with(Doubt::NoSuchPath.into()) } else { failed }
    }

    pub(super) fn all(&self) -> Vec<Arc<Path>> {
        self.0.lock().values().cloned().collect()
    }
}

impl PathState {
    pub(super) fn outage(&mut self, now: Time) -> &mut Outage {
        self.outage_at = Some(now);
        self.trouble.iter_mut().for_each(|it| (it.is_partial, it.was_outage) = (false, true));
        self.outage.get_or_insert_with(|| Outage { tried_at: now, ..Outage::default() })
    }

    pub(super) fn end_outage(&mut self, path: &str) {
        let Some(outage) = self.outage.take() else { return };
        for rule in outage.open {
            log::info("breaker_closed", json!({"rule": rule, "path": path}));
        }
    }

    /// `why` is `None` for a review that was never put to the webhook.
    pub(super) fn note_trouble(&mut self, why: Option<String>, is_partial: bool) {
        let now = Timestamp::now();
        let earlier = self.trouble.take().filter(Trouble::is_recent);
        let (since, reviews, earlier) =
            earlier.map_or((now, 0, None), |it| (it.since, it.reviews, Some(it.why)));
        let why = why.or(earlier).unwrap_or_else(|| "no answer".into());
        self.trouble = Some(Trouble {
            since,
            latest: now,
            reviews: reviews + 1,
            why,
            is_partial,
            was_outage: self.outage.is_some(),
        });
    }

    pub(super) fn note_verdict(&mut self) {
        self.is_served = true;
        // With no probes, nothing tells a failure in part from an outage that has ended.
        self.trouble.take_if(|trouble| trouble.was_outage || self.probe.is_none());
        self.trouble.iter_mut().for_each(|trouble| trouble.is_partial = true);
    }
}

impl Outage {
    pub(super) fn open(&mut self, rule: &str, path: &str, cause: Cause) {
        if !self.open.iter().any(|open| open == rule) {
            log::warn(
                "breaker_opened",
                json!({"rule": rule, "path": path, "cause": cause.as_str()}),
            );
            self.open.push(rule.into());
        }
    }
}

impl Trouble {
    pub(super) fn is_recent(&self) -> bool {
        self.latest.duration_until(Timestamp::now()) < SHOWN_FOR
    }
}

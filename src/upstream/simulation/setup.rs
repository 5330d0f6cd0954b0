//! What one run of the simulation is made of.

use std::ops::Range;

/// All times are in seconds.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) seed: u64,
    pub(super) replicas: usize,
    /// Besides a sidecar for each replica.
    pub(super) standbys: usize,
    pub(super) workers: usize,
    pub(super) is_time_sliced: bool,
    /// Whether it stops work on a review whose caller has left.
    pub(super) drops_abandoned: bool,
    pub(super) cost: f64,
    /// Reviews' costs are spread this far to either side, as a share of `cost`.
    pub(super) spread: f64,
    pub(super) probe_cost: f64,
    pub(super) probe_fault: Option<Fault>,
    pub(super) timeout: f64,
    pub(super) caller_timeout: f64,
    pub(super) paths: usize,
    /// Reviews a second, and bursts: when, and how many.
    pub(super) rate: f64,
    pub(super) bursts: Vec<(f64, usize)>,
    /// Objects that break their handler, and how many a second.
    pub(super) bad_objects: Option<(Fault, f64)>,
    pub(super) outage: Option<Outage>,
    pub(super) stall: Option<Range<f64>>,
    /// When the rules and the list of replicas are replaced.
    pub(super) reload: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Outage {
    pub(super) fault: Fault,
    /// How many of them.
    pub(super) replicas: usize,
    pub(super) during: Range<f64>,
}

/// How an object, the probe or a whole replica fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Hang,
    Reset,
}

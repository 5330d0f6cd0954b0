//! What the layers keep from one request to the next. Each part has its own lock.

mod breakers;
mod budgets;
mod failures;
mod gate;
mod hang_detector;
mod memory;
mod path_health;

use std::collections::HashMap;

pub(super) use self::breakers::{Breakers, Position};
pub(super) use self::budgets::Budgets;
pub(super) use self::failures::Failures;
pub(super) use self::gate::{Capacity, Claim, Gate, WAITING_BYTES};
pub(super) use self::hang_detector::HangDetector;
pub(super) use self::memory::Memory;
pub(super) use self::path_health::{HealthByPath, Kind, PathHealth};

/// By path, and then by rule.
type ByPath<T> = HashMap<String, HashMap<String, T>>;

const MAX_PATHS: usize = 1024;
const LONGEST_PATH: usize = 1024;

/// Paths come from requests, so there is a bound on them.
fn has_room<T>(paths: &ByPath<T>, path: &str) -> bool {
    paths.contains_key(path) || (paths.len() < MAX_PATHS && path.len() <= LONGEST_PATH)
}

//! The real binary, tested from outside. These need no cluster.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod bombs;
mod busy;
mod commands;
mod conditions;
mod connections;
mod discovery;
mod documented;
mod doubt;
mod drain;
mod fallback;
mod inject;
mod mismatch;
mod outages;
mod overload;
mod overrides;
mod presence;
mod probes;
mod rechecks;
mod records;
mod released;
mod reload;
mod replicas;
mod report;
mod soak;
mod standby;
mod stray;
mod structure;
#[path = "../support/mod.rs"]
mod support;
mod transparency;
mod unfit;

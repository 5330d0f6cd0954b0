//! The real binary, judged by a real apiserver and kubelet. `tests/cluster/run` provides them.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod api;
mod apiserver;
mod differential;
mod doctor;
mod incidents;
mod installation;
mod manifests;
mod monitoring;
mod patches;
mod rollout;
#[path = "../support/mod.rs"]
mod support;
mod survival;

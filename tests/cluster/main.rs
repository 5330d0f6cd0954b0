//! The real binary, judged by a real apiserver and kubelet. `tests/cluster/run` provides them.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod aftermath;
mod api;
mod apiserver;
mod busy;
mod certificates;
mod crashes;
mod differential;
mod doctor;
mod events;
mod expressions;
mod gitops;
mod incidents;
mod install;
mod installation;
mod manifests;
mod migration;
mod monitoring;
mod nodes;
mod patches;
mod picture;
mod platforms;
mod rehearsal;
mod require;
mod rollout;
mod standby;
#[path = "../support/mod.rs"]
mod support;
mod survival;
mod tutorial;
mod unreached;
mod upgrade;
mod wildcard;

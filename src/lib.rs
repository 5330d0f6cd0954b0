//! A TLS proxy that gives Kubernetes admission webhooks a per-rule fallback.
//!
//! The product is the `failopen` command. `docs/architecture.md` maps these modules.

// The image's build has no caller for what only the operator's commands use.
#![cfg_attr(not(feature = "operator"), allow(dead_code, unused_imports))]
#![forbid(unsafe_code)]

mod admission;
mod app;
mod audit;
mod cli;
mod cluster;
mod config;
mod control;
#[cfg(test)]
mod fixtures;
#[cfg(fuzzing)]
pub mod fuzz;
mod net;
mod policy;
mod proxy;
mod telemetry;
mod text;
mod tools;
mod upstream;
mod wire;
mod words;

pub use cli::main;

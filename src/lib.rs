//! A TLS proxy that gives Kubernetes admission webhooks a per-rule fallback.
//!
//! The product is the `failopen` command. `docs/architecture.md` maps these modules.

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
mod words;

pub use cli::main;

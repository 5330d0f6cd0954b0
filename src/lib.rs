//! A TLS proxy that gives Kubernetes admission webhooks a per-rule fallback.
//!
//! The product is the `failopen` command. `docs/architecture.md` maps these modules.

mod admin;
mod admission;
mod alarm;
mod app;
mod buffer;
mod cli;
mod cluster;
mod config;
mod drain;
#[cfg(test)]
mod fixtures;
#[cfg(fuzzing)]
pub mod fuzz;
mod log;
mod metrics;
mod policy;
mod proxy;
mod recheck;
mod reload;
mod runtime;
mod server;
mod socket;
mod text;
mod tls;
mod upstream;

pub use cli::main;

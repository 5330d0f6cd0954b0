//! What the operator's commands do, apart from their arguments and their printing.

pub(crate) mod client;
pub(crate) mod demo;
pub(crate) mod doctor;
pub(crate) mod drill;
pub(crate) mod explain;
mod fit;
mod fleet;
pub(crate) mod inject;
pub(crate) mod input;
pub(crate) mod install;
pub(crate) mod overrides;
mod pod;
mod question;
pub(crate) mod recheck;
pub(crate) mod report;
mod resources;
pub(crate) mod route;
pub(crate) mod status;
pub(crate) mod suggest;
pub(crate) mod suite;
mod webhook;

/// What ends a command. It is only ever printed, so nothing tells one kind from another.
pub(crate) type Error = Box<dyn std::error::Error>;

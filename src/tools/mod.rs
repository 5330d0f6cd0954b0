//! What the commands do, apart from their arguments and their printing.

pub(crate) mod client;
pub(crate) mod demo;
pub(crate) mod input;

#[cfg(feature = "operator")]
pub(crate) mod doctor;
#[cfg(feature = "operator")]
pub(crate) mod drill;
#[cfg(feature = "operator")]
pub(crate) mod explain;
#[cfg(feature = "operator")]
mod fit;
#[cfg(feature = "operator")]
mod fleet;
#[cfg(feature = "operator")]
pub(crate) mod inject;
#[cfg(feature = "operator")]
pub(crate) mod install;
#[cfg(feature = "operator")]
pub(crate) mod overrides;
#[cfg(feature = "operator")]
mod pod;
#[cfg(feature = "operator")]
mod question;
#[cfg(feature = "operator")]
pub(crate) mod recheck;
#[cfg(feature = "operator")]
pub(crate) mod report;
#[cfg(feature = "operator")]
mod resources;
#[cfg(feature = "operator")]
pub(crate) mod route;
#[cfg(feature = "operator")]
pub(crate) mod status;
#[cfg(feature = "operator")]
pub(crate) mod suggest;
#[cfg(feature = "operator")]
pub(crate) mod suite;
#[cfg(feature = "operator")]
mod webhook;

/// What ends a command. It is only ever printed, so nothing tells one kind from another.
pub(crate) type Error = Box<dyn std::error::Error>;

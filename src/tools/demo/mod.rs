//! Runs the real proxy in front of a built-in webhook, with no cluster.

#[cfg(feature = "operator")]
mod caller;
#[cfg(feature = "operator")]
mod rig;
#[cfg(feature = "operator")]
pub(crate) mod tour;
mod verdicts;
pub(crate) mod webhook;

/// Shows the user some lines, as they happen.
type Print = fn(&str) -> Result<(), super::Error>;

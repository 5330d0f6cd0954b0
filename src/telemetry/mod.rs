//! Where log records and metrics go.

pub(crate) mod log;
pub(crate) mod metrics;

//! What steers a running proxy from outside: reloads, and the admin port.

pub(crate) mod admin;
pub(crate) mod reload;

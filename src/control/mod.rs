//! What steers a running proxy: reloads, the admin port, and supervision.

pub(crate) mod admin;
pub(crate) mod reload;
pub(crate) mod supervisor;

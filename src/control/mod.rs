//! What steers a running proxy: reloads, the admin port, the operator's commands, and supervision.

pub(crate) mod admin;
pub(crate) mod operator;
pub(crate) mod reload;
pub(crate) mod supervisor;

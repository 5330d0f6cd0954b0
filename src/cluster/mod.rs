//! All that talks to the Kubernetes API. It only reads, and only when asked to.

mod inventory;
mod mirror;
pub(crate) mod pods;
mod watches;

pub(crate) use inventory::{Access, Inventory, Reached};
pub(crate) use mirror::Mirror;
pub(crate) use watches::{SecretPair, Watches, caller};

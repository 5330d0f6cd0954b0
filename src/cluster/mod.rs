//! All that talks to the Kubernetes API. It only does what it is asked to.

mod events;
mod inventory;
pub(crate) mod marks;
mod mirror;
pub(crate) mod pods;
mod watches;

pub(crate) use events::{EventWriter, Unwritten, Written};
pub(crate) use inventory::{Access, Inventory, Reached, collection, status_message};
pub(crate) use mirror::Mirror;
pub(crate) use watches::{SecretPair, Watches, caller};

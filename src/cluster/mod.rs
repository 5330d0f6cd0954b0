//! All that talks to the Kubernetes API. It only does what it is asked to.

mod error;
mod events;
mod inventory;
pub(crate) mod marks;
mod mirror;
pub(crate) mod pods;
mod watches;

pub(crate) use self::error::ApiError;
pub(crate) use self::events::{EventWriter, Unwritten, Written};
pub(crate) use self::inventory::{Access, Inventory, Reached, collection, status_message};
pub(crate) use self::mirror::Mirror;
pub(crate) use self::watches::{SecretPair, Watches, caller};

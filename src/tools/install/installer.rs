//! What every step of an install needs.

use std::time::Duration;

use crate::cluster::Inventory;

pub(crate) struct Installer<'a> {
    pub(crate) cluster: &'a Inventory,
    /// Shows a line.
    pub(crate) say: &'a dyn Fn(&str),
    /// How long a step may go without progress.
    pub(crate) timeout: Duration,
    pub(crate) is_dry: bool,
}

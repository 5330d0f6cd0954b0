//! What the checks have found about one webhook.

use serde::Serialize;

use crate::tools::route::Finding;

#[derive(Default, Serialize)]
pub(crate) struct Examination {
    pub(crate) configuration: String,
    pub(crate) webhook: String,
    pub(crate) proxied: bool,
    pub(crate) findings: Vec<Finding>,
    /// Risks that may be deliberate. They do not change the exit code.
    pub(crate) warnings: Vec<Finding>,
    /// What could not be checked, and why.
    pub(crate) unchecked: Vec<String>,
}

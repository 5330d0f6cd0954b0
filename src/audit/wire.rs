//! What the operator's commands ask a running proxy, and what it answers.

use serde::{Deserialize, Serialize};

use super::profile::Traffic;

#[derive(Deserialize, Serialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub(crate) enum Request {
    Traffic,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct TrafficAnswer {
    /// The file in force.
    pub(crate) config: String,
    pub(crate) traffic: Traffic,
}

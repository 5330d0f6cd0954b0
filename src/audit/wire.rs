//! What the operator's commands ask a running proxy, and what it answers.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::profile::Traffic;
use crate::cluster::pods::PodOnNode;

#[derive(Deserialize, Serialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub(crate) enum Request {
    Traffic,
    /// This and the next two are answered with a [`Status`].
    Status,
    /// A length of time, and not its end, so that no two clocks have to agree.
    Override {
        rule: String,
        action: Forced,
        millis: u64,
        user: String,
        reason: String,
        #[serde(default, rename = "evenIfAnswering")]
        even_if_answering: bool,
    },
    /// One rule's override, or all.
    Clear {
        rule: Option<String>,
        user: String,
    },
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Forced {
    Allow,
    Deny,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct TrafficAnswer {
    /// The file in force.
    pub(crate) config: String,
    pub(crate) traffic: Traffic,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) started: Timestamp,
    pub(crate) is_standby: bool,
    /// The port.
    pub(crate) listen: Option<u16>,
    /// How many it has answered or passed on.
    #[serde(default)]
    pub(crate) reviews: u64,
    /// Why it is not ready.
    pub(crate) unready: Option<String>,
    pub(crate) config_sha256: String,
    /// The sources whose latest version is unusable.
    pub(crate) failed_reloads: Vec<String>,
    pub(crate) certificate: Option<Certificate>,
    /// As in the `webhook_state` record, with its reason.
    pub(crate) webhook_state: String,
    pub(crate) webhook_reason: String,
    /// The paths on which reviews have lately got no verdict.
    pub(crate) failing: Vec<Failing>,
    /// The pods whose nodes it takes for lost.
    #[serde(default)]
    pub(crate) lost: Vec<PodOnNode>,
    pub(crate) rules: Vec<RuleStatus>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Certificate {
    pub(crate) serial: String,
    pub(crate) expires: Timestamp,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Failing {
    pub(crate) path: String,
    pub(crate) since: Timestamp,
    pub(crate) latest: Timestamp,
    pub(crate) reviews: u64,
    pub(crate) why: String,
    /// The webhook answers other reviews or the probe, so this is no outage.
    #[serde(default)]
    pub(crate) partial: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RuleStatus {
    pub(crate) name: String,
    /// `shadow` for a shadow rule.
    pub(crate) action: String,
    /// Whether it is answering at once, in an outage. `None` for a rule that never does.
    pub(crate) breaker_open: Option<bool>,
    pub(crate) budget: Option<BudgetLeft>,
    pub(crate) rechecks_pending: usize,
    #[serde(rename = "override")]
    pub(crate) overridden: Option<Set>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BudgetLeft {
    pub(crate) allows: Option<usize>,
    pub(crate) allows_left: Option<usize>,
    pub(crate) outage_seconds_left: Option<u64>,
    /// The lesser of the two, from 0 to 1.
    pub(crate) ratio: f64,
}

/// An override that is in force.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Set {
    pub(crate) action: Forced,
    /// As the command gave it. The apiserver's audit log has the proof.
    pub(crate) user: String,
    pub(crate) reason: String,
    pub(crate) until: Timestamp,
    #[serde(default)]
    pub(crate) even_if_answering: bool,
}

impl Forced {
    pub(crate) fn as_str(self) -> &'static str {
        if self == Self::Allow { "allow" } else { "deny" }
    }
}

impl std::fmt::Display for Set {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let scope = if self.even_if_answering { ", even if the webhook is answering," } else { "" };
        write!(f, "{}{scope}", self.action.as_str())
    }
}

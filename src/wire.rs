//! What the operator's commands ask a running proxy, and what it answers.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::audit::overridden::{ActiveOverride, OverrideTerms};
use crate::audit::profile::Traffic;
use crate::cluster::pods::PodOnNode;

#[derive(Deserialize, Serialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub(crate) enum Request {
    Traffic,
    /// Answered with a [`Status`], as `Override` and `Clear` are.
    Status,
    /// A released proxy knows `override`, but not its limits, and would open too much.
    #[serde(rename = "overrideWithin")]
    Override {
        rule: String,
        /// A length of time, and not its end, so that no two clocks have to agree.
        millis: u64,
        #[serde(flatten)]
        terms: OverrideTerms,
    },
    /// Until the time is up, a dry run that holds `token` is answered as in an outage. This is answered
    /// with each [`Drilled`] so far.
    Drill {
        token: String,
        millis: u64,
    },
    /// One rule's override, or all.
    Clear {
        rule: Option<String>,
        user: String,
    },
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
    pub(crate) locked: bool,
    #[serde(rename = "override")]
    pub(crate) overridden: Option<ActiveOverride>,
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

/// A review that a drill has caused.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Drilled {
    /// The number that followed the token.
    pub(crate) write: usize,
    pub(crate) path: String,
    pub(crate) rule: Option<String>,
    /// `None` if the call was deferred.
    pub(crate) allowed: Option<bool>,
    /// Why the rule's action was not taken.
    pub(crate) reason: Option<String>,
}

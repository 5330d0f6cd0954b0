//! What the operator's commands ask a running proxy, and what it answers.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::profile::Traffic;
use crate::cluster::pods::PodOnNode;

#[derive(Deserialize, Serialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub(crate) enum Request {
    Traffic,
    /// Answered with a [`Status`], as `Override` and `Clear` are.
    Status,
    /// Its name is new with its keys, since a proxy that ignored them would open too much.
    #[serde(rename = "overrideWithin")]
    Override {
        rule: String,
        /// A length of time, and not its end, so that no two clocks have to agree.
        millis: u64,
        #[serde(flatten)]
        terms: Terms,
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
    #[serde(default)]
    pub(crate) locked: bool,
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

/// What an override does.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Terms {
    pub(crate) action: Forced,
    /// As the command gave it. The apiserver's audit log has the proof.
    pub(crate) user: String,
    pub(crate) reason: String,
    #[serde(default)]
    pub(crate) even_if_answering: bool,
    #[serde(default)]
    pub(crate) namespaces: Vec<String>,
    #[serde(default)]
    pub(crate) resources: Vec<String>,
}

/// An override that is in force.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Set {
    #[serde(flatten)]
    pub(crate) terms: Terms,
    pub(crate) until: Timestamp,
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

impl Forced {
    pub(crate) fn as_str(self) -> &'static str {
        if self == Self::Allow { "allow" } else { "deny" }
    }
}

impl std::fmt::Display for Terms {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.action.as_str())?;
        for (word, list) in [("for", &self.resources), ("in", &self.namespaces)] {
            if !list.is_empty() {
                write!(f, " {word} {}", list.join(","))?;
            }
        }
        f.write_str(if self.even_if_answering { ", even if the webhook is answering," } else { "" })
    }
}

//! An override, as the operator gave it and as it is recorded.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Forced {
    Allow,
    Deny,
}

/// What an override does.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverrideTerms {
    pub(crate) action: Forced,
    /// As the command gave it. The apiserver's audit log has the proof.
    pub(crate) user: String,
    pub(crate) reason: String,
    pub(crate) even_if_answering: bool,
    pub(crate) namespaces: Vec<String>,
    pub(crate) resources: Vec<String>,
}

/// An override that is in force.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct ActiveOverride {
    #[serde(flatten)]
    pub(crate) terms: OverrideTerms,
    pub(crate) until: Timestamp,
}

impl Forced {
    pub(crate) fn as_str(self) -> &'static str {
        if self == Self::Allow { "allow" } else { "deny" }
    }
}

impl std::fmt::Display for OverrideTerms {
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

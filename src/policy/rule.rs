//! A rule, as the configuration spells it.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer};

use super::breaker::Breaker;
use super::budget::Budget;
use super::matcher::Matcher;
use super::mutate::Mutate;
use super::pointer::Pointer;
use super::waiver::Waiver;
use crate::config::value::{Flag, List, Span, words};

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    /// Unique. Appears in warnings, audit annotations, logs and metrics.
    pub(crate) name: String,
    /// The reviews that this rule is for. Absent: all.
    #[serde(default, rename = "match")]
    pub(crate) matcher: Matcher,
    /// Reviews to leave to later rules.
    #[serde(default)]
    pub(crate) except: List<Matcher>,
    /// How long the webhook gets. Required if the fallback can allow.
    pub(crate) timeout: Option<Span>,
    /// Stop waiting for a webhook that keeps failing.
    pub(crate) breaker: Option<Breaker>,
    /// What to answer when the webhook cannot.
    #[serde(default, deserialize_with = "action_or_fallback")]
    #[schemars(with = "ActionOrFallback")]
    pub(crate) fallback: Fallback,
    /// Only record what this rule would have done.
    #[serde(default)]
    pub(crate) shadow: Flag,
    /// Denials to turn into warnings.
    #[serde(default)]
    pub(crate) waive: List<Waiver>,
    /// JSON pointers that the webhook's patch may not change.
    #[serde(default)]
    pub(crate) protect: List<Pointer>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Fallback {
    /// Default: defer, which leaves the call to the webhook's failurePolicy.
    pub(crate) action: Action,
    /// The failures that the action applies to; others defer.
    pub(crate) causes: List<Cause>,
    /// Added to what the caller is told.
    pub(crate) message: Option<String>,
    /// A bound on allows.
    pub(crate) budget: Option<Budget>,
    /// A patch to add to an allow.
    pub(crate) mutate: Option<Mutate>,
    /// Answer as the webhook answered an equivalent review within this time.
    pub(crate) remember: Option<Span>,
    /// Put admitted reviews to the webhook again, as dry runs, once it is back.
    pub(crate) recheck: Flag,
}

words!(#[derive(Default)] Action { Allow = "allow", Deny = "deny", #[default] Defer = "defer" });

words!(
    /// Why a review has no verdict from the webhook.
    Cause {
        /// The rule's `timeout` passed.
        Timeout = "timeout",
        /// Refused, reset, or a failed TLS handshake.
        Unavailable = "unavailable",
        /// What the apiserver would count as a call failure.
        BadResponse = "badResponse",
        /// The caller's time ran out before the rule's `timeout`.
        CallerDeadline = "callerDeadline",
        /// Our own queue or buffers, or the webhook's 429.
        Overloaded = "overloaded",
        /// `allowed: false` with a code of 500 or more.
        InternalError = "internalError",
    }
);

impl Rule {
    pub(crate) fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        std::iter::once(&self.matcher).chain(self.except.iter())
    }

    /// Whether the rule acts on an answer of the webhook's own, or keeps it.
    pub(crate) fn reads_verdicts(&self) -> bool {
        !self.waive.is_empty() || !self.protect.is_empty() || self.fallback.remember.is_some()
    }
}

impl Fallback {
    pub(crate) fn can_allow(&self) -> bool {
        self.action == Action::Allow || self.remember.is_some()
    }

    pub(crate) fn covers(&self, cause: Cause) -> bool {
        self.covers_for(self.action, cause)
    }

    /// Whether `cause` may end in `action`. An allow has its own defaults under any rule.
    pub(super) fn covers_for(&self, action: Action, cause: Cause) -> bool {
        match action {
            _ if !self.causes.is_empty() => self.causes.contains(&cause),
            Action::Deny => cause != Cause::InternalError,
            Action::Allow | Action::Defer => {
                matches!(cause, Cause::Timeout | Cause::Unavailable | Cause::BadResponse)
            }
        }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only describes the two spellings to the schema")]
enum ActionOrFallback {
    Action(Action),
    Fallback(Fallback),
}

/// An untagged enum would do, but it hides the field at fault from error messages.
fn action_or_fallback<'de, D: Deserializer<'de>>(d: D) -> Result<Fallback, D::Error> {
    struct Either;

    impl<'de> Visitor<'de> for Either {
        type Value = Fallback;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("allow, deny, defer or a map with `action`")
        }

        fn visit_str<E: de::Error>(self, word: &str) -> Result<Fallback, E> {
            Ok(Fallback { action: word.parse().map_err(E::custom)?, ..Fallback::default() })
        }

        fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Fallback, A::Error> {
            Fallback::deserialize(MapAccessDeserializer::new(map))
        }
    }

    d.deserialize_any(Either)
}

//! A rule as the file spells it, and its compilation into one that cannot be invalid.

use std::convert::Infallible;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::fallback::{ActionOrFallback, Fallback, action_or_fallback};
use super::invalid::{Checked, Invalid, each, positive, require, within};
use super::matcher::Matcher;
use super::value::{Count, Flag, List, Span, scalar};
use crate::policy::{self, Pointer, Preset, Until, WholeMessage};

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    /// Unique. Appears in warnings, audit annotations, logs and metrics.
    name: String,
    /// The reviews that this rule is for. Absent: all.
    #[serde(default, rename = "match")]
    matcher: Matcher,
    /// Reviews to leave to later rules.
    #[serde(default)]
    except: List<Matcher>,
    /// How long the webhook may be silent. Required if the fallback can allow.
    timeout: Option<Span>,
    /// How the rule answers at once in an outage.
    breaker: Option<Breaker>,
    /// What to answer when the webhook cannot.
    #[serde(default, deserialize_with = "action_or_fallback")]
    #[schemars(with = "ActionOrFallback")]
    fallback: Fallback,
    /// Only record what this rule would have done.
    #[serde(default)]
    shadow: Flag,
    /// No override changes this rule.
    #[serde(default)]
    locked: Flag,
    /// Denials to turn into warnings.
    #[serde(default)]
    waive: List<Waiver>,
    /// JSON pointers that the webhook's patch may not change.
    #[serde(default)]
    protect: List<Pointer>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Breaker {
    /// Only once this many reviews have failed. Default 5, or none without a `breaker`.
    after: Count,
    /// Look for the recovery this often. Default 1s.
    retry_every: Span,
}

impl Default for Breaker {
    fn default() -> Self {
        Self { after: Count(5), retry_every: Span::seconds(1) }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
struct Waiver {
    /// A regular expression for the denial's whole message.
    message: Pattern,
    /// The last day (UTC), or an RFC 3339 time, on which it holds.
    until: Option<Until>,
}

#[derive(Clone, Debug, PartialEq)]
struct Pattern(String);

impl FromStr for Pattern {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

scalar!(Pattern, text, {"type": "string", "minLength": 1});
scalar!(Until, any, {"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}"});

impl Rule {
    /// `pattern_room` is the memory that is left for waivers and expressions.
    pub(super) fn compile(self, pattern_room: &mut usize) -> Checked<policy::Rule> {
        require(
            (1..=63).contains(&self.name.chars().count()) && !self.name.contains(char::is_control),
            "name",
            "write 1 to 63 characters on one line",
        )?;
        let matcher = within("match", self.matcher.compile())?;
        let is_anyones = matcher.preset == Some(Preset::Repair)
            && matcher.users.is_empty()
            && matcher.groups.is_empty();
        require(
            !is_anyones,
            "match.preset",
            "`repair` would let any tenant do these things; add the `users` or `groups` who are on call",
        )?;
        let except = each("except", self.except.0, |matcher| {
            let remedy = "is empty, so it would exclude everything; give it a key";
            require(matcher != Matcher::default(), "", remedy)?;
            matcher.compile()
        })?;
        let timeout = self.timeout.map(|timeout| positive(timeout, "timeout")).transpose()?;
        let fallback = self.fallback.compile(timeout, &matcher, pattern_room)?;
        let breaker = within("breaker", self.breaker.map(Breaker::compile).transpose())?;
        each("protect", &*self.protect, |pointer| {
            let remedy = "`*` only works in `changed`; name the field or its parent";
            require(!pointer.has_wildcard(), "", remedy)
        })?;
        let waive = each("waive", self.waive.0, |Waiver { message, until }| {
            let message = WholeMessage::new(&message.0, pattern_room);
            Ok(policy::Waiver {
                message: message.map_err(|why| Invalid::new("message", &why))?,
                until,
            })
        })?;
        Ok(policy::Rule {
            name: self.name,
            matcher,
            except,
            breaker: breaker.unwrap_or_default(),
            fallback,
            shadow: self.shadow.0,
            waive,
            protect: self.protect.0,
            locked: self.locked.0,
            overridden: None,
        })
    }
}

impl Breaker {
    fn compile(self) -> Checked<policy::Breaker> {
        let retry_every = positive(self.retry_every, "retryEvery")?;
        Ok(policy::Breaker { after: self.after.0, retry_every })
    }
}

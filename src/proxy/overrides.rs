//! Lays the operator's overrides over the configuration, and lifts each when its time is up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::snapshot::Snapshot;
use crate::audit::overridden::{ActiveOverride, Forced, OverrideTerms};
use crate::audit::{self, Event};
use crate::policy::Override;
use crate::text;
use crate::words::unknown;

/// Anything longer belongs in the configuration, where others can see it.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Overrides {
    state: Mutex<InForce>,
    /// What requests see: the loaded snapshot, with the overrides.
    pub(super) in_force: Arc<ArcSwap<Snapshot>>,
    changed: Notify,
}

struct InForce {
    loaded: Arc<Snapshot>,
    /// By the rule's name, with its end.
    sets: BTreeMap<String, (ActiveOverride, Instant)>,
}

impl Overrides {
    pub(super) fn new(loaded: Snapshot) -> Self {
        let loaded = Arc::new(loaded);
        Self {
            in_force: Arc::new(ArcSwap::new(loaded.clone())),
            state: Mutex::new(InForce { loaded, sets: BTreeMap::new() }),
            changed: Notify::new(),
        }
    }

    /// The snapshot without them.
    pub(super) fn loaded(&self) -> Arc<Snapshot> {
        self.state.lock().loaded.clone()
    }

    /// They outlast a reload, so that GitOps cannot revert them, unless their rule is gone or locked.
    pub(super) fn load(&self, next: Arc<Snapshot>) {
        self.state.lock().loaded = next.clone();
        self.end("its rule was removed or locked", |name, _| {
            next.rule(name).is_none_or(|rule| rule.shadow || rule.locked)
        });
    }

    pub(crate) fn set(
        &self,
        rule: &str,
        mut terms: OverrideTerms,
        length: Duration,
    ) -> Result<(), String> {
        let state = &mut *self.state.lock();
        check(&state.loaded, rule)?;
        if state.loaded.rule(rule).is_some_and(|rule| rule.locked) {
            return Err(format!(
                "`{rule}` is locked; only a change to the configuration can open it"
            ));
        } else if length.is_zero() || length > LONGEST {
            return Err("--for must be more than zero and at most 24h".into());
        }
        for text in [&mut terms.user, &mut terms.reason] {
            *text = text::inert(&text::clip(text, 200)).into_owned();
        }
        let set = ActiveOverride { terms, until: Timestamp::now() + length };
        compile(&set)?;
        audit::record(Event::Overridden { rule, set: &set });
        state.sets.insert(rule.into(), (set, Instant::now() + length));
        self.publish(state);
        self.changed.notify_one();
        Ok(())
    }

    /// One rule's, or all.
    pub(crate) fn clear(&self, rule: Option<&str>, user: &str) -> Result<(), String> {
        rule.map(|rule| check(&self.loaded(), rule)).transpose()?;
        self.end(&format!("cleared by {user}"), |name, _| rule.is_none_or(|rule| rule == name));
        Ok(())
    }

    pub(super) fn of(&self, rule: &str) -> Option<ActiveOverride> {
        self.state.lock().sets.get(rule).map(|(set, _)| set.clone())
    }

    /// Lifts each on time, for as long as it is polled.
    pub(crate) async fn expire(&self) {
        loop {
            let next = self.state.lock().sets.values().map(|(_, end)| *end).min();
            let next = next.unwrap_or(Instant::now() + LONGEST);
            if timeout_at(next, self.changed.notified()).await.is_err() {
                self.end("its time was up", |_, end| end <= Instant::now());
            }
        }
    }

    fn end(&self, why: &str, is_over: impl Fn(&str, Instant) -> bool) {
        let state = &mut *self.state.lock();
        let ended = Vec::from_iter(state.sets.extract_if(.., |rule, (_, end)| is_over(rule, *end)));
        self.publish(state);
        for (rule, _) in &ended {
            audit::record(Event::OverrideEnded { rule, why });
        }
    }

    fn publish(&self, InForce { loaded, sets }: &InForce) {
        let mut snapshot = loaded.clone();
        if !sets.is_empty() {
            let overridden = Arc::make_mut(&mut snapshot);
            overridden.without_overrides = Some(loaded.clone());
            for rule in &mut overridden.config.rules {
                rule.overridden = sets.get(&rule.name).and_then(|(set, _)| compile(set).ok());
            }
        }
        self.in_force.store(snapshot);
    }
}

fn compile(ActiveOverride { terms, until }: &ActiveOverride) -> Result<Override, String> {
    Ok(Override {
        allows: terms.action == Forced::Allow,
        even_if_answering: terms.even_if_answering,
        namespaces: terms.namespaces.iter().map(|it| it.parse()).collect::<Result<_, _>>()?,
        resources: terms.resources.iter().map(|it| it.parse()).collect::<Result<_, _>>()?,
        note: format!("overridden by {} until {until:.0}: {}", terms.user, terms.reason),
    })
}

fn check(snapshot: &Snapshot, rule: &str) -> Result<(), String> {
    let names: Vec<&str> = snapshot.config.rules.iter().map(|rule| rule.name.as_str()).collect();
    match snapshot.rule(rule) {
        None if names.is_empty() => Err("it has no rules to override".into()),
        None => Err(unknown("rule", rule, &names)),
        Some(found) if found.shadow => {
            Err(format!("`{rule}` is a shadow rule, which answers nothing"))
        }
        Some(_) => Ok(()),
    }
}

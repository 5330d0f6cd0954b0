//! Keeps a local copy of some objects. Losing the API leaves the last known state in place.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;
use crate::text;

/// Between attempts at a failing watch. Jitter adds up to as much again.
const LONGEST_DELAY: Duration = Duration::from_secs(3);
const BACK_OFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(LONGEST_DELAY)
    .with_jitter()
    .without_max_times();

/// A watch that has been failing for less than this still counts as current. That outlasts the
/// restart of one apiserver.
const CURRENT_FOR: Duration = Duration::from_secs(15);

struct Shared<T> {
    /// By name. `None` until the first list has come.
    objects: ArcSwapOption<BTreeMap<String, Arc<T>>>,
    /// Since when the watch has been failing, and the latest error.
    failing: Mutex<Option<(Instant, String)>>,
}

/// What is kept of each watched object. The watch ends with the last clone.
pub(crate) struct Mirror<T> {
    shared: Arc<Shared<T>>,
    task: Arc<Task>,
}

struct Task {
    label: String,
    handle: AbortHandle,
}

/// What to watch, and who to tell of a change.
pub(super) struct Plan {
    /// For logs and metrics.
    pub(super) label: String,
    pub(super) selection: watcher::Config,
    pub(super) runtime: tokio::runtime::Handle,
    pub(super) changed: SyncSender<()>,
}

impl<T> Mirror<T> {
    pub(crate) fn get(&self, name: &str) -> Option<Arc<T>> {
        self.shared.objects.load().as_ref()?.get(name).cloned()
    }

    pub(super) fn is_running(&self) -> bool {
        !self.task.handle.is_finished()
    }

    pub(super) fn all(&self) -> Option<Vec<Arc<T>>> {
        Some(self.shared.objects.load().as_ref()?.values().cloned().collect())
    }

    /// Why the copy may be out of date, if it may.
    pub(super) fn stale(&self) -> Option<String> {
        let is_listed = self.shared.objects.load().is_some();
        match &*self.shared.failing.lock() {
            Some((since, error)) if !is_listed || since.elapsed() > CURRENT_FOR => {
                Some(error.clone())
            }
            _ => (!is_listed).then(|| "the API has not answered yet".into()),
        }
    }
}

impl<T: Send + Sync + 'static> Mirror<T> {
    pub(super) fn watch<K>(
        plan: Plan,
        api: impl Fn(Client) -> Api<K> + Send + 'static,
        keep: impl Fn(K) -> T + Send + 'static,
    ) -> Self
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let shared =
            Arc::new(Shared { objects: ArcSwapOption::empty(), failing: Mutex::default() });
        let (label, runtime) = (plan.label.clone(), plan.runtime.clone());
        let handle = runtime.spawn(follow(plan, api, keep, shared.clone())).abort_handle();
        Self { shared, task: Arc::new(Task { label, handle }) }
    }
}

impl<T> Clone for Mirror<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), task: self.task.clone() }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.handle.abort();
        let _ = METRICS.api_watch_up.remove_label_values(&[&self.label]);
    }
}

async fn follow<K, T>(
    plan: Plan,
    api: impl Fn(Client) -> Api<K>,
    keep: impl Fn(K) -> T,
    shared: Arc<Shared<T>>,
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let up = || METRICS.api_watch_up.with_label_values(&[&plan.label]);
    let (mut failures, mut delays) = (0, BACK_OFF.build());
    loop {
        // A watch that resumes is silent about it, so after an error this starts afresh and lists.
        let error = match Client::try_default().await {
            Err(error) => text::chain(&error),
            Ok(client) => {
                // The short timeout bounds how long a dead connection can go unnoticed.
                let mut events =
                    pin!(watcher::watcher(api(client), plan.selection.clone().timeout(60)));
                let mut known = BTreeMap::new();
                loop {
                    match events.next().await {
                        Some(Ok(Event::Init)) => {
                            known.clear();
                            continue;
                        }
                        Some(Ok(Event::InitApply(object))) => {
                            known.insert(object.name_any(), Arc::new(keep(object)));
                            continue;
                        }
                        Some(Ok(Event::InitDone)) => {
                            up().set(1);
                            log::info("watching", json!({"watch": plan.label}));
                        }
                        Some(Ok(Event::Apply(object))) => {
                            drop(known.insert(object.name_any(), Arc::new(keep(object))))
                        }
                        Some(Ok(Event::Delete(object))) => drop(known.remove(&object.name_any())),
                        Some(Err(error)) => break text::chain(&error),
                        None => break "the watch ended".into(),
                    }
                    (failures, delays) = (0, BACK_OFF.build());
                    shared.objects.store(Some(Arc::new(known.clone())));
                    *shared.failing.lock() = None;
                    let _ = plan.changed.try_send(());
                }
            }
        };
        up().set(0);
        if failures % 20 == 0 {
            log::warn(
                "watch_failed",
                json!({"watch": plan.label, "error": error, "effect": "the last known state stays in force"}),
            );
        }
        failures += 1;
        shared.failing.lock().get_or_insert((Instant::now(), String::new())).1 = error;
        tokio::time::sleep(delays.next().unwrap_or(LONGEST_DELAY)).await;
    }
}

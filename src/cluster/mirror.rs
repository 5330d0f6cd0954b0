//! Keeps a local copy of watched Kubernetes objects. While the API is unreachable, the last known
//! state stays in place.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{FutureExt, StreamExt};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep};

use crate::telemetry::log;
use crate::telemetry::metrics::METRICS;
use crate::text;

/// The maximum delay between retries of a failing watch. Jitter can double it.
const MAX_DELAY: Duration = Duration::from_secs(3);
const BACK_OFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(MAX_DELAY)
    .with_jitter()
    .without_max_times();

/// A dead watch connection looks the same as one with no changes. So while `confirm` is being
/// called, the objects are listed again this often.
const RELIST_EVERY: Duration = Duration::from_secs(10);
/// How long the copy counts as current after the API last answered. It outlasts one failed relist.
const CURRENT_FOR: Duration = Duration::from_secs(25);

struct Shared<T> {
    /// By name. `None` until the first list has come.
    objects: ArcSwapOption<BTreeMap<String, Arc<T>>>,
    /// When the API last sent something, and the latest error since.
    last_contact: Mutex<(Option<Instant>, Option<String>)>,
    relist: Notify,
}

/// A local copy of the watched objects, each reduced to a `T`. The watch stops when the last clone
/// is dropped.
pub(crate) struct Mirror<T> {
    shared: Arc<Shared<T>>,
    task: Arc<Task>,
}

struct Task {
    label: String,
    handle: AbortHandle,
}

/// What to watch, and who to tell of a change.
pub(super) struct Subscription {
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

    /// `Ok` if the copy is known to be current, and otherwise the reason. It also requests a
    /// relist, so the copy stays current as long as this is called regularly.
    pub(super) fn confirm(&self) -> Result<(), String> {
        self.shared.relist.notify_one();
        match &*self.shared.last_contact.lock() {
            (Some(at), _) if at.elapsed() < CURRENT_FOR => Ok(()),
            (_, error) => Err(error.clone().unwrap_or("the API has not answered".into())),
        }
    }
}

impl<T: Send + Sync + 'static> Mirror<T> {
    pub(super) fn watch<K>(
        subscription: Subscription,
        api: impl Fn(Client) -> Api<K> + Send + 'static,
        keep: impl Fn(K) -> T + Send + 'static,
    ) -> Self
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let shared = Arc::new(Shared {
            objects: ArcSwapOption::empty(),
            last_contact: Mutex::default(),
            relist: Notify::new(),
        });
        let (label, runtime) = (subscription.label.clone(), subscription.runtime.clone());
        let handle = runtime.spawn(follow(subscription, api, keep, shared.clone())).abort_handle();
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
    subscription: Subscription,
    api: impl Fn(Client) -> Api<K>,
    keep: impl Fn(K) -> T,
    shared: Arc<Shared<T>>,
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let up = || METRICS.api_watch_up.with_label_values(&[&subscription.label]);
    let (mut failures, mut delays) = (0, BACK_OFF.build());
    let mut is_up = false;
    'attempts: loop {
        // A resumed watch sends no event to show that it has recovered, so after an error this
        // starts a new one, which lists first.
        let error = match super::inventory::own_client().await {
            Err(error) => text::chain(&error),
            Ok(client) => {
                // The short timeout bounds how long a dead connection can go unnoticed.
                let mut events =
                    pin!(watcher::watcher(api(client), subscription.selection.clone().timeout(60)));
                let (mut known, mut is_listed) = (BTreeMap::new(), false);
                let mut relist = pin!(sleep(RELIST_EVERY).then(|()| shared.relist.notified()));
                loop {
                    let event = tokio::select! {
                        event = events.next() => event,
                        () = &mut relist => match is_listed {
                            true => continue 'attempts,
                            false => break "the API has not answered".into(),
                        },
                    };
                    match event {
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
                            if !is_up {
                                log::info("watching", json!({"watch": subscription.label}));
                            }
                            (is_up, is_listed) = (true, true);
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
                    *shared.last_contact.lock() = (Some(Instant::now()), None);
                    let _ = subscription.changed.try_send(());
                }
            }
        };
        up().set(0);
        is_up = false;
        if failures % 20 == 0 {
            log::warn(
                "watch_failed",
                json!({"watch": subscription.label, "error": error, "effect": "the last known state stays in force"}),
            );
        }
        failures += 1;
        shared.last_contact.lock().1 = Some(error);
        sleep(delays.next().unwrap_or(MAX_DELAY)).await;
    }
}

//! Wakes the reloader when something may have changed. A hint says nothing about what.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use serde_json::json;
use tokio::time::Instant;

use crate::telemetry::log;

/// The backstop for file systems without events, and for folders that do not exist yet.
const POLL: Duration = Duration::from_millis(500);

/// A debounce: it merges the events of one update, and limits the work that a busy folder causes.
const PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Hints {
    pub(super) sender: SyncSender<()>,
    receiver: Receiver<()>,
    watcher: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
    pub(super) poll: Duration,
}

impl Hints {
    pub(super) fn new() -> Self {
        let (sender, receiver) = sync_channel(1);
        let hint = sender.clone();
        // Without the mask, our own reads would be events.
        let settings = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let watcher = RecommendedWatcher::new(move |_| _ = hint.try_send(()), settings)
            .inspect_err(|error| {
                log::warn(
                    "watch_failed",
                    json!({"error": error.to_string(), "effect": "files are polled instead"}),
                )
            });
        Self { sender, receiver, watcher: watcher.ok(), watched: BTreeSet::new(), poll: POLL }
    }

    pub(super) fn watch<'a>(&mut self, folders: impl Iterator<Item = &'a Path>) {
        let Some(watcher) = &mut self.watcher else { return };
        let mut wanted: BTreeSet<PathBuf> = folders.map(Into::into).collect();
        for gone in self.watched.difference(&wanted) {
            let _ = watcher.unwatch(gone);
        }
        wanted.retain(|folder| {
            self.watched.contains(folder)
                || watcher.watch(folder, RecursiveMode::NonRecursive).is_ok()
        });
        self.watched = wanted;
    }

    /// Blocks until a hint, the next poll, or `due`.
    pub(super) fn wait(&self, due: Option<Instant>) {
        let longest = due
            .map_or(self.poll, |due| due.saturating_duration_since(Instant::now()).min(self.poll));
        if self.receiver.recv_timeout(longest).is_ok() {
            std::thread::sleep(PAUSE);
            let _ = self.receiver.try_recv();
        }
    }
}

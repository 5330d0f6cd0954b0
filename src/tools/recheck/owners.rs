//! Finds the object at the top of a chain of owners, which is the one that somebody has to edit.

use std::num::NonZero;

use lru::LruCache;
use serde_json::Value;

use crate::cluster::Inventory;
use crate::config::address::is_object_name;
use crate::tools::inject::tree::{WORKLOADS, text};
use crate::tools::resources;

const LONGEST_CHAIN: usize = 8;

/// By the uid of the nearest owner.
pub(super) struct Owners(LruCache<String, Vec<String>>);

impl Owners {
    pub(super) fn new() -> Self {
        Self(LruCache::new(NonZero::new(1000).expect("not zero")))
    }

    /// Each as `Kind/name`, from the nearest to the highest that can be read.
    pub(super) async fn of(&mut self, cluster: &Inventory, metadata: &Value) -> Vec<String> {
        let mut next = controller(metadata).cloned();
        let (uid, mut chain) =
            (next.as_ref().map(|it| it["uid"].to_string()).unwrap_or_default(), Vec::new());
        if let Some(known) = self.0.get(&uid) {
            return known.clone();
        }
        while chain.len() < LONGEST_CHAIN
            && let Some(owner) = next
        {
            chain.push(format!("{}/{}", text(&owner["kind"]), text(&owner["name"])));
            next = above(cluster, &owner, metadata["namespace"].as_str()).await;
        }
        self.0.put(uid, chain.clone());
        chain
    }
}

/// The one of `chain` that `kubectl rollout restart` takes.
pub(super) fn workload(chain: &[String]) -> Option<String> {
    let is_it = |title: &&String| {
        title
            .split_once('/')
            .is_some_and(|(kind, name)| WORKLOADS.contains(&kind) && is_object_name(name))
    };
    chain.iter().find(is_it).cloned()
}

fn controller(metadata: &Value) -> Option<&Value> {
    let owners = metadata["ownerReferences"].as_array()?;
    owners.iter().find(|owner| owner["controller"] == true).or(owners.first())
}

async fn above(cluster: &Inventory, owner: &Value, namespace: Option<&str>) -> Option<Value> {
    // A tenant writes these, and they become a path that is read with the operator's rights.
    let is_plain = |text: &&str| {
        text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:/".contains(c))
            && !text.contains("..")
    };
    let api_version =
        owner["apiVersion"].as_str().filter(is_plain).filter(|it| it.matches('/').count() < 2)?;
    let name = owner["name"].as_str().filter(is_plain).filter(|name| !name.contains('/'))?;
    let resource = resources::served(cluster, api_version)
        .await
        .ok()?
        .into_iter()
        .find(|it| owner["kind"] == it.kind)?;
    let object: Value =
        cluster.get(&format!("{}/{name}", resource.path(namespace))).await.ok()??;
    controller(&object["metadata"]).cloned()
}

//! Finds the object at the top of a chain of owners, which is the one that somebody has to edit.

use std::num::NonZero;

use lru::LruCache;
use serde_json::Value;

use crate::cluster::Inventory;
use crate::tools::resources;

const LONGEST_CHAIN: usize = 8;

/// By the uid of the nearest owner.
pub(super) struct Owners(LruCache<String, String>);

impl Owners {
    pub(super) fn new() -> Self {
        Self(LruCache::new(NonZero::new(1000).expect("not zero")))
    }

    /// `Kind/name`, of the highest that can be read.
    pub(super) async fn top(&mut self, cluster: &Inventory, metadata: &Value) -> Option<String> {
        let mut owner = controller(metadata)?.clone();
        let uid = owner["uid"].to_string();
        if let Some(known) = self.0.get(&uid) {
            return Some(known.clone());
        }
        for _ in 0..LONGEST_CHAIN {
            let Some(higher) = above(cluster, &owner, metadata["namespace"].as_str()).await else {
                break;
            };
            owner = higher;
        }
        let title = format!("{}/{}", owner["kind"].as_str()?, owner["name"].as_str()?);
        self.0.put(uid, title.clone());
        Some(title)
    }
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

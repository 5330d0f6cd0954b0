//! Warns when the loss of one node or zone would take the webhook and every proxy with it.

use k8s_openapi::api::discovery::v1::Endpoint;
use serde::de::IgnoredAny;

use crate::cluster::Inventory;

/// The node or the zone that holds all of `ready`, if the cluster has another.
pub(super) async fn only_place(
    cluster: &Inventory,
    ready: &[&Endpoint],
) -> Result<Option<String>, String> {
    let only = |of: fn(&Endpoint) -> Option<&String>| {
        of(ready.first()?).filter(|first| ready.iter().all(|it| of(it) == Some(first)))
    };
    let zone = "topology.kubernetes.io/zone";
    let places = [
        only(|it| it.node_name.as_ref())
            .map(|it| (format!("node {it}"), format!("fieldSelector=metadata.name!={it}"))),
        only(|it| it.zone.as_ref())
            .map(|it| (format!("zone {it}"), format!("labelSelector={zone},{zone}!={it}"))),
    ];
    for (place, elsewhere) in places.into_iter().flatten() {
        if !cluster
            .list::<IgnoredAny>(&format!("/api/v1/nodes?limit=1&{elsewhere}"))
            .await?
            .is_empty()
        {
            return Ok(Some(place));
        }
    }
    Ok(None)
}

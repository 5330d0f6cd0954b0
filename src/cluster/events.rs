//! Writes Kubernetes Events.

use std::time::Duration;

use http::header::WARNING;
use serde_json::Value;
use tokio::time::timeout;

use super::inventory::{Inventory, status_message};
use crate::text;

/// A hung webhook may hold the write for as long as this.
const TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Default)]
pub(crate) struct EventWriter(Option<Inventory>);

#[derive(PartialEq)]
pub(crate) enum Written {
    Normally,
    /// The webhook is called for Events too, and a fallback answered for it.
    ByFallback,
}

pub(crate) enum Unwritten {
    /// It may work later, as when a webhook's outage is over.
    ForNow(String),
    ForGood(String),
}

impl EventWriter {
    /// An Event of the same name counts as this one, whose first answer was lost.
    pub(crate) async fn write(
        &mut self,
        namespace: &str,
        event: &Value,
    ) -> Result<Written, Unwritten> {
        let for_now = |error: kube::Error| Unwritten::ForNow(text::chain(&error));
        let cluster = match &mut self.0 {
            Some(cluster) => cluster,
            none => {
                none.insert(Inventory::of(super::inventory::own_client().await.map_err(for_now)?))
            }
        };
        let path = format!("/api/v1/namespaces/{namespace}/events");
        let sent = timeout(TIMEOUT, cluster.send(&path, Some(event.to_string().into()), 1 << 20));
        let answer = sent
            .await
            .unwrap_or(Err("the API has not answered".into()))
            .map_err(Unwritten::ForNow)?;
        let mut warnings = answer.headers().get_all(WARNING).iter();
        let by_fallback =
            warnings.any(|it| String::from_utf8_lossy(it.as_bytes()).contains("failopen: rule"));
        let why = || status_message(answer.body()).unwrap_or(answer.status().to_string());
        match answer.status().as_u16() {
            200..300 | 409 if by_fallback => Ok(Written::ByFallback),
            200..300 | 409 => Ok(Written::Normally),
            401 | 429 | 500.. => Err(Unwritten::ForNow(why())),
            _ => Err(Unwritten::ForGood(why())),
        }
    }
}

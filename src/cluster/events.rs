//! Writes Kubernetes Events, which are the only objects that the proxy ever writes.

use std::time::Duration;

use kube::Client;
use serde_json::Value;
use tokio::time::timeout;

use crate::text;

/// A hung webhook may hold the write for as long as this.
const TIMEOUT: Duration = Duration::from_secs(35);

#[derive(Default)]
pub(crate) struct EventWriter(Option<Client>);

pub(crate) enum Unwritten {
    /// It may work later, as when a webhook's outage is over.
    ForNow(String),
    ForGood(String),
}

impl EventWriter {
    /// An Event of the same name counts as this one, whose first answer was lost.
    pub(crate) async fn write(&mut self, namespace: &str, event: &Value) -> Result<(), Unwritten> {
        let for_now = |error: kube::Error| Unwritten::ForNow(text::chain(&error));
        let client = match &mut self.0 {
            Some(client) => client,
            none => none.insert(Client::try_default().await.map_err(for_now)?),
        };
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/events"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(event.to_string().into_bytes())
            .map_err(|error| Unwritten::ForGood(error.to_string()))?;
        match timeout(TIMEOUT, client.request_text(request)).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(kube::Error::Api(status))) => match status.code {
                409 => Ok(()),
                401 | 429 | 500.. => Err(Unwritten::ForNow(status.message)),
                _ => Err(Unwritten::ForGood(status.message)),
            },
            Ok(Err(error)) => Err(for_now(error)),
            Err(_) => Err(Unwritten::ForNow("the API has not answered".into())),
        }
    }
}

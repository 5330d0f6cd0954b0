//! Sets or clears an override in every proxy of a webhook.

use std::time::Duration;

use serde::de::IgnoredAny;
use tokio::time::timeout;

use super::fleet::Fleet;
use super::webhook::Configuration;
use crate::cluster::{Access, Inventory};
use crate::wire::{Request, Status};

/// For the apiserver to say who the caller is, once all else is ready.
const WAIT_FOR_NAME: Duration = Duration::from_millis(100);

/// Each pod, and its state afterwards. `request` is given the caller's name. `namespaces` are the
/// globs that it is for.
pub(crate) async fn send(
    access: &Access,
    webhook: &str,
    namespaces: &[String],
    request: impl FnOnce(String) -> Request,
) -> Result<Vec<(String, Result<Status, String>)>, String> {
    let cluster = Inventory::connect(access).await?;
    let asker = cluster.clone();
    let user = tokio::spawn(async move { asker.user().await });
    let fleet = Fleet::of(&cluster, &Configuration::all(&cluster).await?, webhook).await?;
    for name in namespaces.iter().filter(|it| !it.contains('*')) {
        // The caller may lack the right to read it.
        if let Ok(None) = cluster.get::<IgnoredAny>(&format!("/api/v1/namespaces/{name}")).await {
            return Err(format!(
                "--namespaces: there is no namespace {name}, so nothing has changed"
            ));
        }
    }
    let user = timeout(WAIT_FOR_NAME, user).await.ok().and_then(Result::ok).flatten();
    let user = user.unwrap_or_else(|| {
        format!("kubeconfig user {}", access.user().unwrap_or("unknown".into()))
    });
    Ok(fleet.ask(&cluster, &request(user)).await)
}

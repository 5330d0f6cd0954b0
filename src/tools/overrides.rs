//! Sets or clears an override in every proxy of a webhook.

use std::time::Duration;

use tokio::time::timeout;

use super::fleet::Fleet;
use super::webhook::Configuration;
use crate::audit::wire::{Request, Status};
use crate::cluster::{Access, Inventory};

/// For the apiserver to say who the caller is, once all else is ready.
const WAIT_FOR_NAME: Duration = Duration::from_millis(100);

/// Each pod, and its state afterwards. `request` is given the caller's name.
pub(crate) async fn send(
    access: &Access,
    webhook: &str,
    request: impl FnOnce(String) -> Request,
) -> Result<Vec<(String, Result<Status, String>)>, String> {
    let cluster = Inventory::connect(access).await?;
    let asker = cluster.clone();
    let user = tokio::spawn(async move { asker.user().await });
    let fleet = Fleet::of(&cluster, &Configuration::all(&cluster).await?, webhook).await?;
    let user = timeout(WAIT_FOR_NAME, user).await.ok().and_then(Result::ok).flatten();
    let user = user.unwrap_or_else(|| {
        format!("kubeconfig user {}", access.user().unwrap_or("unknown".into()))
    });
    Ok(fleet.ask(&cluster, &request(user)).await)
}

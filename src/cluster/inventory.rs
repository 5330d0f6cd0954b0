//! One-off reads of a cluster, for `doctor`.

use std::path::Path;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::de::DeserializeOwned;

use crate::text;

const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Inventory(Client);

#[derive(serde::Deserialize)]
struct List<T> {
    items: Vec<T>,
}

impl Inventory {
    pub(crate) async fn connect(
        kubeconfig: Option<&Path>,
        context: Option<String>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let config = match kubeconfig {
            Some(path) => {
                Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
            }
            None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
            None => Config::infer().await?,
        };
        Ok(Self(config.try_into()?))
    }

    /// The object at an API path; `None` if there is none.
    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, String> {
        self.read(path, |request| self.0.request(request)).await
    }

    /// The same, for what is not an object, such as a log.
    pub(crate) async fn text(&self, path: &str) -> Result<Option<String>, String> {
        self.read(path, |request| self.0.request_text(request)).await
    }

    async fn read<T, F: Future<Output = kube::Result<T>>>(
        &self,
        path: &str,
        send: impl FnOnce(http::Request<Vec<u8>>) -> F,
    ) -> Result<Option<T>, String> {
        let request = http::Request::get(path)
            .body(Vec::new())
            .map_err(|error| format!("{path}: {error}"))?;
        match tokio::time::timeout(TIMEOUT, send(request)).await {
            Ok(Ok(object)) => Ok(Some(object)),
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(None),
            Ok(Err(kube::Error::Api(status))) => Err(status.message),
            Ok(Err(error)) => Err(format!("{path}: {}", text::chain(&error))),
            Err(_) => Err(format!("{path}: no answer in {} s", TIMEOUT.as_secs())),
        }
    }

    pub(crate) async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>, String> {
        Ok(self.get::<List<T>>(path).await?.map(|list| list.items).unwrap_or_default())
    }
}

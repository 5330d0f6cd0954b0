//! A pod behind a webhook's Service, and its proxy.

use crate::config::Config;
use crate::policy::Labels;
use crate::tools::pod::{Container, PodSpec, flag};

/// A pod that the Service selects.
pub(super) struct Member {
    pub(super) labels: Labels,
    pub(super) spec: PodSpec,
    pub(super) proxy: Option<Proxy>,
}

pub(super) struct Proxy {
    pub(super) container: Container,
    /// `Err` if the configuration could not be read; `Ok(Err)` if it was read and is invalid.
    pub(super) config: Result<Result<Config, String>, String>,
    /// Its ConfigMap is no longer as `inject` wrote it.
    pub(super) is_edited: bool,
}

impl Member {
    pub(super) fn is_standby(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| flag(&proxy.container, "--standby").is_some())
    }
}

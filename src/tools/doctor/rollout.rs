//! Checks that the proxy has reached the pods. A stalled rollout leaves the old pods serving, so
//! nothing else shows it.

use k8s_openapi::api::discovery::v1::Endpoint;

use super::examination::Examination;
use crate::tools::pod::{Pod, find_proxy};

#[derive(Default)]
pub(super) struct Rollout {
    /// Each pod whose proxy cannot run, and why.
    stuck: Vec<(String, String)>,
    /// The ready pods that have no proxy, if any other pod has one.
    unprotected: Vec<String>,
}

impl Rollout {
    pub(super) fn of(pods: &[Pod], ready: &[&Endpoint]) -> Self {
        let (mut rollout, mut has_proxy) = (Self::default(), false);
        for pod in pods {
            let name = pod.metadata.name.clone().unwrap_or_default();
            if let Some((proxy, _)) = find_proxy(&pod.spec) {
                has_proxy = true;
                rollout.stuck.extend(pod.status.stuck(&proxy.name).map(|why| (name, why.into())));
            } else if ready
                .iter()
                .flat_map(|it| &it.target_ref)
                .any(|it| it.name == pod.metadata.name)
            {
                rollout.unprotected.push(name);
            }
        }
        if has_proxy { rollout } else { Self::default() }
    }
}

impl Examination {
    pub(super) fn check_rollout(&mut self, Rollout { stuck, unprotected }: &Rollout) {
        for (pod, why) in stuck {
            self.add_finding(
                "not-running",
                format!("the proxy in pod {pod} is not running: {why}"),
                "check its image and pull secrets; `kubectl describe pod` has the details",
            );
        }
        if !unprotected.is_empty() {
            self.add_finding(
                "unprotected-pods",
                format!("calls still go to pods that have no proxy: {}", unprotected.join(", ")),
                "wait for the rollout, or find why it has stalled (kubectl rollout status)",
            );
        }
    }
}

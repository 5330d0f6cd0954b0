//! Flags that describe the proxy's own pod. They are not in the configuration file, because users
//! own that file and a standby shares it with the sidecars.

use std::net::IpAddr;

use crate::config::address::{HostName, is_object_name};
use crate::policy::Home;

#[derive(clap::Args, Clone, Default)]
#[command(about = None, long_about = None)]
pub(crate) struct Placement {
    /// Run as a standby: a proxy-only pod of this Service, which forwards to the Service's webhook pods
    #[arg(long, value_name = "SERVICE", value_parser = service_name)]
    pub(super) standby: Option<String>,
    /// The Service of this pod. A sidecar asks its other pods when its own webhook fails; any other proxy
    /// watches them for a lost node
    #[arg(long, env = "FAILOPEN_SERVICE", value_name = "SERVICE", value_parser = service_name)]
    pub(super) service: Option<String>,
    /// Refuse a certificate that is not for this name, such as webhook.policy.svc
    #[arg(long, env = "FAILOPEN_SERVER_NAME", value_name = "NAME")]
    pub(super) server_name: Option<HostName>,
    /// The pod's address, which is tried if the webhook does not listen on loopback
    #[arg(long, env = "FAILOPEN_POD_IP", value_name = "IP")]
    pub(super) pod_ip: Option<IpAddr>,
    /// The pod's namespace, if --server-name does not give it
    #[arg(long, env = "FAILOPEN_POD_NAMESPACE", value_name = "NAME")]
    pod_namespace: Option<String>,
    /// For `preset: own`: the name of the webhook's Deployment, StatefulSet or DaemonSet
    #[arg(long, env = "FAILOPEN_WORKLOAD", value_name = "NAME")]
    workload: Option<String>,
    /// For `preset: own`: the name of the webhook's ServiceAccount
    #[arg(long, env = "FAILOPEN_ACCOUNT", value_name = "NAME")]
    account: Option<String>,
}

impl Placement {
    /// The namespace comes from a flag, since the pod may have no service account mounted to read it from.
    pub(super) fn home(&self) -> Option<Home> {
        let namespace = self.pod_namespace.clone().or_else(|| {
            let name = self.server_name.as_ref()?.0.to_str();
            Some(name.strip_suffix(".svc")?.split_once('.')?.1.into())
        })?;
        let [workload, account] =
            [&self.workload, &self.account].map(|it| it.clone().unwrap_or_default());
        Some(Home { namespace, workload, account })
    }
}

fn service_name(text: &str) -> Result<String, &'static str> {
    let name = is_object_name(text).then(|| text.into());
    name.ok_or("give the Service's name alone; it must be in this pod's namespace")
}

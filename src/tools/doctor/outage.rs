//! Checks that the webhook behind the proxy answers. A proxy stays ready during an outage, so the
//! Service's endpoints do not show one.

use std::collections::BTreeMap;

use k8s_openapi::api::admissionregistration::v1::ServiceReference;
use serde_json::Value;

use super::examination::Examination;
use crate::cluster::{Inventory, Reached};
use crate::text::counted;

/// How far back the proxies' logs are read.
const RECENT_SECONDS: u32 = 30;
const MAX_PODS: usize = 10;

/// The number of recent reviews on which the webhook gave no verdict, by cause.
pub(super) type Failures = Result<BTreeMap<String, usize>, String>;

/// Counts the recent fallbacks in the proxies' logs. Each of `proxies` is a pod name and a
/// container name.
pub(super) async fn recent_failures(
    cluster: &Inventory,
    base: &str,
    proxies: &[(String, String)],
) -> Failures {
    let mut failures = BTreeMap::new();
    for (pod, container) in proxies.iter().take(MAX_PODS) {
        let path = format!(
            "{base}/pods/{pod}/log?container={container}&sinceSeconds={RECENT_SECONDS}&tailLines=2000"
        );
        let log = cluster.text(&path).await?.unwrap_or_default();
        for record in log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
            // Only these causes show a failing webhook. A tenant can trigger the others at will.
            let cause = record["cause"]
                .as_str()
                .filter(|it| ["timeout", "unavailable", "badResponse"].contains(it));
            if record["event"] == "fallback"
                && let Some(cause) = cause
            {
                *failures.entry(cause.into()).or_default() += 1;
            }
        }
    }
    Ok(failures)
}

/// Sends a GET to the webhook's Service. It is not a review, so the proxy only forwards it. Any
/// response from the webhook counts as an answer.
pub(super) async fn ask(cluster: &Inventory, service: &ServiceReference) -> Reached {
    let ServiceReference { namespace, name, path, port } = service;
    let (path, port) = (path.as_deref().unwrap_or("/"), port.unwrap_or(443));
    cluster
        .reach(
            &format!("/api/v1/namespaces/{namespace}/services/https:{name}:{port}/proxy{path}"),
            5,
        )
        .await
}

impl Examination {
    pub(super) fn check_webhook_answers(&mut self, failures: &Failures, probe: Option<&Reached>) {
        const FIX: &str = "look at the webhook's own pods and logs; meanwhile the rules decide";
        match failures {
            Ok(failures) if failures.is_empty() => {}
            Ok(failures) => {
                let causes: Vec<&str> = failures.keys().map(String::as_str).collect();
                let reviews = counted(failures.values().sum::<usize>(), "review");
                let problem = format!(
                    "in the last {RECENT_SECONDS} s the webhook gave no verdict on {reviews} ({})",
                    causes.join(", ")
                );
                self.add_finding("falling-back", problem, FIX);
            }
            Err(why) => self.unchecked.push(format!("the proxies' recent fallbacks: {why}")),
        }
        match probe {
            Some(Reached::Silence(seconds)) => {
                self.add_finding(
                    "webhook-down",
                    format!("a request through the proxy got no answer in {seconds} s"),
                    FIX,
                );
            }
            Some(Reached::Status(message)) if message.starts_with("failopen: ") => {
                self.add_finding("webhook-down", message.trim_start_matches("failopen: "), FIX);
            }
            Some(Reached::Status(why)) => {
                self.unchecked.push(format!("whether the webhook answers: {why}"))
            }
            Some(Reached::Answer) | None => {}
        }
    }
}

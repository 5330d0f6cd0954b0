//! Refuses a webhook that shares its port with an APIService.

use serde_json::Value;

use super::callers;
use super::discover::Target;
use super::stream::Stream;
use super::tree::{list, selects, target_port, title};
use super::unfit::{USE_THE_CHART, through_the_aggregator};

/// The proxy cannot pass on the aggregator's client certificate, and does not stream watches.
pub(super) fn check_api_services(
    stream: &Stream,
    service: &Value,
    target: &Target,
) -> Result<(), String> {
    if callers::webhooks(stream, service).next().is_none()
        && let Some(why) = through_the_aggregator(stream)
    {
        return Err(why);
    }
    let is_webhook = |port: &Value| {
        *target_port(port) == target.port
            || target.port_name.as_ref().is_some_and(|it| target_port(port) == it)
    };
    for api in stream.objects.iter().filter(|it| it["kind"] == "APIService") {
        let called = &api["spec"]["service"];
        let number = called["port"].as_u64().unwrap_or(443);
        let shares_the_port = stream.objects.iter().any(|service| {
            service["kind"] == "Service"
                && callers::is_called(called, service)
                && selects(service, &stream.objects[target.workload])
                && list(&service["spec"]["ports"])
                    .iter()
                    .any(|it| it["port"] == number && is_webhook(it))
        });
        if shares_the_port {
            return Err(format!(
                "{} is served on the webhook's port, and needs the apiserver's client certificate and streamed watches, which do not pass the proxy; {USE_THE_CHART}",
                title(api)
            ));
        }
    }
    Ok(())
}

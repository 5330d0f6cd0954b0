//! Copies the webhook's readiness probe into the proxy's configuration.

use serde_json::{Value, json};

use super::tree::list;

/// The `upstream.readiness` for this container. Null if it has no readiness probe, or one that only
/// checks that `port` is open. The error says why the probe cannot be copied.
pub(super) fn readiness(container: &Value, port: u16) -> Result<Value, &'static str> {
    let probe = &container["readinessProbe"];
    let Some(kind) = ["httpGet", "tcpSocket"].into_iter().find(|kind| probe[kind].is_object())
    else {
        return if probe.is_null() {
            Ok(Value::Null)
        } else {
            Err("is neither httpGet nor tcpSocket")
        };
    };
    let handler = &probe[kind];
    let declared = list(&container["ports"]).iter().find(|it| it["name"] == handler["port"]);
    let number = handler["port"].as_u64().or(declared.and_then(|it| it["containerPort"].as_u64()));
    let number = number.ok_or("names a port that the container does not declare")?;
    if !matches!(handler["host"].as_str(), None | Some("" | "localhost" | "127.0.0.1")) {
        return Err("calls another host");
    } else if kind == "tcpSocket" && number == u64::from(port) {
        return Ok(Value::Null);
    }
    let mut copy = json!({kind: {"port": number}});
    for key in ["path", "scheme", "httpHeaders"] {
        if handler[key].as_str().is_some_and(|text| !text.is_empty())
            || !list(&handler[key]).is_empty()
        {
            copy[kind][key] = handler[key].clone();
        }
    }
    for key in ["periodSeconds", "timeoutSeconds"] {
        if probe[key].as_u64() > Some(0) {
            copy[key] = probe[key].clone();
        }
    }
    Ok(copy)
}

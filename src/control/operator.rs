//! Answers the operator's commands, which come through the [channel](crate::net::channel).

use serde_json::{Value, json};

use crate::audit::wire::{Request, TrafficAnswer};
use crate::proxy::Proxy;

/// JSON in, JSON out. A failure is `{"error": TEXT}`.
pub(crate) fn answer(proxy: &Proxy, request: &[u8]) -> Vec<u8> {
    let answer: Value = match serde_json::from_slice(request) {
        Ok(Request::Traffic) => {
            json!(TrafficAnswer {
                config: proxy.snapshot().config_text.to_string(),
                traffic: proxy.profile.traffic()
            })
        }
        Err(_) => {
            json!({"error": "the proxy does not know this request; give it an image as new as this command"})
        }
    };
    answer.to_string().into()
}

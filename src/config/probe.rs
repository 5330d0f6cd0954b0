//! `upstream.readiness`: the webhook's readiness probe, in the words of a pod's spec.

use std::str::FromStr;
use std::time::Duration;

use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;

use super::address::Port;
use super::value::{Count, List, scalar};
use crate::words::words;

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Probe {
    /// Passes on a status from 200 to 399.
    pub(crate) http_get: Option<HttpGet>,
    /// Passes if the port accepts a connection.
    pub(super) tcp_socket: Option<TcpSocket>,
    /// How often to probe a ready webhook. Default 10.
    period_seconds: Option<Count>,
    /// Default 1.
    timeout_seconds: Option<Count>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct HttpGet {
    port: Port,
    /// Default "/".
    pub(crate) path: Option<Path>,
    /// Default HTTP. As with the kubelet, HTTPS is not verified.
    pub(crate) scheme: Option<Scheme>,
    #[serde(default)]
    pub(crate) http_headers: List<Header>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub(super) struct TcpSocket {
    port: Port,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    pub(crate) name: Name,
    pub(crate) value: Text,
}

words!(Scheme { Http = "HTTP", Https = "HTTPS" });
scalar!(Scheme);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Path(pub(crate) PathAndQuery);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name(pub(crate) HeaderName);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Text(pub(crate) HeaderValue);

scalar!(Path, text, {"type": "string"});
scalar!(Name, text, {"type": "string"});
scalar!(Text, any, {"type": ["string", "number", "boolean"]});

impl Probe {
    pub(crate) fn port(&self) -> u16 {
        let http = self.http_get.as_ref().map(|get| get.port);
        http.or(self.tcp_socket.as_ref().map(|tcp| tcp.port)).map_or(0, |port| port.0)
    }

    pub(crate) fn period(&self) -> Duration {
        Duration::from_secs(self.period_seconds.map_or(10, |seconds| seconds.0 as u64))
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.map_or(1, |seconds| seconds.0 as u64))
    }
}

impl FromStr for Path {
    type Err = &'static str;

    /// Like the kubelet, it supplies the leading slash.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = format!("/{}", text.strip_prefix('/').unwrap_or(text)).parse();
        path.map(Self).map_err(|_| "this is not a URL's path; write it like /readyz")
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self).map_err(|_| "this is not a header's name; write it like X-Probe")
    }
}

impl FromStr for Text {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self).map_err(|_| "a header cannot hold control characters; remove them")
    }
}

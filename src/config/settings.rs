//! Every setting but the rules, with its default.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::address::{HostName, Listen, Port, Url, WebhookRef};
use super::probe::Probe;
use super::rule;
use super::value::{Count, Flag, List, Size, Span, scalar};
use crate::policy::{Home, Reason, Rule};
use crate::words::words;

/// The configuration of failopen.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, bound = "R: Deserialize<'de>")]
#[schemars(rename = "Config", bound = "R: JsonSchema")]
pub(crate) struct Config<R = Rule> {
    /// The format of this file.
    pub(super) version: Version,
    /// Where the apiserver calls, over TLS. Default ":9543". A change needs a restart.
    #[serde(default = "default_listen")]
    pub(crate) listen: Listen,
    /// Probes, metrics and the drain, over plain HTTP. Default ":9544". A change needs a restart.
    #[serde(default = "default_admin")]
    pub(crate) admin: Listen,
    #[serde(default)]
    pub(crate) tls: Tls,
    pub(crate) upstream: Upstream,
    #[serde(default)]
    pub(crate) limits: Limits,
    #[serde(default)]
    pub(crate) shutdown: Shutdown,
    #[serde(default)]
    pub(crate) record: Recording,
    /// The first rule that matches a review decides what happens if the webhook fails.
    #[serde(default)]
    #[schemars(with = "Option<Vec<R>>")]
    pub(crate) rules: Vec<R>,
}

/// A configuration that has been parsed but not checked.
pub(super) type File = Config<rule::Rule>;

words!(Version { One = "1" });

scalar!(Version, any, {"enum": [1, "1"]});

/// The certificate that the apiserver sees.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Tls {
    /// The certificate chain in PEM, leaf first.
    pub(crate) cert_file: PathBuf,
    /// Its private key in PEM.
    pub(crate) key_file: PathBuf,
    /// Callers must present a certificate from this CA.
    #[serde(rename = "clientCAFile")]
    pub(crate) client_ca_file: Option<PathBuf>,
    /// Watch the pair through the API instead of reading files.
    pub(crate) secret: Option<SecretRef>,
    /// Prefer the pair that the caBundles of these webhook configurations trust.
    pub(crate) trusted_by: List<WebhookRef>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct SecretRef {
    pub(crate) name: String,
    /// Default: the proxy's own namespace.
    pub(crate) namespace: Option<String>,
    /// Default: tls.crt, or else another usual name that the Secret has.
    pub(crate) cert_key: Option<String>,
    /// Default: the usual name of the private key for that certificate, such as tls.key.
    pub(crate) key_key: Option<String>,
}

/// The webhook.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Upstream {
    /// Its scheme, host and port. http:// only on loopback.
    pub(crate) url: Url,
    /// Verifies its certificate. Required off loopback; on loopback, absent means unverified.
    pub(crate) ca_file: Option<PathBuf>,
    /// The name to expect in its certificate. Default: the host of `url`.
    pub(crate) server_name: Option<HostName>,
    /// A certificate to present to it.
    pub(crate) client_cert_file: Option<PathBuf>,
    /// The key of `clientCertFile`.
    pub(crate) client_key_file: Option<PathBuf>,
    /// The most calls at one replica at once; more wait their turn. Default 256.
    #[serde(default = "default_max_in_flight")]
    pub(crate) max_in_flight: Count,
    /// Other replicas to ask before falling back.
    pub(crate) replicas: Option<Replicas>,
    /// For a sidecar: a webhook that has restarted gets no review until this probe passes.
    pub(crate) readiness: Option<Probe>,
    /// How long after an outage the webhook may answer without its policies. An allow in a recheck
    /// counts only after that time. Default 30s.
    #[serde(default = "default_warm_up")]
    pub(crate) warm_up: Span,
    /// A proxy with a pod of its own marks a pod unready when its node is lost. Default true.
    #[serde(default = "default_mark_lost")]
    pub(crate) mark_lost: Flag,
    /// The Service of a proxy that has a Deployment of its own.
    #[serde(skip)]
    pub(crate) peers: Option<String>,
    /// There is no webhook at `url`, only the replicas.
    #[serde(skip)]
    pub(crate) is_standby: bool,
    /// Another address of a webhook on loopback.
    #[serde(skip)]
    pub(crate) pod_ip: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Replicas {
    /// The Service whose EndpointSlices list the replicas.
    pub(crate) service: Option<String>,
    /// That Service's namespace. Default: the proxy's own.
    pub(crate) namespace: Option<String>,
    /// The webhook's own port in each pod, never that of its proxy. Default 9443.
    pub(crate) port: Option<Port>,
    /// Instead of `port`: a port of the Service, whose target is looked up.
    pub(crate) service_port: Option<Port>,
    /// A fixed list of IP:PORT, instead of `service`.
    #[serde(default)]
    pub(crate) addresses: List<SocketAddr>,
    /// Also ask another replica when no answer has come in this time.
    pub(crate) hedge_after: Option<Span>,
    /// `service` comes from `serve --service`, and not from the file.
    #[serde(skip)]
    pub(crate) is_implied: bool,
}

/// Bounds on memory and connections.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Limits {
    /// A larger request gets 413. Default 32Mi.
    pub(crate) body_bytes: Size,
    /// A larger review is forwarded, but no failure admits it. Default 4Mi.
    pub(crate) fallback_bytes: Size,
    /// All bodies held at once. Default 128Mi.
    pub(crate) buffer_bytes: Size,
    /// Open connections on `listen`. Default 4096.
    pub(crate) connections: Count,
}

/// The drain.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Shutdown {
    /// Keep accepting for at least this long. Default 5s.
    pub(crate) min_delay: Span,
    /// Then stop once no request has come for this long. Default 1s.
    pub(crate) quiet_period: Span,
    /// End the drain after this long in any case. Default 20s.
    pub(crate) timeout: Span,
}

/// Where fallbacks are recorded, besides the log and the metrics.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Recording {
    /// Write a Kubernetes Event on each object that is admitted unchecked or later denied.
    pub(crate) events: Flag,
}

impl Limits {
    pub(crate) fn oversized(self, review: &[u8]) -> Option<Reason> {
        (review.len() > self.fallback_bytes.0).then_some(Reason::ReviewOversized)
    }
}

impl Config {
    /// `limits.connections`, lowered if the file descriptor limit requires it. Descriptors are
    /// reserved for connections to the webhook and for probes.
    pub(crate) fn connection_limit(&self, descriptors: usize) -> usize {
        let kept =
            self.upstream.max_in_flight.0.saturating_mul(2).saturating_add(descriptors / 8 + 32);
        self.limits.connections.0.min(descriptors - kept.min(descriptors * 5 / 8))
    }

    /// Adapts a sidecar's configuration for a standby of `service`. The standby listens on the
    /// webhook's own port, so that anything that targets that port by number reaches it too.
    pub(crate) fn for_standby(mut self, service: &str) -> Result<Self, &'static str> {
        let upstream = &mut self.upstream;
        if !upstream.url.is_loopback() {
            return Err(
                "upstream.url: a standby shares a sidecar's configuration; give a loopback URL",
            );
        }
        upstream.replicas = Some(Replicas {
            service: Some(service.into()),
            port: Some(Port(upstream.url.port)),
            hedge_after: upstream.replicas.as_ref().and_then(|replicas| replicas.hedge_after),
            ..Replicas::default()
        });
        (upstream.readiness, upstream.is_standby) = (None, true);
        self.listen.port = upstream.url.port;
        Ok(self)
    }

    /// The other pods of `service` are a sidecar's replicas, unless the file lists them, and any other
    /// proxy's peers.
    pub(crate) fn set_own_service(&mut self, service: &str) {
        let upstream = &mut self.upstream;
        if upstream.is_local() && upstream.url.tls && !upstream.knows_replicas() {
            let replicas = upstream.replicas.get_or_insert_default();
            (replicas.service, replicas.is_implied) = (Some(service.into()), true);
            replicas.port = Some(Port(upstream.url.port));
        } else if upstream.marks_lost() {
            upstream.peers = Some(service.into());
        }
    }

    /// Tells the rules where the proxy runs.
    pub(crate) fn set_home(&mut self, home: &Home) {
        let home = std::sync::Arc::new(home.clone());
        for rule in &mut self.rules {
            for matcher in std::iter::once(&mut rule.matcher).chain(&mut rule.except) {
                matcher.home = Some(home.clone());
            }
        }
    }

    /// The files named besides the serving pair, each with its configuration key.
    pub(crate) fn other_files(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let files = [
            ("tls.clientCAFile", &self.tls.client_ca_file),
            ("upstream.caFile", &self.upstream.ca_file),
            ("upstream.clientCertFile", &self.upstream.client_cert_file),
            ("upstream.clientKeyFile", &self.upstream.client_key_file),
        ];
        files.into_iter().filter_map(|(key, path)| Some((key, path.as_deref()?)))
    }

    pub(crate) fn can_allow(&self) -> bool {
        self.rules.iter().any(|rule| !rule.shadow && rule.fallback.can_allow())
    }

    pub(crate) fn needs_namespaces(&self) -> bool {
        self.rules.iter().flat_map(Rule::matchers).any(|m| m.namespace_selector.is_some())
    }
}

impl Upstream {
    /// Whether the webhook is in the proxy's own pod.
    pub(crate) fn is_local(&self) -> bool {
        self.url.is_loopback() && !self.is_standby
    }

    pub(crate) fn marks_lost(&self) -> bool {
        self.mark_lost.0 && !self.is_local()
    }

    pub(crate) fn knows_replicas(&self) -> bool {
        self.replicas.as_ref().is_some_and(|it| it.service.is_some() || !it.addresses.is_empty())
    }

    /// Whether replicas are verified against the caBundles of their Service, as the apiserver does.
    pub(crate) fn trusts_bundles(&self) -> bool {
        let by_service = self.replicas.as_ref().filter(|replicas| replicas.service.is_some());
        by_service.is_some_and(|it| self.is_standby || it.is_implied || self.ca_file.is_none())
    }
}

impl Replicas {
    pub(crate) fn port(&self) -> u16 {
        self.port.map_or(9443, |port| port.0)
    }
}

impl Default for Tls {
    fn default() -> Self {
        Self {
            cert_file: "/etc/failopen/tls/tls.crt".into(),
            key_file: "/etc/failopen/tls/tls.key".into(),
            client_ca_file: None,
            secret: None,
            trusted_by: List::default(),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: Size(32 << 20),
            fallback_bytes: Size(4 << 20),
            buffer_bytes: Size(128 << 20),
            connections: Count(4096),
        }
    }
}

impl Default for Shutdown {
    fn default() -> Self {
        Self {
            min_delay: Span::seconds(5),
            quiet_period: Span::seconds(1),
            timeout: Span::seconds(20),
        }
    }
}

fn default_listen() -> Listen {
    Listen { host: None, port: 9543 }
}

fn default_admin() -> Listen {
    Listen { host: None, port: 9544 }
}

fn default_mark_lost() -> Flag {
    Flag(true)
}

fn default_warm_up() -> Span {
    Span::seconds(30)
}

fn default_max_in_flight() -> Count {
    Count(256)
}

//! Addresses and cluster names in a configuration.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use rustls::pki_types::ServerName;

use super::value::scalar;

/// Where to listen. Without a host, on both IP families.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Listen {
    pub(crate) host: Option<IpAddr>,
    pub(crate) port: u16,
}

scalar!(Listen, any, {"type": ["string", "integer"]});

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.rsplit_once(':').unwrap_or(("", text)) {
            ("", port) => port.parse().ok().map(|port| (None, port)),
            ("localhost", port) => {
                port.parse().ok().map(|port| (Some(Ipv4Addr::LOCALHOST.into()), port))
            }
            _ => text.parse().ok().map(|address: SocketAddr| (Some(address.ip()), address.port())),
        };
        parsed.map(|(host, port)| Self { host, port }).ok_or_else(|| {
            format!("`{text}` is not an address; write it like \":9543\", \"127.0.0.1:9543\" or \"[::1]:9543\"")
        })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.host {
            Some(host) => SocketAddr::new(host, self.port).fmt(f),
            None => write!(f, ":{}", self.port),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Port(pub(crate) u16);

scalar!(Port, any, {"type": ["integer", "string"], "pattern": "^ *[+]?[0-9]+ *$", "minimum": 1, "maximum": 65535});

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.trim().parse().ok().filter(|port| *port > 0).map(Self);
        port.ok_or_else(|| format!("`{text}` is not a port; write its number, at most 65535"))
    }
}

/// A webhook's scheme, host and port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Url {
    pub(crate) tls: bool,
    pub(crate) host: HostName,
    pub(crate) port: u16,
}

scalar!(Url, text, {"type": "string", "pattern": "^ *[hH][tT][tT][pP][sS]?://"});

impl Url {
    pub(crate) fn is_loopback(&self) -> bool {
        match &self.host.0 {
            ServerName::IpAddress(ip) => IpAddr::from(*ip).is_loopback(),
            name => name.to_str().eq_ignore_ascii_case("localhost"),
        }
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("`{text}` is not a URL; write it like https://127.0.0.1:9443");
        let uri: http::Uri = text.trim().parse().map_err(|_| invalid())?;
        let (tls, default_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") => (false, 80),
            _ => return Err(invalid()),
        };
        if uri.path() != "/" || uri.query().is_some() {
            return Err("remove the path; each call keeps the path that it came with".into());
        }
        let authority = uri.authority().ok_or_else(invalid)?;
        let port = match authority.as_str().strip_prefix(authority.host()).ok_or_else(invalid)? {
            "" => default_port,
            rest => rest
                .trim_start_matches(':')
                .parse()
                .ok()
                .filter(|port| *port > 0)
                .ok_or_else(invalid)?,
        };
        Ok(Self { tls, host: authority.host().trim_matches(['[', ']']).parse()?, port })
    }
}

/// A DNS name or an IP address.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostName(pub(crate) ServerName<'static>);

scalar!(HostName, text, {"type": "string"});

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ServerName::try_from(text.to_owned()).map(Self).map_err(|_| {
            format!("`{text}` is not a host name; write it like webhook.namespace.svc")
        })
    }
}

/// A webhook configuration, named as kubectl names it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WebhookRef {
    pub(crate) mutating: bool,
    pub(crate) name: String,
}

scalar!(WebhookRef, text, {"type": "string", "pattern": "/"});

impl WebhookRef {
    pub(crate) fn kind(&self) -> &'static str {
        if self.mutating {
            "MutatingWebhookConfiguration"
        } else {
            "ValidatingWebhookConfiguration"
        }
    }

    pub(crate) fn resource(&self) -> String {
        format!("{}s", self.kind().to_lowercase())
    }
}

impl FromStr for WebhookRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        let kind = kind.to_lowercase();
        let mutating = match kind
            .trim_end_matches(".admissionregistration.k8s.io")
            .trim_end_matches('s')
        {
            "mutatingwebhookconfiguration" if is_object_name(name) => true,
            "validatingwebhookconfiguration" if is_object_name(name) => false,
            _ => return Err(
                "write validatingwebhookconfiguration/NAME or mutatingwebhookconfiguration/NAME"
                    .into(),
            ),
        };
        Ok(Self { mutating, name: name.into() })
    }
}

impl fmt::Display for WebhookRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.kind().to_lowercase(), self.name)
    }
}

/// Whether Kubernetes could have an object of this name.
pub(crate) fn is_object_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && name
            .bytes()
            .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-' || b == b'.')
}

//! Why a call has no usable answer. Each kind has one cause and one status.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use rustls::{AlertDescription, CertificateError};

use crate::admission::{Defect, Doubt, Evidence};
use crate::config::value::Span;
use crate::net::is_out_of_descriptors;
use crate::policy::Cause;
use crate::text;

macro_rules! no_shared_cipher {
    () => {
        "no cipher suite may be shared: let the webhook offer TLS 1.3, or TLS 1.2 with ECDHE and AES-GCM or ChaCha20"
    };
}

/// A failure, and what is known of the bytes that came with it.
#[derive(Debug)]
pub(crate) struct Failed {
    pub(crate) failure: Failure,
    pub(crate) evidence: Evidence,
    /// The webhook's own bad answer, which a deferred call gets.
    pub(crate) reply: Option<Box<Reply>>,
}

/// The text is for the log and for a deferred call's `Status`. It never quotes a body.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the request is larger than limits.bodyBytes ({0} bytes)")]
    RequestTooLarge(usize),
    #[error("the request's body was cut short")]
    RequestBrokeOff,
    #[error("the request's body came too slowly")]
    RequestTooSlow,
    #[error("no room for the request within limits.bufferBytes")]
    NoRoomForRequest,

    #[error("no replica of the webhook is answering on this path")]
    Outage(Cause),
    #[error(
        "the rule's calls already use their whole share of limits.connections or limits.bufferBytes"
    )]
    QueueFull,
    #[error("its time ran out while the webhook had more calls than it could answer")]
    QueueTooSlow,
    #[error("a file under `upstream` is not usable yet")]
    NotReady,
    #[error("a fault in the proxy; please report it")]
    ProxyFault,

    #[error("the webhook has not passed upstream.readiness since it was last unreachable")]
    WebhookUnready,
    #[error("the webhook has no ready pod")]
    NoReadyPod,
    #[error("looking up {host}: {error}")]
    Lookup { host: String, error: Arc<io::Error> },
    #[error("connecting to {address}: {error}")]
    Connect { address: String, error: io::Error },
    #[error("TLS handshake: {0}")]
    Handshake(io::Error),
    #[error(
        "the webhook speaks only HTTP/2, and the proxy, like the apiserver through a Service, calls in HTTP/1.1"
    )]
    Http2Only,
    #[error("{}", text::chain(.0))]
    Http(hyper::Error),
    #[error("no room for the webhook's answer within limits.bufferBytes")]
    NoRoomForAnswer,
    #[error("the webhook's answer (HTTP {}) is unusable: {defect}", status.as_u16())]
    BadAnswer { status: StatusCode, defect: Defect },
    #[error("the webhook denied it with a code of 500 or more")]
    InternalError,

    /// The attempt was cancelled. The race that cancelled it replaces this with the real reason.
    #[error("no answer{0}")]
    Stopped(Stage),
    #[error("no answer within {}{stage}", Span(*after))]
    Deadline { after: Duration, cause: Cause, stage: Stage },
    #[error("no answer before the proxy's shutdown")]
    Shutdown,
}

/// How far an attempt had come when it was stopped.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Stage {
    #[error(": still in the queue")]
    Queue,
    #[error(": still connecting")]
    Connect,
    #[error(": still in the TLS handshake")]
    Handshake,
    #[error("")]
    Answer,
}

impl Failure {
    pub(crate) fn cause(&self) -> Cause {
        match self {
            Self::RequestBrokeOff | Self::RequestTooSlow => Cause::CallerDeadline,
            Self::RequestTooLarge(_)
            | Self::NoRoomForRequest
            | Self::NoRoomForAnswer
            | Self::QueueFull
            | Self::QueueTooSlow
            | Self::BadAnswer { status: StatusCode::TOO_MANY_REQUESTS, .. } => Cause::Overloaded,
            Self::Lookup { error, .. } => cause_of(error),
            Self::Connect { error, .. } | Self::Handshake(error) => cause_of(error),
            Self::Http(error) if error.is_parse() => Cause::BadResponse,
            Self::Http(_)
            | Self::Http2Only
            | Self::NotReady
            | Self::ProxyFault
            | Self::WebhookUnready
            | Self::NoReadyPod => Cause::Unavailable,
            Self::BadAnswer { .. } => Cause::BadResponse,
            Self::InternalError => Cause::InternalError,
            Self::Outage(cause) | Self::Deadline { cause, .. } => *cause,
            Self::Stopped(_) => Cause::Timeout,
            Self::Shutdown => Cause::Shutdown,
        }
    }

    /// Whether the webhook certainly has not seen the request.
    pub(super) fn is_undelivered(&self) -> bool {
        matches!(
            self,
            Self::Lookup { .. } | Self::Connect { .. } | Self::Handshake(_) | Self::WebhookUnready
        )
    }

    /// Whether it is the webhook's doing, and not the caller's or the proxy's.
    pub(super) fn is_trouble(&self) -> bool {
        matches!(self, Self::Deadline { .. } | Self::BadAnswer { .. })
            || !matches!(self.cause(), Cause::Overloaded | Cause::CallerDeadline | Cause::Shutdown)
    }

    pub(super) fn is_bad_certificate(&self) -> bool {
        matches!(self.tls_error(), Some(rustls::Error::InvalidCertificate(_)))
    }

    /// A listener that dies resets the connections that it had yet to accept.
    pub(super) fn is_refusal(&self) -> bool {
        use io::ErrorKind::{ConnectionRefused, ConnectionReset};
        matches!(self, Self::Connect { error, .. } if matches!(error.kind(), ConnectionRefused | ConnectionReset))
    }

    /// The TLS error behind this failure, if any. In TLS 1.3 a client certificate is rejected after
    /// the handshake, so an HTTP error can hold one too.
    fn tls_error(&self) -> Option<&rustls::Error> {
        let error = match self {
            Self::Handshake(error) => error,
            Self::Http(error) => error.source()?.downcast_ref::<io::Error>()?,
            _ => return None,
        };
        error.get_ref()?.downcast_ref()
    }

    /// Whether this could also happen with a healthy webhook, because of wrong DNS, a firewall or
    /// wrong TLS files on the proxy's side.
    pub(super) fn may_be_ours(&self) -> bool {
        match self {
            Self::Lookup { .. } | Self::Http2Only => true,
            Self::Connect { .. } => !self.is_refusal(),
            _ => match self.tls_error() {
                Some(rustls::Error::InvalidCertificate(error)) => {
                    *error != CertificateError::Expired
                }
                Some(rustls::Error::AlertReceived(alert)) => {
                    *alert != AlertDescription::InternalError
                }
                _ => false,
            },
        }
    }

    /// Whether the webhook is reachable but disagrees with the proxy on TLS or on the protocol.
    pub(super) fn is_mismatch(&self) -> bool {
        // A Go server that has lost its certificate sends `unrecognized_name`. That is an outage,
        // not a mismatch.
        let no_certificate = rustls::Error::AlertReceived(AlertDescription::UnrecognisedName);
        matches!(self, Self::Http2Only)
            || (self.tls_error().is_some_and(|it| *it != no_certificate) && self.may_be_ours())
    }

    /// What to do about a failed handshake.
    pub(super) fn remedy(&self) -> &'static str {
        match self.tls_error() {
            Some(rustls::Error::AlertReceived(AlertDescription::UnrecognisedName)) => {
                "check that the webhook has its certificate; if it goes by SNI, set upstream.serverName"
            }
            _ if !self.is_mismatch() => "check that the webhook serves TLS on that port",
            None | Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                "let the webhook serve HTTP/1.1"
            }
            Some(
                rustls::Error::PeerIncompatible(_)
                | rustls::Error::AlertReceived(
                    AlertDescription::ProtocolVersion | AlertDescription::InsufficientSecurity,
                ),
            ) => no_shared_cipher!(),
            // In TLS 1.2 a missing client certificate can give this alert too, and looks the same.
            Some(rustls::Error::AlertReceived(AlertDescription::HandshakeFailure)) => {
                concat!(
                    no_shared_cipher!(),
                    "; or, if it requires a client certificate, set upstream.clientCertFile (inject --client-secret)"
                )
            }
            Some(rustls::Error::AlertReceived(_)) => {
                "if the webhook requires a client certificate, set upstream.clientCertFile (inject --client-secret)"
            }
            Some(_) => "check upstream.caFile and upstream.serverName",
        }
    }

    /// What a deferred call gets, unless the webhook sent an answer of its own.
    pub(crate) fn status(&self) -> StatusCode {
        match (self, self.cause()) {
            (Self::RequestTooLarge(_), _) => StatusCode::PAYLOAD_TOO_LARGE,
            (Self::RequestBrokeOff, _) => StatusCode::BAD_REQUEST,
            (Self::RequestTooSlow, _) => StatusCode::REQUEST_TIMEOUT,
            (_, Cause::Timeout | Cause::CallerDeadline | Cause::Shutdown) => {
                StatusCode::GATEWAY_TIMEOUT
            }
            (_, Cause::Overloaded) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    /// For a call that ended before the webhook was sent the review.
    pub(crate) fn unsent(self) -> Failed {
        Failed { failure: self, evidence: Evidence::NO_BYTES, reply: None }
    }

    pub(crate) fn in_doubt(self, doubt: Doubt) -> Failed {
        Failed { failure: self, evidence: doubt.into(), reply: None }
    }
}

impl Failed {
    /// Replaces the failure and keeps the evidence.
    pub(crate) fn because(self, failure: Failure) -> Self {
        Self { failure, evidence: self.evidence, reply: None }
    }

    /// Merges in more evidence, such as that of another attempt at the same review.
    pub(crate) fn with(self, other: Evidence) -> Self {
        Self { evidence: self.evidence.and(other), ..self }
    }
}

/// Running out of descriptors, ports or memory is our fault, and a flood can cause it.
fn cause_of(error: &io::Error) -> Cause {
    let ours = is_out_of_descriptors(error)
        || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::AddrNotAvailable);
    if ours { Cause::Overloaded } else { Cause::Unavailable }
}

/// The webhook's whole HTTP answer.
pub(crate) type Reply = http::Response<Bytes>;

//! Why a call has no answer from the webhook. Classified once, beside the I/O.

use std::io;

use http::StatusCode;

use super::Reply;
use crate::net::is_out_of_descriptors;
use crate::policy::Cause;
use crate::text;

pub(crate) struct Failure {
    pub(crate) cause: Cause,
    /// For the log and for a deferred call's `Status`. It never quotes a body.
    pub(crate) detail: String,
    /// What a deferred call gets, unless there is a `reply`.
    pub(crate) status: StatusCode,
    /// The webhook's own bad answer.
    pub(crate) reply: Option<Box<Reply>>,
    /// Why no rule may answer this failure with an allow.
    pub(crate) doubt: Option<&'static str>,
}

impl Failure {
    pub(crate) fn new(cause: Cause, detail: impl Into<String>) -> Self {
        let status = match cause {
            Cause::Timeout | Cause::CallerDeadline => StatusCode::GATEWAY_TIMEOUT,
            Cause::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
            Cause::Unavailable | Cause::BadResponse | Cause::InternalError => {
                StatusCode::BAD_GATEWAY
            }
        };
        Self { cause, detail: detail.into(), status, reply: None, doubt: None }
    }

    pub(crate) fn in_doubt(self, why: &'static str) -> Self {
        Self { doubt: Some(why), ..self }
    }

    /// Running out of descriptors, ports or memory is our fault, and a flood can cause it.
    pub(super) fn from_io(doing: &str, error: &io::Error) -> Self {
        let ours = is_out_of_descriptors(error)
            || matches!(error.kind(), io::ErrorKind::OutOfMemory | io::ErrorKind::AddrNotAvailable);
        Self::new(
            if ours { Cause::Overloaded } else { Cause::Unavailable },
            format!("{doing}: {error}"),
        )
    }

    pub(super) fn from_http(error: &hyper::Error) -> Self {
        let detail = text::chain(error);
        if error.is_parse() {
            Self::new(Cause::BadResponse, detail)
        } else if error.is_user() {
            Self::new(Cause::Unavailable, detail).in_doubt("the proxy could not send the request")
        } else {
            Self::new(Cause::Unavailable, detail)
        }
    }
}

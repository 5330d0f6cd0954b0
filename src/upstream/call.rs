//! A call to the webhook, and what comes of it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio_util::sync::CancellationToken;

use super::failure::{Failed, Reply};
use super::presence::Standing;
use crate::admission::{Answer, Review};
use crate::config::Limits;
use crate::net::buffer::Buffers;

/// A request for the webhook.
#[derive(Clone, Copy)]
pub(crate) struct Outgoing<'a> {
    pub(crate) head: &'a http::request::Parts,
    pub(crate) body: &'a Bytes,
    /// `None` for anything but an admission review.
    pub(crate) review: Option<&'a Review>,
    pub(crate) buffers: &'a Arc<Buffers>,
    pub(crate) limits: Limits,
    /// Ends the call at once. Unlike dropping it, this keeps what it has read.
    pub(crate) stop: &'a CancellationToken,
}

#[derive(Debug)]
pub(crate) struct Asked {
    pub(crate) called: Called,
    /// Every replica was failing, for a cause that the rule has an action for.
    pub(crate) is_outage: bool,
}

/// What became of a call.
pub(crate) type Called = Result<Answered, Failed>;

#[derive(Debug)]
pub(crate) struct Answered {
    pub(crate) reply: Reply,
    /// `None` if the request was no admission review.
    pub(crate) answer: Option<Answer>,
    /// The webhook's own time, without any wait for a slot or a connection.
    pub(crate) took: Duration,
}

/// The way to one replica: an endpoint, or in the simulation a model of a webhook.
pub(crate) trait Transport: Send + Sync {
    fn send(
        &self,
        outgoing: Outgoing,
        needs_new_connection: bool,
    ) -> impl Future<Output = Called> + Send;

    fn standing(&self) -> Standing;
}

#[cfg(test)]
impl Answered {
    pub(crate) fn for_test(verdict: crate::admission::Verdict) -> Self {
        let reply = Reply::new("the webhook's own".into());
        Self { reply, answer: Some(Answer::Verdict(verdict)), took: Duration::ZERO }
    }
}

//! The proxy's own dry run.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::call::{Called, Outgoing, Transport};
use super::headers;
use crate::admission::Review;
use crate::config::Limits;
use crate::net::buffer::Buffers;
use crate::net::peer::Peer;

/// A blank review is far smaller, unless a stray client has made up a huge kind.
const LARGEST_BLANK: usize = 16 << 10;

pub(super) struct Probe {
    pub(super) review: Review,
    /// Whose review it was modelled on.
    pub(super) peer: Peer,
    /// How many blanks it has come after.
    pub(super) replacements: u8,
    /// That of its peer's latest call that got a verdict, since the webhook may require the apiserver's token.
    pub(super) head: ArcSwap<Parts>,
    /// The operator's object. Without one, it is a blank.
    pub(super) object: Option<Arc<Value>>,
    buffers: Arc<Buffers>,
    limits: Limits,
}

impl Probe {
    /// A token may have changed.
    pub(super) fn take_headers(&self, head: &Parts) {
        let own = self.head.load();
        let theirs = || head.headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH);
        let is_same = own.headers.len() == theirs().count()
            && theirs().all(|(name, value)| own.headers.get(name) == Some(value));
        if !is_same {
            self.head.store(headers::for_replay(head).into());
        }
    }

    pub(super) async fn send(
        &self,
        transport: &impl Transport,
        needs_new_connection: bool,
    ) -> Called {
        let outgoing = Outgoing {
            head: &self.head.load_full(),
            body: self.review.body(),
            review: Some(&self.review),
            buffers: &self.buffers,
            limits: self.limits,
            stop: &CancellationToken::new(),
        };
        transport.send(outgoing, needs_new_connection).await
    }

    pub(super) fn new(
        outgoing: &Outgoing,
        peer: Peer,
        object: Option<&Arc<Value>>,
        replacements: u8,
    ) -> Option<Self> {
        let model = outgoing.review.filter(|it| outgoing.limits.oversized(it.body()).is_none())?;
        let review = match object {
            Some(object) => model.dry_run_of(object)?,
            None => model.blank_like().filter(|blank| blank.body().len() <= LARGEST_BLANK)?,
        };
        let head = ArcSwap::from_pointee(headers::for_replay(outgoing.head));
        let (object, buffers, limits) =
            (object.cloned(), outgoing.buffers.clone(), outgoing.limits);
        Some(Self { review, peer, replacements, head, object, buffers, limits })
    }
}

//! Which probe a path has, so that no stray client or tenant gets to choose it.

use std::sync::Arc;

use super::call::Outgoing;
use super::callers::ProbeProof;
use super::path::PathState;
use super::probe::Probe;
use super::rank::Sign;
use super::terms::Terms;
use crate::admission::Review;
use crate::net::peer::Peer;

/// How often a blank is replaced because the webhook gives it no verdict.
const MAX_REPLACEMENTS: u8 = 8;

impl PathState {
    /// Gives the path a probe, if it has none or the rules now ask for another. The first review
    /// chooses the kind of a blank.
    pub(super) fn choose_probe(&mut self, outgoing: &Outgoing, terms: &Terms) {
        let wanted = terms.rule.and_then(|rule| rule.fallback.probe.as_ref());
        let is_current = |probe: &Arc<Probe>| match &probe.object {
            Some(object) => terms.rules.iter().any(|it| it.fallback.probe.as_ref() == Some(object)),
            None => wanted.is_none(),
        };
        let peer = terms.claim.peer;
        if let Some(probe) = self.probe.as_ref().filter(|it| is_current(it)) {
            if probe.peer != peer
                && let Some(own) = self.callers.proven().find(|it| it.peer == peer)
            {
                self.probe = Some(own.clone());
            }
        } else if let Some(probe) = Probe::new(outgoing, peer, wanted, 0) {
            self.probe = Some(probe.into());
            self.callers.forget_probes();
            self.health.forget_trial();
        }
    }

    /// `outgoing` has got a verdict from `replica`. The first call may have been a stray client's, so a blank that has
    /// had none takes this one's kind. One that has had one stays, or a tenant could pick a kind that fails.
    pub(super) fn follow_verdict(&mut self, replica: u64, peer: Peer, outgoing: &Outgoing) {
        let caller = self.callers.note(peer);
        let Some(probe) = &self.probe else { return };
        let (uri, head) = (&probe.head.load().uri, outgoing.head);
        let is_other = |review: &Review| !review.has_resource_of(&probe.review);
        if self.health.trial().is_some_and(|it| it.sign == Sign::Verdict) {
            caller.probe = caller.probe.take().or_else(|| match probe.peer == peer {
                true => Some((probe.clone(), ProbeProof::Given)),
                false => Some((
                    Probe::new(outgoing, peer, probe.object.as_ref(), 0)?.into(),
                    ProbeProof::Due,
                )),
            });
            caller.probe.iter().for_each(|(own, _)| own.take_headers(head));
        } else if probe.object.is_none()
            && probe.replacements < MAX_REPLACEMENTS
            && (*uri != head.uri || outgoing.review.is_some_and(is_other))
            && let Some(next) = Probe::new(outgoing, peer, None, probe.replacements + 1)
        {
            self.probe = Some(next.into());
            self.health.repeat_trial(replica);
        } else {
            probe.take_headers(head);
        }
    }
}

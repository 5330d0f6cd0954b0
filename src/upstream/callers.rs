//! Those who have had a verdict on a path, each with a probe like its own reviews.
//!
//! The path's probe is that of the latest to send a review. So a stray client cannot leave behind a
//! kind, or headers, that a hang would spare.

use std::sync::Arc;

use super::probe::Probe;
use crate::net::peer::Peer;

/// A cluster has a few apiservers, or a few agents through which they call.
const MAX_CALLERS: usize = 8;

/// The latest first.
#[derive(Default)]
pub(super) struct Callers(Vec<Caller>);

pub(super) struct Caller {
    peer: Peer,
    pub(super) probe: Option<(Arc<Probe>, ProbeProof)>,
}

/// Whether a caller's probe does as well as the path's did in its trial. If not, it could fake an outage.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProbeProof {
    Due,
    Lacking,
    Given,
}

impl Callers {
    pub(super) fn note(&mut self, peer: Peer) -> &mut Caller {
        match self.0.iter().position(|it| it.peer == peer) {
            Some(index) => self.0[..=index].rotate_right(1),
            None => self.0.insert(0, Caller { peer, probe: None }),
        }
        self.0.truncate(MAX_CALLERS);
        &mut self.0[0]
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = Peer> {
        self.0.iter().map(|caller| caller.peer)
    }

    pub(super) fn probes(&mut self) -> impl Iterator<Item = &mut (Arc<Probe>, ProbeProof)> {
        self.0.iter_mut().filter_map(|caller| caller.probe.as_mut())
    }

    pub(super) fn proven(&self) -> impl Iterator<Item = &Arc<Probe>> {
        let probes = self.0.iter().filter_map(|caller| caller.probe.as_ref());
        probes.filter(|(_, proof)| *proof == ProbeProof::Given).map(|(probe, _)| probe)
    }

    pub(super) fn forget_probes(&mut self) {
        self.0.iter_mut().for_each(|caller| caller.probe = None);
    }
}

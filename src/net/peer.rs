//! Who sent a request, so that no one caller can use up what all of them share.
//!
//! Anything in the cluster can reach the proxy, and can claim any user. Only its address sets it
//! apart from the apiserver.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use foldhash::fast::{FixedState, RandomState};

/// The address that a connection came from.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, serde::Serialize)]
pub(crate) struct Peer(IpAddr);

/// One peer's reviews on one path.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Origin {
    peer: Peer,
    path: u64,
}

/// How much of something each peer, or each origin, holds.
pub(crate) struct Holdings<K>(HashMap<K, usize, RandomState>);

impl Peer {
    /// The proxy itself: its probes and rechecks, and the webhook's answers.
    pub(crate) const PROXY: Self = Self(IpAddr::V4(Ipv4Addr::UNSPECIFIED));

    pub(crate) fn on(self, path: impl Hash) -> Origin {
        Origin { peer: self, path: FixedState::default().hash_one(path) }
    }
}

impl Default for Peer {
    fn default() -> Self {
        Self::PROXY
    }
}

impl From<SocketAddr> for Peer {
    fn from(address: SocketAddr) -> Self {
        Self(address.ip().to_canonical())
    }
}

impl<K> Default for Holdings<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Copy + Eq + Hash> FromIterator<(K, usize)> for Holdings<K> {
    fn from_iter<I: IntoIterator<Item = (K, usize)>>(amounts: I) -> Self {
        let mut holdings = Self::default();
        amounts.into_iter().for_each(|(holder, amount)| holdings.add(holder, amount));
        holdings
    }
}

impl<K: Copy + Eq + Hash> Holdings<K> {
    pub(crate) fn of(&self, holder: K) -> usize {
        self.0.get(&holder).copied().unwrap_or(0)
    }

    pub(crate) fn add(&mut self, holder: K, amount: usize) {
        *self.0.entry(holder).or_default() += amount;
    }

    pub(crate) fn remove(&mut self, holder: K, amount: usize) {
        match self.0.get_mut(&holder) {
            Some(held) if *held > amount => *held -= amount,
            _ => drop(self.0.remove(&holder)),
        }
    }

    /// Whether `holder` must give way to `newcomer`. It takes twice as much, so that equals do not
    /// keep displacing each other.
    pub(crate) fn yields(&self, holder: K, newcomer: K) -> bool {
        self.of(holder) > 2 * self.of(newcomer)
    }

    fn largest(&self, among: impl Fn(&K) -> bool) -> Option<K> {
        self.0.iter().filter(|(it, _)| among(it)).max_by_key(|(_, held)| **held).map(|(it, _)| *it)
    }
}

impl Holdings<Origin> {
    /// Who must give way to `newcomer` in a store that is full: the peer with the most, or else
    /// another path of its own peer.
    pub(crate) fn displaced_by(&self, newcomer: Origin) -> Option<Origin> {
        let peers = Holdings::from_iter(self.0.iter().map(|(it, held)| (it.peer, *held)));
        match peers.largest(|peer| peers.yields(*peer, newcomer.peer)) {
            Some(peer) => self.largest(|it| it.peer == peer),
            None => self.largest(|it| it.peer == newcomer.peer && self.yields(*it, newcomer)),
        }
    }
}

#[cfg(test)]
impl Peer {
    pub(crate) fn for_test(number: u8) -> Self {
        Self([10, 0, 0, number].into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gains_nothing_by_using_many_paths() {
        let [apiserver, stray] = [1, 2].map(Peer::for_test);
        let spread = (0..100).map(|path| (stray.on(path), 1));
        let held = Holdings::from_iter(spread.chain([(apiserver.on("/a"), 60)]));
        let displaced = |newcomer| held.displaced_by(newcomer);
        assert_eq!(displaced(stray.on("new")).map(|it| it.peer), Some(stray));
        assert_eq!(displaced(apiserver.on("/a")), None);
        assert_eq!(displaced(apiserver.on("/b")), Some(apiserver.on("/a")));
        assert_eq!(displaced(Peer::for_test(3).on("/a")).map(|it| it.peer), Some(stray));
    }
}

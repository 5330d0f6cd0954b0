//! The second witness to a lost node: its Lease. A pure state machine, for one spell in which a pod
//! does not answer packets.
//!
//! A firewall alone leaves the Lease on time. A stalled control plane makes every Lease late, so time
//! counts only while the API has been answering.

use std::time::Duration;

use crate::cluster::marks::Lease;

/// How late a renewal must be. The kubelet's own jitter is 4% of its interval.
const LATE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(in crate::upstream) enum Node {
    #[default]
    Unknown,
    /// It has renewed its Lease since the pod fell silent, or its Lease cannot be read.
    Alive,
    Lost,
}

#[derive(Default)]
pub(super) struct Witness {
    node: Node,
    version: Option<String>,
    /// Since when the API has answered each read in time.
    answering_since: Option<Duration>,
    has_missed: bool,
}

impl Witness {
    /// `lease` is `None` if the API has not answered in time. `now` is since the pod fell silent.
    pub(super) fn see(&mut self, lease: Option<Lease>, now: Duration) -> Node {
        let Some(Lease { version, age, interval }) = lease else {
            (self.answering_since, self.has_missed) = (None, true);
            return self.node;
        };
        let watched = now.saturating_sub(*self.answering_since.get_or_insert(now));
        // A Lease that was late before the pod fell silent is late for another reason.
        let is_explained = !self.has_missed && age <= now + interval + LATE;
        let needed = if is_explained { LATE * 3 / 4 } else { interval + LATE };
        if *self.version.get_or_insert(version.clone()) != version {
            self.node = Node::Alive;
        } else if self.node == Node::Unknown && age >= interval + LATE && watched >= needed {
            self.node = Node::Lost;
        }
        self.node
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first half-second, from 1 s after the pod fell silent, at which the node is in that state.
    fn first(wanted: Node, renewals: &[f64], paused: std::ops::Range<f64>) -> Option<f64> {
        let mut witness = Witness::default();
        (2..120).map(|n| f64::from(n) / 2.0).find(|now| {
            let renewed = renewals.iter().rfind(|at| *at <= now).unwrap();
            let age = Duration::from_secs((now.floor() - renewed.floor()) as u64);
            let lease =
                Lease { version: renewed.to_string(), age, interval: Duration::from_secs(10) };
            witness.see((!paused.contains(now)).then_some(lease), Duration::from_secs_f64(*now))
                == wanted
        })
    }

    #[test]
    fn a_lost_node_is_known_within_thirteen_seconds() {
        for renewed in [-0.1, -3.7, -10.3] {
            assert!(first(Node::Lost, &[renewed], 0.0..0.0).unwrap() <= 13.0);
        }
        assert_eq!(first(Node::Alive, &[-1.0, 20.0], 0.0..0.0), Some(20.0));
    }

    #[test]
    fn neither_a_firewall_nor_a_stalled_control_plane_loses_a_node_nor_both() {
        for (renewals, paused) in [
            (&[-0.9, 9.5, 19.9][..], 0.0..0.0),
            (&[-0.9, 9.5], 10.0..40.0),
            (&[-0.9, 39.0], 2.0..32.0),
            (&[-40.0, 7.0], 0.0..0.0),
        ] {
            assert_eq!(first(Node::Lost, renewals, paused), None, "{renewals:?}");
        }
    }
}

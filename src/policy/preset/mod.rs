//! The built-in sets of writes that a rule can match.

pub(crate) mod control_plane;
mod own;
mod repair;

pub(crate) use self::control_plane::{Actor, SYSTEM_NAMESPACES};
pub(crate) use self::own::Home;
use crate::admission::Review;
use crate::words::words;

words!(Preset { ControlPlane = "control-plane", Own = "own", Repair = "repair" });

impl Preset {
    /// `home` is `None` where the proxy does not know its own namespace.
    pub(crate) fn holds(self, review: &Review, home: Option<&Home>) -> bool {
        match self {
            Self::ControlPlane => {
                control_plane::holds(&review.request)
                    || home.is_some_and(|home| {
                        home.is_operator_command(review) || home.is_a_mark(&review.request)
                    })
            }
            Self::Own => home.is_some_and(|home| home.needs(review)),
            Self::Repair => repair::holds(review),
        }
    }
}

//! What became of each review, as one typed event. The log, the metrics and the Kubernetes Events
//! are all made from it, so they cannot disagree. None holds any part of an object.

mod context;
mod counts;
mod event;
mod identity;
mod kube_events;
mod outcome;
pub(crate) mod overridden;
pub(crate) mod profile;
mod records;
mod series;

pub(crate) use self::context::Context;
pub(crate) use self::event::Event;
pub(crate) use self::identity::Record;
pub(crate) use self::kube_events::KUBE_EVENTS;
pub(crate) use self::outcome::{Conclusion, Own, Rechecked};
pub(crate) use self::profile::Profile;
pub(crate) use self::series::Series;

pub(crate) fn record(event: Event) {
    counts::add(&event);
    records::write(&event);
    KUBE_EVENTS.add(&event);
}

//! The wire format between the apiserver and a webhook. Pure: no I/O, no clock.

mod answer;
mod fields;
pub(crate) mod json;
mod protobuf;
mod review;
mod usual;
mod verdict;

pub(crate) use answer::{Answer, mentions_denial};
pub(crate) use review::{Objects, Request, Resource, Review};
#[cfg(fuzzing)]
pub(crate) use usual::{check_allow, check_envelope};
pub(crate) use verdict::{Verdict, status_body};

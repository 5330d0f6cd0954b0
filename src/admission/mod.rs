//! The wire format between the apiserver and a webhook. Pure: no I/O, no clock.

mod answer;
mod evidence;
mod fields;
pub(crate) mod json;
mod patch;
mod protobuf;
mod review;
mod usual;
mod verdict;

pub(crate) use answer::{Answer, Defect, retry_after};
pub(crate) use evidence::{Doubt, Ending, Evidence, Received};
pub(crate) use patch::{Patch, PatchError};
pub(crate) use review::{Objects, Request, Resource, Review};
#[cfg(fuzzing)]
pub(crate) use usual::{check_allow, check_envelope};
pub(crate) use verdict::{Verdict, status_body};

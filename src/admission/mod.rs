//! The wire format between the apiserver and a webhook. Pure: no I/O, no clock.

mod answer;
mod evidence;
mod fields;
mod json;
mod objects;
pub(crate) mod patch;
mod protobuf;
mod review;
mod sample;
pub(crate) mod tree;
mod verdict;

pub(crate) use answer::{Answer, Defect, retry_after};
pub(crate) use evidence::{Doubt, Ending, Evidence, Received};
pub(crate) use objects::{Metadata, Objects};
pub(crate) use review::{Request, Resource, Review, User};
pub(crate) use verdict::{Verdict, status_body};

//! `failopen inject`.

use super::{Outcome, output};
pub(super) use crate::tools::inject::Args;
use crate::tools::inject::transform;
use crate::tools::input;

pub(super) fn run(args: &Args) -> Outcome {
    let (name, bytes) = input::read(&args.file)?;
    let (manifests, summary) = transform(args, &name, &bytes)?;
    output::print_raw(manifests.as_bytes())?;
    output::note(&summary.join("\n"));
    Ok(true)
}

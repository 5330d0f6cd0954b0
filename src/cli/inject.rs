//! `failopen inject`.

use super::{Outcome, block_on, output};
pub(super) use crate::tools::inject::Args;
use crate::tools::inject::{Transformed, transform, transform_live};
use crate::tools::input;

pub(super) fn run(args: &Args) -> Outcome {
    if let Some(webhook) = &args.from_cluster {
        return block_on(async { print(transform_live(args, webhook).await) });
    }
    let (name, bytes) = input::read(&args.file)?;
    print(transform(args, &name, &bytes))
}

fn print(transformed: Transformed) -> Outcome {
    let (manifests, summary) = transformed?;
    output::print_raw(manifests.as_bytes())?;
    output::note(&summary.join("\n"));
    Ok(true)
}

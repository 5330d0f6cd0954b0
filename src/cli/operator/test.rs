//! `failopen test`.

use std::path::PathBuf;

use crate::cli::output;
use crate::cli::runtime::Exit;
use crate::tools::suite;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Use this configuration instead of the one that each file names
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// YAML files of test cases
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

pub(super) fn run(args: &Args) -> Exit {
    let (mut passed, mut failed) = (0, 0);
    for file in &args.files {
        suite::run(file, args.config.as_deref(), |name, mismatch| {
            *(if mismatch.is_none() { &mut passed } else { &mut failed }) += 1;
            output::print(&match mismatch {
                None => format!("ok    {name}"),
                Some(why) => format!("FAIL  {name}: {why}"),
            })
        })?;
    }
    output::print(&format!("{passed} passed, {failed} failed"))?;
    Ok(failed == 0)
}

//! `failopen report`.

use std::path::PathBuf;

use super::{Outcome, Output, output};
use crate::tools::report;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// The most objects to list of each kind; the counts are always whole
    #[arg(long, value_name = "N", default_value_t = 1000)]
    limit: usize,
    /// Log lines as `kubectl logs` gives them; - for standard input
    #[arg(default_value = "-")]
    files: Vec<PathBuf>,
}

pub(super) fn run(args: &Args) -> Outcome {
    let report = report::of(&args.files, args.limit)?;
    match args.output {
        Output::Json => output::print_json(&report)?,
        Output::Text => output::print(&report::render(&report))?,
    }
    Ok(true)
}

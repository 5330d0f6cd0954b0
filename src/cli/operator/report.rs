//! `failopen report`.

use std::path::PathBuf;

use jiff::Timestamp;

use super::flags::{Output, moment};
use crate::cli::output;
use crate::cli::runtime::Exit;
use crate::tools::report::{self, Period};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Text for people, JSON for scripts
    #[arg(long, short, default_value = "text")]
    output: Output,
    /// The most objects to list of each kind; the counts are always whole
    #[arg(long, value_name = "N", default_value_t = 1000)]
    limit: usize,
    /// The start of the period to report on, such as 2h or an RFC 3339 time; what the logs lack of it is a gap
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Its end, if that is not now
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    until: Option<Timestamp>,
    /// Exit 1 if there is a gap, or something got in that the webhook has not allowed since
    #[arg(long)]
    strict: bool,
    /// The proxy's logs or the apiserver's audit logs, plain or gzipped; - for standard input
    #[arg(default_value = "-")]
    files: Vec<PathBuf>,
}

pub(super) fn run(args: &Args) -> Exit {
    let period = Period { since: args.since, until: args.until, now: Timestamp::now() };
    if period.since > Some(period.until.unwrap_or(period.now)) {
        return Err("--since is after the end of the period; give an earlier time".into());
    }
    let report = report::of(&args.files, args.limit, period)?;
    match args.output {
        Output::Json => output::print_json(&report)?,
        Output::Text => output::print(&report::render(&report))?,
    }
    Ok(!args.strict || report.is_clear())
}

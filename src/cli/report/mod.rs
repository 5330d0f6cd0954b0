//! `failopen report`: what got in unchecked, from log lines.

mod line;
mod table;
mod tally;

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use self::tally::Tally;
use super::{Outcome, Output, io};

/// No record of ours comes near this.
const LONGEST_LINE: u64 = 64 << 10;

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
    let mut tally = Tally::new(args.limit);
    for file in &args.files {
        let (name, reader) = io::open(file)?;
        read(BufReader::new(reader), &mut tally).map_err(|error| format!("{name}: {error}"))?;
    }
    let report = tally.finish();
    match args.output {
        Output::Json => io::print_json(&report)?,
        Output::Text => io::print(&table::render(&report))?,
    }
    Ok(true)
}

fn read(mut reader: impl BufRead, tally: &mut Tally) -> std::io::Result<()> {
    if reader.fill_buf()?.starts_with(&[0xff, 0xfe]) {
        return Err(std::io::Error::other(
            "this is UTF-16; save it as UTF-8, or pipe `kubectl logs` in directly",
        ));
    }
    let mut buffer = Vec::new();
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut buffer)? > 0 {
        if buffer.len() as u64 == LONGEST_LINE && !buffer.ends_with(b"\n") {
            reader.skip_until(b'\n')?;
        }
        tally.add(line::parse(&buffer));
        buffer.clear();
    }
    Ok(())
}

#[cfg(fuzzing)]
pub(crate) fn fuzz(log: &[u8]) {
    let mut tally = Tally::new(10);
    let _ = read(log, &mut tally);
    table::render(&tally.finish());
}

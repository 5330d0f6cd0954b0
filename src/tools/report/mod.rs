//! What got in unchecked, from log lines.

mod line;
mod table;
mod tally;

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use encoding_rs_io::DecodeReaderBytes;

pub(crate) use self::table::render;
use self::tally::{Report, Tally};
use super::{Error, input};
use crate::text;

/// No record of ours comes near this.
const LONGEST_LINE: u64 = 64 << 10;

/// Adds up these logs. `limit` is the most objects to list of each kind.
pub(crate) fn of(files: &[PathBuf], limit: usize) -> Result<Report, Error> {
    let mut tally = Tally::new(limit);
    for file in files {
        let (name, reader) = input::open(file)?;
        read(reader, &mut tally).map_err(|error| format!("{name}: {error}"))?;
    }
    Ok(tally.finish())
}

fn read(log: impl Read, tally: &mut Tally) -> std::io::Result<()> {
    let mut reader = BufReader::new(DecodeReaderBytes::new(log));
    let mut buffer = Vec::new();
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut buffer)? > 0 {
        if buffer.len() as u64 == LONGEST_LINE && !buffer.ends_with(b"\n") {
            reader.skip_until(b'\n')?;
        }
        tally.add(line::parse(&text::decode(&buffer).0));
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

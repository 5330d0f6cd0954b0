//! The commands' files and standard streams.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::Error;
use crate::config::{Config, load_all};
use crate::text;

const LARGEST_INPUT: u64 = 256 << 20;

/// A file, or standard input for `-`, and the name to call it by.
pub(super) fn open(path: &Path) -> Result<(String, Box<dyn Read>), Error> {
    if path == Path::new("-") {
        return Ok(("standard input".into(), Box::new(io::stdin())));
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|error| format!("{name}: {error}; check the path"))?;
    Ok((name, Box::new(file)))
}

pub(super) fn read(path: &Path) -> Result<(String, Vec<u8>), Error> {
    let (name, reader) = open(path)?;
    let mut bytes = Vec::new();
    let size = reader
        .take(LARGEST_INPUT + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("{name}: {error}"))?;
    if size as u64 > LARGEST_INPUT {
        return Err(format!("{name}: this is larger than 256 MiB; is it the right file?").into());
    }
    Ok((name, bytes))
}

/// The one configuration in a file, bare or in a ConfigMap, and its text.
pub(super) fn read_config(path: &Path) -> Result<(Config, String), Error> {
    let (name, bytes) = read(path)?;
    one_config(&name, &bytes)
}

pub(super) fn one_config(name: &str, bytes: &[u8]) -> Result<(Config, String), Error> {
    match <[_; 1]>::try_from(load_all(name, bytes)?) {
        Ok([((config, _), text)]) => Ok((config, text)),
        Err(all) => {
            Err(format!("{name}: this holds {} configurations; give a file with one", all.len())
                .into())
        }
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub(super) fn print_raw(bytes: &[u8]) -> Result<(), Error> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Lines for standard output, which cannot drive the terminal.
pub(super) fn print(lines: &str) -> Result<(), Error> {
    print_raw((text::inert_lines(lines) + "\n").as_bytes())
}

pub(super) fn print_json(value: &impl serde::Serialize) -> Result<(), Error> {
    print(&serde_json::to_string_pretty(value)?)
}

/// Lines for standard error.
pub(super) fn note(lines: &str) {
    let _ = writeln!(io::stderr(), "{}", text::inert_lines(lines));
}

/// `1 rule`, `2 rules`.
pub(super) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

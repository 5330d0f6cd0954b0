//! Standard output and standard error.

use std::io::{self, IsTerminal, Write};

use crate::text;
use crate::tools::Error;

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

/// As [`print`], and with `in_place` over what a terminal shows. False once nobody reads it.
pub(super) fn refresh(lines: &str, in_place: bool) -> bool {
    let clear = if in_place && io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" };
    writeln!(io::stdout(), "{clear}{}", text::inert_lines(lines)).is_ok()
}

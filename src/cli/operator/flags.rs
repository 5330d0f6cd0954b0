//! Values that several commands' flags take.

use jiff::Timestamp;

use crate::config::value::Span;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Output {
    Text,
    Json,
}

/// A time, given as such or by how long ago it was.
pub(super) fn moment(text: &str) -> Result<Timestamp, &'static str> {
    let ago = text.parse::<Span>().map(|ago| Timestamp::now() - ago.0);
    ago.or(text.parse())
        .map_err(|_| "write a duration such as 2h, or a time such as 2027-01-31T09:00:00Z")
}

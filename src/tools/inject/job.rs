//! Adds or removes the proxy, as the arguments ask.

use super::args::{Args, Job};
use super::stream::Stream;
use super::{add, remove};
use crate::tools::Error;

/// An error starts with the name of the `input`, unless it is about the configuration file.
pub(super) fn change(
    stream: &mut Stream,
    args: &Args,
    removes: bool,
    input: &str,
) -> Result<Vec<String>, Error> {
    let changed = match (removes, &args.job) {
        (true, Job::Prepare) => remove::prepare(stream, args.service.as_deref()),
        (true, _) => remove::all(stream, args.service.as_deref()),
        (false, _) => add::sidecar(stream, args),
    };
    let config = args.config.as_ref().map(|file| format!("{}:", file.display()));
    changed.map_err(|why| match config.is_some_and(|it| why.to_string().starts_with(&it)) {
        true => why,
        false => format!("{input}: {why}").into(),
    })
}

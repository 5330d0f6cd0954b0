//! The files that commands read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::Error;
use crate::config::address::is_object_name;
use crate::config::{Config, load_all};

const MAX_INPUT_BYTES: u64 = 256 << 20;

/// Opens a file, or standard input for `-`. Also returns its name for messages.
pub(crate) fn open(path: &Path) -> Result<(String, Box<dyn Read>), Error> {
    if path == Path::new("-") {
        return Ok(("standard input".into(), Box::new(io::stdin())));
    }
    let name = path.display().to_string();
    let file = File::open(path).map_err(|error| format!("{name}: {error}; check the path"))?;
    Ok((name, Box::new(file)))
}

pub(crate) fn read(path: &Path) -> Result<(String, Vec<u8>), Error> {
    let (name, reader) = open(path)?;
    let mut bytes = Vec::new();
    let size = reader
        .take(MAX_INPUT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| format!("{name}: {error}"))?;
    if size as u64 > MAX_INPUT_BYTES {
        return Err(format!("{name}: this is larger than 256 MiB; is it the right file?").into());
    }
    Ok((name, bytes))
}

/// The one configuration in a file, bare or in a ConfigMap, and its text.
pub(crate) fn read_config(path: &Path) -> Result<(Config, String), Error> {
    let (name, bytes) = read(path)?;
    one_config(&name, &bytes)
}

pub(crate) fn one_config(name: &str, bytes: &[u8]) -> Result<(Config, String), Error> {
    match <[_; 1]>::try_from(load_all(name, bytes)?) {
        Ok([((config, _), text)]) => Ok((config, text)),
        Err(all) => {
            Err(format!("{name}: this holds {} configurations; give a file with one", all.len())
                .into())
        }
    }
}

/// Checks a flag's value.
pub(crate) fn namespace(text: &str) -> Result<String, &'static str> {
    is_object_name(text).then(|| text.into()).ok_or("give a namespace's name")
}

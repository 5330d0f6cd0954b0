//! The configuration file, parsed once into types that request handling can trust.

pub(crate) mod address;
pub(crate) mod document;
mod fallback;
mod invalid;
pub(crate) mod lint;
mod load;
mod matcher;
pub(crate) mod probe;
pub(crate) mod quota;
mod rule;
mod settings;
#[cfg(test)]
mod tests;
mod validate;
pub(crate) mod value;

pub(crate) use self::load::{KEY, WARNINGS_SHOWN, load_all};
pub(crate) use self::matcher::selector;
pub(crate) use self::settings::{Config, Limits, Replicas, SecretRef, Shutdown, Tls, Upstream};

//! The certificate and CA files that a configuration names, each with its last good value.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::Files;
use super::outcome;
use crate::config::Config;
use crate::net::tls::{Pair, Trust};

pub(super) struct Sources {
    /// `None` under `tls.secret`.
    pub(super) certificate: Option<Source<Pair>>,
    pub(super) client_ca: Option<Source<Trust>>,
    pub(super) upstream_ca: Option<Source<Trust>>,
    pub(super) upstream_certificate: Option<Source<Pair>>,
}

pub(super) struct Source<T> {
    /// The `source` label of its reloads.
    name: &'static str,
    /// The configuration's keys, for errors.
    field: &'static str,
    files: Files,
    parse: fn(&[Vec<u8>]) -> Result<T, String>,
    /// The last good value, or why there has never been one.
    pub(super) value: Result<Arc<T>, String>,
}

impl Sources {
    /// Relative paths start at `folder`. A file that `previous` also names keeps its last good value.
    pub(super) fn open(config: &Config, folder: &Path, previous: Option<&Self>) -> Self {
        let (tls, upstream) = (&config.tls, &config.upstream);
        let pair = |contents: &[Vec<u8>]| Pair::from_pem(&contents[0], &contents[1]);
        let trust = |contents: &[Vec<u8>]| Trust::from_pem(&contents[0]);
        let paths = |files: &[Option<&PathBuf>]| {
            files.iter().map(|file| Some(folder.join((*file)?))).collect::<Option<Vec<_>>>()
        };
        Self {
            certificate: paths(&[Some(&tls.cert_file), Some(&tls.key_file)])
                .filter(|_| tls.secret.is_none())
                .map(|paths| {
                    Source::open(
                        "certificate",
                        "tls.certFile, tls.keyFile",
                        paths,
                        pair,
                        previous.and_then(|p| p.certificate.as_ref()),
                    )
                }),
            client_ca: paths(&[tls.client_ca_file.as_ref()]).map(|paths| {
                Source::open(
                    "clientCA",
                    "tls.clientCAFile",
                    paths,
                    trust,
                    previous.and_then(|p| p.client_ca.as_ref()),
                )
            }),
            upstream_ca: paths(&[upstream.ca_file.as_ref()]).map(|paths| {
                Source::open(
                    "upstreamCA",
                    "upstream.caFile",
                    paths,
                    trust,
                    previous.and_then(|p| p.upstream_ca.as_ref()),
                )
            }),
            upstream_certificate: paths(&[
                upstream.client_cert_file.as_ref(),
                upstream.client_key_file.as_ref(),
            ])
            .map(|paths| {
                let previous = previous.and_then(|p| p.upstream_certificate.as_ref());
                Source::open(
                    "upstreamCertificate",
                    "upstream.clientCertFile, upstream.clientKeyFile",
                    paths,
                    pair,
                    previous,
                )
            }),
        }
    }

    /// Each source's name and files, and why it has no value if it has none.
    pub(super) fn each(&self) -> impl Iterator<Item = (&'static str, &Files, Option<&String>)> {
        let pairs = [&self.certificate, &self.upstream_certificate]
            .into_iter()
            .flatten()
            .map(Source::summary);
        pairs.chain([&self.client_ca, &self.upstream_ca].into_iter().flatten().map(Source::summary))
    }

    /// Why the proxy cannot serve with these.
    pub(super) fn missing(&self) -> Option<&String> {
        self.each().find_map(|(_, _, missing)| missing)
    }
}

impl<T> Source<T> {
    fn open(
        name: &'static str,
        field: &'static str,
        paths: Vec<PathBuf>,
        parse: fn(&[Vec<u8>]) -> Result<T, String>,
        previous: Option<&Self>,
    ) -> Self {
        if let Some(same) = previous.filter(|previous| previous.files.paths == paths) {
            return Self {
                name,
                field,
                files: same.files.clone(),
                parse,
                value: same.value.clone(),
            };
        }
        let mut source =
            Self { name, field, files: Files::open(paths), parse, value: Err(String::new()) };
        source.value = source.read(|_| Ok(()));
        source
    }

    /// Takes up a change to the files, if it parses and `accept` agrees. Says whether it did.
    pub(super) fn refresh(&mut self, accept: impl FnOnce(&T) -> Result<(), String>) -> bool {
        if !self.files.refresh() {
            return false;
        }
        let read = self.read(accept);
        outcome::reloaded(self.name, read.as_ref().err());
        let replaces = read.is_ok() || self.value.is_err();
        if replaces {
            self.value = read;
        }
        replaces
    }

    fn read(&self, accept: impl FnOnce(&T) -> Result<(), String>) -> Result<Arc<T>, String> {
        let contents = self.files.contents().map_err(|why| format!("{}: {why}", self.field))?;
        (self.parse)(&contents).and_then(|value| accept(&value).map(|()| Arc::new(value))).map_err(
            |why| {
                let paths: Vec<_> =
                    self.files.paths.iter().map(|path| path.display().to_string()).collect();
                format!("{}: {}: {why}", self.field, paths.join(", "))
            },
        )
    }

    fn summary(&self) -> (&'static str, &Files, Option<&String>) {
        (self.name, &self.files, self.value.as_ref().err())
    }
}

/// The value of a source that the configuration may leave out. `None` if it is named but unusable.
pub(super) fn usable<T>(source: &Option<Source<T>>) -> Option<Option<Arc<T>>> {
    source.as_ref().map(|source| source.value.clone()).transpose().ok()
}

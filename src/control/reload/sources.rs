//! The certificate and CA files that a configuration names, each with its last good value.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::Files;
use super::outcome::{self, Kind, News, Unusable};
use crate::config::Config;
use crate::net::tls::{self, Pair, Trust};

pub(super) struct Sources {
    /// `None` under `tls.secret`.
    pub(super) certificate: Option<FileSource<Pair>>,
    pub(super) client_ca: Option<FileSource<Trust>>,
    pub(super) upstream_ca: Option<FileSource<Trust>>,
    pub(super) upstream_certificate: Option<FileSource<Pair>>,
}

pub(super) struct FileSource<T> {
    kind: Kind,
    files: Files,
    parse: Parse<T>,
    /// The last good value, or why there has never been one.
    pub(super) value: Result<Arc<T>, Unusable>,
}

type Parse<T> = fn(&[Vec<u8>]) -> Result<T, tls::Error>;

impl Sources {
    /// Relative paths start at `folder`. A file that `previous` also names keeps its last good value.
    pub(super) fn open(config: &Config, folder: &Path, previous: Option<&Self>) -> Self {
        let (tls, upstream) = (&config.tls, &config.upstream);
        let pair = |contents: &[Vec<u8>]| Pair::from_pem(&contents[0], &contents[1]);
        let trust = |contents: &[Vec<u8>]| Trust::from_pem(&contents[0]);
        let paths = |files: &[Option<&PathBuf>]| {
            files.iter().map(|file| Some(folder.join((*file)?))).collect::<Option<Vec<_>>>()
        };
        let serving = match tls.secret {
            None => paths(&[Some(&tls.cert_file), Some(&tls.key_file)]),
            Some(_) => None,
        };
        let identity =
            paths(&[upstream.client_cert_file.as_ref(), upstream.client_key_file.as_ref()]);
        Self {
            certificate: serving.map(|paths| {
                FileSource::open(Kind::Certificate, paths, pair, previous.map(|p| &p.certificate))
            }),
            client_ca: paths(&[tls.client_ca_file.as_ref()]).map(|paths| {
                FileSource::open(Kind::ClientCa, paths, trust, previous.map(|p| &p.client_ca))
            }),
            upstream_ca: paths(&[upstream.ca_file.as_ref()]).map(|paths| {
                FileSource::open(Kind::UpstreamCa, paths, trust, previous.map(|p| &p.upstream_ca))
            }),
            upstream_certificate: identity.map(|paths| {
                let previous = previous.map(|p| &p.upstream_certificate);
                FileSource::open(Kind::UpstreamCertificate, paths, pair, previous)
            }),
        }
    }

    /// Each source's kind and files, and why it has no value if it has none.
    pub(super) fn each(&self) -> impl Iterator<Item = (Kind, &Files, Option<&Unusable>)> {
        let pairs = [&self.certificate, &self.upstream_certificate]
            .into_iter()
            .flatten()
            .map(FileSource::summary);
        pairs.chain(
            [&self.client_ca, &self.upstream_ca].into_iter().flatten().map(FileSource::summary),
        )
    }

    /// Why the proxy cannot serve with these.
    pub(super) fn missing(&self) -> Option<&Unusable> {
        self.each().find_map(|(_, _, missing)| missing)
    }
}

impl<T> FileSource<T> {
    fn open(
        kind: Kind,
        paths: Vec<PathBuf>,
        parse: Parse<T>,
        previous: Option<&Option<Self>>,
    ) -> Self {
        if let Some(same) = previous.and_then(Option::as_ref).filter(|old| old.files.paths == paths)
        {
            return Self { kind, files: same.files.clone(), parse, value: same.value.clone() };
        }
        let files = Files::open(paths);
        Self { kind, value: read(kind, &files, parse), files, parse }
    }

    /// Applies a change to the files, if it parses and `accept` agrees. Returns whether `value` was
    /// replaced.
    pub(super) fn refresh(
        &mut self,
        news: &mut News,
        accept: impl FnOnce(&T) -> Result<(), tls::Error>,
    ) -> bool {
        if !self.files.refresh() {
            return false;
        }
        let read = read(self.kind, &self.files, |contents| {
            (self.parse)(contents).and_then(|value| accept(&value).map(|()| value))
        });
        match &read {
            Ok(_) => news.reloaded(self.kind),
            Err(error) => outcome::failed(self.kind, error),
        }
        let replaces = read.is_ok() || self.value.is_err();
        if replaces {
            self.value = read;
        }
        replaces
    }

    fn summary(&self) -> (Kind, &Files, Option<&Unusable>) {
        (self.kind, &self.files, self.value.as_ref().err())
    }
}

fn read<T>(
    kind: Kind,
    files: &Files,
    parse: impl FnOnce(&[Vec<u8>]) -> Result<T, tls::Error>,
) -> Result<Arc<T>, Unusable> {
    let contents = files.contents().map_err(|error| Unusable::File { kind, error })?;
    parse(&contents).map(Arc::new).map_err(|error| {
        let paths: Vec<_> = files.paths.iter().map(|path| path.display().to_string()).collect();
        Unusable::Content { kind, paths: paths.join(", "), error }
    })
}

/// The value of a source that the configuration may leave out. `None` if it is named but unusable.
pub(super) fn usable<T>(source: &Option<FileSource<T>>) -> Option<Option<Arc<T>>> {
    source.as_ref().map(|source| source.value.clone()).transpose().ok()
}

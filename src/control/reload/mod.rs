//! Keeps the snapshot in step with the files and the API: reread, compare, build, then swap.

mod files;
mod hints;
mod outcome;
mod sources;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use self::files::Files;
use self::hints::Hints;
use self::sources::{Sources, usable};
use crate::cluster::{SecretPair, Watches};
use crate::config::Config;
use crate::net::tls::{self, Keyring, Pair, Standing};
use crate::runtime::{Runtime, Snapshot};
use crate::telemetry::log;
use crate::upstream::Upstream;

pub(crate) struct Reloader {
    file: Files,
    config: Config,
    /// A valid configuration that waits for a file it names, and whether that has been reported.
    candidate: Option<(Config, bool)>,
    sources: Sources,
    keyring: Keyring,
    standing: Option<Standing>,
    /// The last version of `tls.secret` that was seen.
    secret: Option<Arc<SecretPair>>,
    watches: Watches,
    upstream: Arc<Upstream>,
    hints: Hints,
}

impl Reloader {
    /// Fails only on the configuration itself. Certificates may come later.
    pub(crate) fn open(path: &Path) -> Result<(Self, Snapshot), Box<dyn std::error::Error>> {
        let file = Files::open(vec![std::path::absolute(path)?]);
        let config = parse(&file, true)?;
        let (sources, hints) = (Sources::open(&config, &folder(&file), None), Hints::new());
        let watches = Watches::new(hints.sender.clone());
        let upstream = upstream(&config, &sources, &watches);
        outcome::opened("config", None);
        sources.each().for_each(|(name, _, missing)| outcome::opened(name, missing));
        let mut reloader = Self {
            file,
            config,
            candidate: None,
            sources,
            keyring: Keyring::default(),
            standing: None,
            secret: None,
            watches,
            upstream,
            hints,
        };
        reloader.take_up_config(true);
        reloader.choose_pair();
        let snapshot = reloader.snapshot(None);
        Ok((reloader, snapshot))
    }

    /// Runs on a thread of its own, so that a slow disk or a large key delays no request.
    pub(crate) fn run(mut self, runtime: &'static Runtime) -> ! {
        loop {
            let files = || self.sources.each().map(|(_, files, _)| files).chain([&self.file]);
            self.hints.watch(files().flat_map(Files::folders));
            self.hints.wait(files().filter_map(Files::due).min());

            let changed = self.refresh_config()
                | self.refresh_files()
                | self.refresh_secret()
                | self.choose_pair();
            if let Some((replicas, addresses)) =
                self.upstream.replicas.as_ref().zip(self.watches.replicas(&self.config))
            {
                replicas.set(&addresses);
            }
            if changed {
                runtime.replace(self.snapshot(Some(&runtime.snapshot.load())));
            }
        }
    }

    fn refresh_config(&mut self) -> bool {
        if self.file.refresh() {
            let parsed = parse(&self.file, false)
                .inspect_err(|error| outcome::reloaded("config", Some(error)));
            self.candidate = parsed.ok().map(|config| (config, false));
        }
        let Some((mut config, reported)) = self.candidate.take() else { return false };
        let sources = Sources::open(&config, &folder(&self.file), Some(&self.sources));
        if let Some(missing) = sources.missing().filter(|_| self.sources.missing().is_none()) {
            if !reported {
                outcome::reloaded("config", Some(missing));
            }
            self.candidate = Some((config, true));
            return false;
        }
        if (config.listen, config.admin) != (self.config.listen, self.config.admin) {
            log::warn(
                "config_warning",
                json!({"warning": "`listen` and `admin` change only at a restart"}),
            );
            (config.listen, config.admin) = (self.config.listen, self.config.admin);
        }
        let is_new = |among: &Sources, name, files: &Files| {
            !among.each().any(|(n, f, _)| n == name && f.paths == files.paths)
        };
        self.sources
            .each()
            .filter(|(name, files, _)| is_new(&sources, *name, files))
            .for_each(|(name, ..)| outcome::closed(name));
        let mut new_certificate = false;
        for (name, _, missing) in
            sources.each().filter(|(name, files, _)| is_new(&self.sources, *name, files))
        {
            outcome::opened(name, missing);
            new_certificate |= name == "certificate";
        }
        if config.upstream != self.config.upstream {
            self.upstream = upstream(&config, &sources, &self.watches);
        }
        (self.config, self.sources) = (config, sources);
        self.take_up_config(new_certificate);
        outcome::reloaded("config", None);
        true
    }

    fn take_up_config(&mut self, new_certificate: bool) {
        self.watches.follow(&self.config);
        if self.config.tls.secret.is_some() && self.secret.is_none() {
            outcome::opened("secret", None);
        } else if self.config.tls.secret.is_none() && self.secret.take().is_some() {
            outcome::closed("secret");
        }
        if let Some(pair) = usable(&self.sources.certificate).flatten().filter(|_| new_certificate)
            && let Err(error) = self.keyring.offer(Pair::clone(&pair))
        {
            outcome::reloaded("certificate", Some(&error));
        }
        outcome::config_in_force(
            &self.file.contents().unwrap_or_default().concat(),
            self.config.rules.len(),
        );
    }

    fn refresh_files(&mut self) -> bool {
        let Sources { certificate, client_ca, upstream_ca, upstream_certificate } =
            &mut self.sources;
        let ours = certificate
            .as_mut()
            .is_some_and(|source| source.refresh(|pair| self.keyring.offer(pair.clone())))
            | client_ca.as_mut().is_some_and(|source| source.refresh(|_| Ok(())));
        let theirs = upstream_ca.as_mut().is_some_and(|source| source.refresh(|_| Ok(())))
            | upstream_certificate.as_mut().is_some_and(|source| source.refresh(|_| Ok(())));
        if theirs {
            // A new pool, so that no connection outlives the trust that it was made under.
            self.upstream = upstream(&self.config, &self.sources, &self.watches);
        }
        ours | theirs
    }

    fn refresh_secret(&mut self) -> bool {
        let Some(secret) =
            self.watches.secret().filter(|secret| Some(secret) != self.secret.as_ref())
        else {
            return false;
        };
        let offered = Pair::from_pem(&secret.certificate, &secret.key)
            .and_then(|pair| self.keyring.offer(pair));
        outcome::reloaded(
            "secret",
            offered.map_err(|why| format!("tls.secret: {}: {why}", secret.name)).err().as_ref(),
        );
        self.secret = Some(secret);
        true
    }

    /// Runs on every round, since time alone can change which pair is valid.
    fn choose_pair(&mut self) -> bool {
        let before = self.keyring.current().map(|pair| pair.chain.clone());
        let standing = if self.config.tls.trusted_by.is_empty() {
            self.keyring.choose_newest();
            None
        } else {
            let configurations = self.watches.callers();
            let callers = configurations
                .as_ref()
                .map(|all| all.iter().flat_map(|callers| callers.iter()).collect::<Vec<_>>());
            Some(self.keyring.choose_trusted(callers.as_deref()))
        };
        if std::mem::replace(&mut self.standing, standing) != standing {
            outcome::standing(standing);
        }
        self.keyring
            .current()
            .filter(|pair| Some(&pair.chain) != before.as_ref())
            .inspect(|pair| outcome::serving(pair))
            .is_some()
    }

    fn snapshot(&self, previous: Option<&Snapshot>) -> Snapshot {
        let (pair, client_ca) = (self.keyring.current(), usable(&self.sources.client_ca));
        let no_pair = || pair.is_none().then(|| "tls.secret has no usable pair yet".to_owned());
        Snapshot {
            server_tls: pair
                .zip(client_ca)
                .map(|(pair, client_ca)| tls::server_config(pair, client_ca)),
            namespaces: self.watches.namespaces(),
            unready: self
                .sources
                .missing()
                .cloned()
                .or_else(no_pair)
                .map(|why| format!("waiting for a certificate: {why}")),
            ..Snapshot::new(self.config.clone(), self.upstream.clone(), previous)
        }
    }
}

fn folder(file: &Files) -> PathBuf {
    file.paths[0].parent().map(Into::into).unwrap_or_default()
}

/// At start-up an error goes to a person, with its snippet; later it goes to the log.
fn parse(file: &Files, with_snippet: bool) -> Result<Config, String> {
    let parsed = Config::parse(&file.paths[0].display().to_string(), &file.contents()?.concat());
    let (config, warnings) = parsed.map_err(|problem| {
        if with_snippet { problem.to_string() } else { problem.summary().into() }
    })?;
    for warning in warnings {
        log::warn("config_warning", json!({"warning": warning.summary()}));
    }
    Ok(config)
}

fn upstream(config: &Config, sources: &Sources, watches: &Watches) -> Arc<Upstream> {
    let files = usable(&sources.upstream_ca).zip(usable(&sources.upstream_certificate));
    let tls = files.map(|(ca, identity)| tls::client_config(ca, identity.as_deref()));
    Arc::new(Upstream::new(&config.upstream, tls, &watches.own_namespace))
}

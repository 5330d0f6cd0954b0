//! Keeps the snapshot in step with the files and the API: reread, compare, build, then swap.

mod files;
mod hints;
mod outcome;
mod placement;
mod sources;

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use tokio::time::Instant;

use self::files::Files;
use self::hints::Hints;
use self::outcome::{Kind, News};
pub(crate) use self::placement::Placement;
use self::sources::{Sources, usable};
use crate::cluster::{SecretPair, Watches};
use crate::config::document::Problem;
use crate::config::{Config, WARNINGS_SHOWN};
use crate::net::tls::{self, Acceptance, Keyring, Pair, Trust};
use crate::policy::Preset;
use crate::proxy::{ConfigFile, Proxy, Snapshot};
use crate::telemetry::log;
use crate::text;
use crate::upstream::{self, Upstream};
use crate::wire::Certificate;

pub(crate) struct Reloader {
    file: Files,
    config: Config,
    source: Arc<ConfigFile>,
    placement: Placement,
    /// What other replicas are verified with, if that is their Service's caBundles.
    replica_trust: Option<Arc<Trust>>,
    upstream_tls: upstream::Tls,
    /// This is a standby, and no caBundle of its Service trusts its certificate.
    is_untrusted: bool,
    /// Whether a webhook configuration calls its Service. `None` until one has.
    is_registered: Option<bool>,
    /// A valid configuration that waits for a file it names, and whether that has been reported.
    candidate: Option<(Config, bool)>,
    sources: Sources,
    keyring: Keyring,
    standing: Option<Acceptance>,
    /// The last version of `tls.secret` that was seen.
    secret: Option<Arc<SecretPair>>,
    watches: Watches,
    upstream: Arc<Upstream>,
    hints: Hints,
    news: News,
}

impl Reloader {
    /// Fails only on the configuration itself. Certificates may come later.
    pub(crate) fn open(path: PathBuf, placement: Placement) -> Result<(Self, Snapshot), Problem> {
        let file = Files::open(vec![path]);
        let config = parse(&file, &placement)?;
        let (sources, hints) = (Sources::open(&config, &folder(&file), None), Hints::new());
        let watches = Watches::new(hints.sender.clone());
        let upstream = Upstream::new(&config.upstream).into();
        let webhook = placement.server_name.as_ref().map(|name| name.0.to_str());
        outcome::placed(&webhook.unwrap_or_default(), &config.upstream);
        outcome::opened(Kind::Config, None);
        sources.each().for_each(|(name, _, missing)| outcome::opened(name, missing));
        let mut reloader = Self {
            file,
            config,
            source: Arc::default(),
            replica_trust: None,
            upstream_tls: upstream::Tls::default(),
            is_untrusted: false,
            is_registered: None,
            candidate: None,
            sources,
            keyring: Keyring::new(placement.server_name.clone().map(|name| name.0)),
            placement,
            standing: None,
            secret: None,
            watches,
            upstream,
            hints,
            news: News::default(),
        };
        reloader.apply_config(true);
        reloader.choose_pair();
        reloader.reload_upstream_files();
        reloader.refresh_replica_trust();
        let snapshot = reloader.snapshot(None);
        reloader.news.tell();
        Ok((reloader, snapshot))
    }

    /// Runs on a thread of its own, so that a slow disk or a large key delays no request.
    /// It ends only if a watch's task has died.
    pub(crate) fn run(mut self, proxy: &Proxy) {
        while self.watches.are_running() {
            let files = || self.sources.each().map(|(_, files, _)| files).chain([&self.file]);
            self.hints.watch(files().flat_map(Files::folders));
            self.hints.wait(files().filter_map(Files::due).min());

            let changed = self.refresh_config()
                | self.refresh_files()
                | self.refresh_secret()
                | self.choose_pair()
                | self.refresh_replica_trust();
            if let Some(pods) = self.watches.pods(&self.config) {
                self.upstream.set_pods(pods);
            }
            if let Some(is_registered) = self.watches.is_registered()
                && is_registered != self.is_registered.unwrap_or(false)
            {
                self.is_registered = Some(is_registered);
                outcome::registered(is_registered);
            }
            if changed {
                proxy.replace(self.snapshot(Some(&proxy.loaded())));
            }
            self.news.tell();
        }
    }

    fn refresh_config(&mut self) -> bool {
        if self.file.refresh() {
            let parsed = parse(&self.file, &self.placement)
                .inspect_err(|problem| outcome::failed(Kind::Config, problem.summary()));
            self.candidate = parsed.ok().map(|config| (config, false));
        }
        let Some((mut config, reported)) = self.candidate.take() else { return false };
        let sources = Sources::open(&config, &folder(&self.file), Some(&self.sources));
        if self.sources.missing().is_none()
            && let Some(missing) = sources.missing()
        {
            if !reported {
                outcome::failed(Kind::Config, missing);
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
            new_certificate |= name == Kind::Certificate;
        }
        if config.rules.is_empty() && !self.config.rules.is_empty() {
            let message = "the new configuration has no rules; if an upgrade reset them, pass them to inject with --config";
            log::warn(
                "rules_removed",
                json!({"rules": self.config.rules.len(), "message": message}),
            );
        }
        let before = std::mem::replace(&mut self.config, config).upstream;
        self.sources = sources;
        if before != self.config.upstream {
            self.reload_upstream_files();
        }
        self.apply_config(new_certificate);
        self.news.reloaded(Kind::Config);
        true
    }

    fn apply_config(&mut self, new_certificate: bool) {
        self.watches.follow(&self.config);
        if self.config.tls.secret.is_some() && self.secret.is_none() {
            outcome::opened(Kind::Secret, None);
        } else if self.config.tls.secret.is_none() && self.secret.take().is_some() {
            outcome::closed(Kind::Secret);
        }
        if new_certificate
            && let Some(pair) = usable(&self.sources.certificate).flatten()
            && let Err(error) = self.keyring.offer(Pair::clone(&pair))
        {
            outcome::failed(Kind::Certificate, error);
        }
        let file = self.file.contents().unwrap_or_default().concat();
        self.source = Arc::new(ConfigFile {
            text: text::decode(&file).0.into(),
            sha256: text::sha256(&file),
        });
        self.news.configured(&self.source.sha256, self.config.rules.len());
    }

    fn refresh_files(&mut self) -> bool {
        let Sources { certificate, client_ca, upstream_ca, upstream_certificate } =
            &mut self.sources;
        let news = &mut self.news;
        let ours = certificate
            .as_mut()
            .is_some_and(|source| source.refresh(news, |pair| self.keyring.offer(pair.clone())))
            | client_ca.as_mut().is_some_and(|source| source.refresh(news, |_| Ok(())));
        let theirs = upstream_ca.as_mut().is_some_and(|source| source.refresh(news, |_| Ok(())))
            | upstream_certificate.as_mut().is_some_and(|source| source.refresh(news, |_| Ok(())));
        if theirs {
            self.reload_upstream_files();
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
        let named = |why| format!("{}: {}: {why}", Kind::Secret.field(), secret.name);
        match offered {
            Ok(()) => self.news.reloaded(Kind::Secret),
            Err(why) => outcome::failed(Kind::Secret, named(why)),
        }
        self.secret = Some(secret);
        true
    }

    /// Runs on every round, since time alone can change which pair is valid.
    fn choose_pair(&mut self) -> bool {
        let before = self.keyring.current().map(|pair| pair.chain.clone());
        let standing = if self.config.tls.trusted_by.is_empty() {
            self.keyring.choose_newest(jiff::Timestamp::now());
            None
        } else {
            let configurations = self.watches.callers();
            let callers = configurations
                .as_ref()
                .map(|all| all.iter().flat_map(|callers| callers.iter()).collect::<Vec<_>>());
            Some(self.keyring.choose_trusted(callers.as_deref(), Instant::now()))
        };
        if std::mem::replace(&mut self.standing, standing) != standing {
            self.news.standing(standing);
        }
        let new = self.keyring.current().filter(|pair| Some(&pair.chain) != before.as_ref());
        let Some(pair) = new else { return false };
        self.news.serving(pair);
        self.configure_upstream();
        true
    }

    /// Other replicas are verified against the Service's caBundles, as the apiserver does, so it does
    /// not matter which pod sees a renewal first. The proxy also trusts its own certificates, which
    /// are the only trust anchor available for a conversion webhook.
    fn refresh_replica_trust(&mut self) -> bool {
        let mut bundles = self.watches.service_bundles();
        let is_refused =
            |pair: &Pair| !bundles.is_empty() && !bundles.iter().any(|it| it.accepts(&pair.chain));
        let is_untrusted =
            self.config.upstream.is_standby && self.keyring.current().is_some_and(is_refused);
        bundles.extend(usable(&self.sources.upstream_ca).flatten().as_deref().cloned());
        let trust = self
            .config
            .upstream
            .trusts_bundles()
            .then(|| Trust::union(bundles, self.keyring.chains()).into());
        if self.replica_trust != trust {
            self.replica_trust = trust;
            self.upstream_tls.for_others = self.client_tls(true);
            self.configure_upstream();
        }
        std::mem::replace(&mut self.is_untrusted, is_untrusted) != is_untrusted
    }

    fn reload_upstream_files(&mut self) {
        self.upstream_tls.for_url = self.client_tls(false);
        self.upstream_tls.for_others = self.client_tls(true);
        self.configure_upstream();
    }

    fn configure_upstream(&self) {
        let given = self.placement.server_name.clone().map(|name| name.0);
        let own_name = given.or_else(|| self.keyring.current()?.chain.name.clone());
        self.upstream.configure(
            &self.config.upstream,
            upstream::Tls { own_name, ..self.upstream_tls.clone() },
            &self.watches.own_namespace,
        );
    }

    /// `None` while a file that it needs is unusable. Only a webhook on loopback may go unverified.
    fn client_tls(&self, for_others: bool) -> Option<Arc<rustls::ClientConfig>> {
        let (ca, identity) =
            usable(&self.sources.upstream_ca).zip(usable(&self.sources.upstream_certificate))?;
        let trust = if for_others { Some(self.replica_trust.clone().or(ca)?) } else { ca };
        Some(tls::client_config(trust, identity.as_deref()))
    }

    fn snapshot(&self, previous: Option<&Snapshot>) -> Snapshot {
        let (pair, client_ca) = (self.keyring.current(), usable(&self.sources.client_ca));
        let no_pair = || {
            let why = self.keyring.refusal.as_ref().map(ToString::to_string);
            pair.is_none().then(|| why.unwrap_or("tls.secret has no usable pair yet".into()))
        };
        let mut snapshot = Snapshot::new(self.config.clone(), self.upstream.clone(), previous);
        snapshot.certificate = pair.map(|pair| Certificate {
            serial: pair.chain.serial.clone(),
            expires: pair.chain.expires,
        });
        snapshot.server_tls = pair.zip(client_ca).map(|(pair, ca)| tls::server_config(pair, ca));
        snapshot.source = self.source.clone();
        snapshot.namespaces = self.watches.namespaces();
        let missing = self.sources.missing().map(ToString::to_string).or_else(no_pair);
        snapshot.unready = missing.map(|why| format!("waiting for a certificate: {why}"));
        if self.is_untrusted {
            snapshot.unready.get_or_insert("no caBundle of the Service trusts this certificate, so the apiserver would refuse it".into());
        }
        snapshot
    }
}

fn folder(file: &Files) -> PathBuf {
    file.paths[0].parent().map(Into::into).unwrap_or_default()
}

fn parse(file: &Files, placement: &Placement) -> Result<Config, Problem> {
    let name = file.paths[0].display().to_string();
    let contents = file.contents().map_err(|unreadable| Problem::new(&name, &unreadable.why))?;
    let (mut config, warnings) = Config::parse(&name, &contents.concat())?;
    for warning in warnings.iter().take(WARNINGS_SHOWN) {
        log::warn("config_warning", json!({"warning": warning.summary()}));
    }
    let home = placement.home().inspect(|home| config.set_home(home));
    if home.is_none_or(|home| home.workload.is_empty())
        && config.rules.iter().any(|rule| rule.matcher.preset == Some(Preset::Own))
    {
        let warning = "`preset: own` matches nothing, since the webhook's workload is not known; run `failopen inject` again, or give --workload and --account";
        log::warn("config_warning", json!({"warning": warning}));
    }
    let Some(service) = &placement.standby else {
        if config.upstream.url.is_loopback() {
            config.upstream.pod_ip = placement.pod_ip;
        }
        placement.service.iter().for_each(|service| config.set_own_service(service));
        if config.upstream.replicas.is_some() && !config.upstream.knows_replicas() {
            let warning = "upstream.replicas.hedgeAfter has no effect, since no other replica is known; set upstream.replicas.service";
            log::warn("config_warning", json!({"warning": warning}));
        }
        return Ok(config);
    };
    config.for_standby(service).map_err(|why| Problem::new(&name, why))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;
    use std::time::Duration;

    use super::*;

    /// With polling off, only file events can bring these updates.
    #[tokio::test]
    async fn file_events_alone_bring_every_kind_of_update() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let text =
            |n| format!("{{version: 1, upstream: {{url: 'http://[::1]:1', maxInFlight: {n}}}}}");
        let as_the_kubelet = |n: usize| {
            let version = format!("..{n}.{}", fastrand::u64(..));
            fs::create_dir(path(&version))?;
            fs::write(path(&version).join("config"), text(n))?;
            symlink(&version, path("..next"))?;
            fs::rename(path("..next"), path("..data"))
        };
        let in_place = |n| fs::write(path("config"), text(n));
        let renamed =
            |n| fs::write(path("new"), text(n)).and(fs::rename(path("new"), path("config")));
        as_the_kubelet(1).and(symlink("..data/config", path("config"))).unwrap();

        let (mut reloader, snapshot) =
            Reloader::open(path("config"), Placement::default()).unwrap();
        reloader.hints.poll = Duration::from_secs(3600);
        let proxy = Arc::new(Proxy::new(snapshot));
        let reloaded = proxy.clone();
        std::thread::spawn(move || reloader.run(&reloaded));

        let updates: [&dyn Fn(usize) -> _; 4] =
            [&as_the_kubelet, &as_the_kubelet, &in_place, &renamed];
        for (n, update) in (2..).zip(updates) {
            let mut ticks = 0;
            while proxy.snapshot().config.upstream.max_in_flight.0 != n {
                assert!(ticks < 3000, "update {n} never came");
                // Repeated, since an update may happen before its folder is watched.
                if ticks % 100 == 0 {
                    update(n).unwrap();
                }
                ticks += 1;
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

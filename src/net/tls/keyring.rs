//! Holds the last few certificate and key pairs, and chooses the one to serve.

use std::time::Duration;

use jiff::Timestamp;
use rustls::pki_types::ServerName;
use tokio::time::Instant;

use super::error::Error;
use super::pair::{Chain, Pair};
use super::trust::Trust;
use crate::words::words;

const MAX_PAIRS: usize = 4;

/// Our watch can see a new caBundle before an apiserver calls with it.
const APISERVER_LAG: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Keyring {
    /// The newest last.
    pairs: Vec<Pair>,
    current: Option<Pair>,
    /// The callers that use our certificates, and since when they have been as they are.
    callers: Option<(Vec<CallerTrust>, Instant)>,
    /// What callers will expect in a certificate, if that is known.
    name: Option<ServerName<'static>>,
    /// Why the latest pair cannot serve.
    pub(crate) refusal: Option<Error>,
}

/// How the apiserver verifies one webhook of a configuration.
#[derive(Clone, PartialEq)]
pub(crate) struct CallerTrust {
    pub(crate) name: Option<ServerName<'static>>,
    /// `None` if the caBundle is empty or unreadable.
    pub(crate) trust: Option<Trust>,
}

words!(
    /// Whether the caBundles trust any of the pairs.
    Acceptance { Trusted = "trusted", Untrusted = "untrusted", Unknown = "unknown" }
);

impl Keyring {
    pub(crate) fn new(name: Option<ServerName<'static>>) -> Self {
        Self { name, ..Self::default() }
    }

    pub(crate) fn current(&self) -> Option<&Pair> {
        self.current.as_ref()
    }

    pub(crate) fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.pairs.iter().map(|pair| &pair.chain)
    }

    pub(crate) fn offer(&mut self, pair: Pair) -> Result<(), Error> {
        let named = pair.chain.check_name(self.name.as_ref());
        self.refusal = named.clone().err();
        named?;
        let now = Timestamp::now();
        if pair.chain.expires < now
            && self.current().is_some_and(|current| current.chain.expires >= now)
        {
            return Err(Error::Expired(pair.chain.expires));
        }
        self.pairs.retain(|held| held.chain != pair.chain);
        self.pairs.push(pair);
        if self.pairs.len() > MAX_PAIRS {
            let serving =
                self.current().is_some_and(|current| current.chain == self.pairs[0].chain);
            self.pairs.remove(usize::from(serving));
        }
        Ok(())
    }

    /// Chooses the newest pair whose validity has started, or the newest of all if none has.
    pub(crate) fn choose_newest(&mut self, now: Timestamp) {
        let started = self.pairs.iter().rfind(|pair| pair.chain.starts <= now);
        self.current = started.or(self.pairs.last()).cloned();
    }

    /// Chooses the newest pair that all callers trust, or else keeps the current one. A current pair
    /// that they still trust stays until their last change is [`APISERVER_LAG`] old. `None` means
    /// that the caBundles are not known.
    pub(crate) fn choose_trusted(
        &mut self,
        callers: Option<&[&CallerTrust]>,
        now: Instant,
    ) -> Acceptance {
        let names = |pair: &Pair, caller: &CallerTrust| {
            caller.name.as_ref().is_some_and(|name| pair.chain.names(name))
        };
        // Webhooks of other Services, whose name is in none of our certificates, are ignored.
        let ours = |caller: &&&CallerTrust| self.pairs.iter().any(|pair| names(pair, caller));
        let concerned: Vec<&CallerTrust> =
            callers.unwrap_or_default().iter().filter(ours).copied().collect();
        if !self
            .callers
            .as_ref()
            .is_some_and(|(known, _)| known.iter().eq(concerned.iter().copied()))
        {
            self.callers = Some((concerned.iter().copied().cloned().collect(), now));
        }
        let trusts = |pair: &Pair, caller: &CallerTrust| {
            names(pair, caller)
                && caller.trust.as_ref().is_some_and(|trust| trust.accepts(&pair.chain))
        };
        let is_trusted = |pair: &Pair| {
            !concerned.is_empty() && concerned.iter().all(|caller| trusts(pair, caller))
        };
        let trusted = self.pairs.iter().rfind(|pair| is_trusted(pair));
        let is_recent =
            self.callers.as_ref().is_some_and(|(_, since)| now < *since + APISERVER_LAG);
        if !(is_recent && self.current().is_some_and(is_trusted)) {
            self.current = trusted.or(self.current()).or(self.pairs.last()).cloned();
        }
        match (trusted, callers) {
            (Some(_), _) => Acceptance::Trusted,
            (None, Some(_)) => Acceptance::Untrusted,
            (None, None) => Acceptance::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair_and_bundle() -> (Pair, String) {
        let made = rcgen::generate_simple_self_signed(["w.ns.svc".into()]).unwrap();
        (
            Pair::from_pem(made.cert.pem().as_bytes(), made.signing_key.serialize_pem().as_bytes())
                .unwrap(),
            made.cert.pem(),
        )
    }

    fn caller(name: &'static str, bundle: &str) -> CallerTrust {
        CallerTrust { name: name.try_into().ok(), trust: Trust::from_pem(bundle.as_bytes()).ok() }
    }

    #[test]
    fn a_new_pair_waits_for_its_first_second_and_one_for_another_name_is_refused() {
        let (old, mut new, now) = (pair_and_bundle().0, pair_and_bundle().0, Timestamp::now());
        new.chain.starts = now + jiff::SignedDuration::from_secs(60);
        let mut keyring = Keyring::new("w.ns.svc".try_into().ok());
        keyring.offer(old.clone()).and(keyring.offer(new.clone())).unwrap();
        for (at, served) in [(now, &old), (new.chain.starts, &new)] {
            keyring.choose_newest(at);
            assert_eq!(keyring.current().unwrap().chain, served.chain);
        }
        assert!(matches!(
            Keyring::new("other.ns.svc".try_into().ok()).offer(old),
            Err(Error::NotFor(_))
        ));
    }

    #[test]
    fn it_follows_the_bundles_and_otherwise_stays_put() {
        let [(old, old_ca), (new, new_ca)] = [(); 2].map(|()| pair_and_bundle());
        let (mut keyring, start) = (Keyring::default(), Instant::now());
        keyring.offer(old.clone()).unwrap();
        assert_eq!(keyring.choose_trusted(None, start), Acceptance::Unknown);
        // More renewals than the keyring holds must not push out the pair in service.
        (0..MAX_PAIRS).for_each(|_| keyring.offer(pair_and_bundle().0).unwrap());
        keyring.offer(new.clone()).unwrap();
        let both = old_ca.clone() + &new_ca;
        for (second, bundles, standing, served) in [
            (0, [&old_ca, &both], Acceptance::Trusted, &old),
            (10, [&old_ca, &new_ca], Acceptance::Untrusted, &old),
            // An apiserver may still be calling with the old CA alone.
            (20, [&both, &both], Acceptance::Trusted, &old),
            (24, [&both, &both], Acceptance::Trusted, &old),
            (25, [&both, &both], Acceptance::Trusted, &new),
            // A pair that is no longer trusted goes at once.
            (25, [&old_ca, &old_ca], Acceptance::Trusted, &old),
            (26, [&both, &both], Acceptance::Trusted, &old),
            (27, [&new_ca, &new_ca], Acceptance::Trusted, &new),
        ] {
            let [a, b] = bundles.map(|bundle| caller("w.ns.svc", bundle));
            let callers = [&a, &b, &caller("other.ns.svc", "")];
            let now = start + Duration::from_secs(second);
            assert_eq!(keyring.choose_trusted(Some(&callers), now), standing);
            assert_eq!(keyring.current().unwrap().chain, served.chain, "at {second} s");
        }
    }

    #[test]
    fn a_pair_that_the_bundles_have_long_trusted_is_served_at_once() {
        let made = [(); 3].map(|()| pair_and_bundle());
        let all = caller("w.ns.svc", &made.iter().map(|(_, ca)| ca.as_str()).collect::<String>());
        let (mut keyring, start) = (Keyring::default(), Instant::now());
        for ((pair, _), second) in made.into_iter().zip([0, 60, 61]) {
            keyring.offer(pair.clone()).unwrap();
            keyring.choose_trusted(Some(&[&all]), start + Duration::from_secs(second));
            assert_eq!(keyring.current().unwrap().chain, pair.chain, "at {second} s");
        }
    }
}

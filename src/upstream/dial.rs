//! Opens a TCP connection to a host, which may be a name with several addresses.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::failure::Failure;
use super::stream::Duplex;
use crate::net::is_out_of_descriptors;

/// The next address is tried after this long. Within a cluster a connection takes far less.
const STAGGER: Duration = Duration::from_millis(50);
const MAX_ADDRESSES: usize = 16;

type Lookup = Shared<BoxFuture<'static, Result<Vec<SocketAddr>, Arc<io::Error>>>>;

pub(super) struct Dialer {
    host: String,
    pub(super) port: u16,
    /// Applies separately to the DNS lookup and to connecting.
    timeout: Duration,
    resolver: fn(&str, u16) -> io::Result<Vec<SocketAddr>>,
    /// Callers share a lookup for as long as it runs. There is no cache.
    lookup: Mutex<Option<(AbortHandle, Lookup)>>,
    last_good: Mutex<Option<SocketAddr>>,
    /// Another address of the same host, which is tried after the rest.
    pub(super) also: Option<IpAddr>,
}

impl Dialer {
    pub(super) fn new(host: &str, port: u16, timeout: Duration) -> Self {
        Self {
            host: host.into(),
            port,
            timeout,
            resolver: |host, port| Ok((host, port).to_socket_addrs()?.collect()),
            lookup: Mutex::default(),
            last_good: Mutex::default(),
            also: None,
        }
    }

    /// `host:port`.
    pub(super) fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    pub(super) fn is_like(&self, other: &Self) -> bool {
        (&self.host, self.port, self.timeout) == (&other.host, other.port, other.timeout)
    }

    pub(super) async fn dial(&self) -> Result<TcpStream, Failure> {
        self.connect(self.resolve().await?).await
    }

    async fn resolve(&self) -> Result<Vec<SocketAddr>, Failure> {
        if let Ok(ip) = self.host.parse::<IpAddr>() {
            return Ok(vec![(ip, self.port).into()]);
        }
        timeout(self.timeout, self.shared_lookup())
            .await
            .unwrap_or_else(|elapsed| Err(Arc::new(elapsed.into())))
            .map_err(|error| Failure::Lookup { host: self.host.clone(), error })
    }

    fn shared_lookup(&self) -> Lookup {
        let mut lookup = self.lookup.lock();
        lookup.take_if(|(thread, _)| thread.is_finished());
        let (_, shared) = lookup.get_or_insert_with(|| {
            let (resolver, host, port) = (self.resolver, self.host.clone(), self.port);
            let thread = spawn_blocking(move || resolver(&host, port));
            (
                thread.abort_handle(),
                async { Ok(thread.await.map_err(io::Error::from)??) }.boxed().shared(),
            )
        });
        shared.clone()
    }

    async fn connect(&self, mut addresses: Vec<SocketAddr>) -> Result<TcpStream, Failure> {
        addresses.extend(self.also.map(|ip| SocketAddr::from((ip, self.port))));
        let last_good = *self.last_good.lock();
        addresses.sort_by_key(|address| Some(*address) != last_good);
        addresses.truncate(MAX_ADDRESSES);
        let connected = timeout(self.timeout, race(addresses)).await;
        let (address, tcp) =
            connected.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
                Failure::Connect { address: format!("{}:{}", self.host, self.port), error }
            })?;
        *self.last_good.lock() = Some(address);
        Ok(tcp)
    }
}

/// The first connection to succeed. Each address starts when the last has failed or is slow.
async fn race(addresses: Vec<SocketAddr>) -> io::Result<(SocketAddr, TcpStream)> {
    let connect = async |address| {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true).map(|()| (address, tcp))
    };
    let (mut waiting, mut running) = (addresses.into_iter(), FuturesUnordered::new());
    let mut errors = Vec::new();
    loop {
        running.extend(waiting.next().map(connect));
        tokio::select! {
            ended = running.next() => match ended {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(error)) => errors.push(error),
                None => break,
            },
            () = sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
    // Report the most informative error: running out of descriptors first, and last an address
    // family that this host lacks.
    let weight = |error: &io::Error| {
        (is_out_of_descriptors(error), error.kind() != io::ErrorKind::AddrNotAvailable)
    };
    Err(errors.into_iter().max_by_key(weight).unwrap_or_else(|| io::Error::other("no address")))
}

/// No caller waits longer.
const LONGEST_HANDSHAKE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) enum Security {
    Plain,
    Tls(Arc<rustls::ClientConfig>, ServerName<'static>),
    /// TLS is called for, but a file that it needs is not usable yet.
    NotLoaded,
}

impl Security {
    pub(super) async fn secure(&self, tcp: TcpStream) -> Result<Box<dyn Duplex>, Failure> {
        match self {
            Self::Plain => Ok(Box::new(tcp)),
            Self::Tls(config, name) => {
                let handshake = TlsConnector::from(config.clone()).connect(name.clone(), tcp);
                let stream = timeout(LONGEST_HANDSHAKE, handshake)
                    .await
                    .unwrap_or_else(|elapsed| Err(elapsed.into()));
                Ok(Box::new(stream.map_err(Failure::Handshake)?))
            }
            Self::NotLoaded => Err(Failure::NotReady),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures_util::future::join_all;
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn an_address_that_drops_packets_does_not_hide_one_that_works() {
        // Linux drops the packets that open a connection once a listener's backlog is full.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (dropping, _listener) = (socket.local_addr().unwrap(), socket.listen(0).unwrap());
        let _fills_it = TcpStream::connect(dropping).await.unwrap();
        let alone = Dialer::new("name", 1, 4 * STAGGER).connect(vec![dropping]).await;
        assert!(alone.unwrap_err().to_string().contains("timed out"));

        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (working, dialer) = (listener.local_addr().unwrap(), Dialer::new("name", 1, LONG));
        let tcp = dialer.connect(vec![dropping, working]).await.unwrap();
        assert_eq!((tcp.peer_addr().unwrap(), *dialer.last_good.lock()), (working, Some(working)));
    }

    #[tokio::test]
    async fn a_burst_shares_one_lookup_and_the_next_call_makes_its_own() {
        static LOOKUPS: AtomicUsize = AtomicUsize::new(0);
        static MAY_ANSWER: Mutex<()> = Mutex::new(());
        let resolver = |_: &str, port| {
            drop(MAY_ANSWER.lock());
            LOOKUPS.fetch_add(1, SeqCst);
            Ok(vec![([127, 0, 0, 1], port).into()])
        };
        let dialer = Dialer { resolver, ..Dialer::new("name", 1, LONG) };
        let mut burst: Vec<_> = (0..200).map(|_| dialer.resolve().boxed()).collect();
        let slow = MAY_ANSWER.lock();
        assert!(burst.iter_mut().all(|lookup| lookup.now_or_never().is_none()));
        drop(slow);
        assert!(join_all(burst).await.iter().all(Result::is_ok));
        assert_eq!(LOOKUPS.load(SeqCst), 1);
        dialer.resolve().await.unwrap();
        assert_eq!(LOOKUPS.load(SeqCst), 2);
    }

    #[tokio::test]
    async fn a_failed_lookup_is_named_as_such() {
        let resolver = |_: &str, _| Err(io::Error::other("no such name"));
        let failure = Dialer { resolver, ..Dialer::new("hook.ns.svc", 1, LONG) }.resolve().await;
        assert_eq!(failure.unwrap_err().to_string(), "looking up hook.ns.svc: no such name");
    }
}

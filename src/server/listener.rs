//! Accepts connections up to a limit. At the limit, the oldest that has never sent a whole
//! request makes way, so connections that only stall cannot lock out callers that work.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::config::address::Listen;
use crate::metrics::METRICS;
use crate::upstream::is_out_of_descriptors;

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    pub(crate) roster: Arc<Roster>,
}

/// A listener's open connections.
#[derive(Default)]
pub(crate) struct Roster {
    open: AtomicUsize,
    /// By age.
    unproven: Mutex<BTreeMap<u64, Option<JoinHandle<()>>>>,
}

/// One connection's place on the roster, until it is dropped.
pub(crate) struct Seat {
    roster: Arc<Roster>,
    number: u64,
    proven: AtomicBool,
}

impl Listener {
    pub(crate) fn bind(listen: Listen) -> io::Result<Self> {
        let bind = |address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(4096)?;
            TcpListener::from_std(socket.into())
        };
        let socket = match listen.host {
            Some(host) => bind((host, listen.port).into())?,
            None => match bind((Ipv6Addr::UNSPECIFIED, listen.port).into()) {
                // The host may have no IPv6.
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                    bind((Ipv4Addr::UNSPECIFIED, listen.port).into())?
                }
                bound => bound?,
            },
        };
        Ok(Self { address: socket.local_addr()?, socket, roster: Arc::default() })
    }

    /// Spawns `serve` for each connection, for as long as this is polled.
    pub(crate) async fn run<F>(
        self,
        limit: impl Fn() -> usize,
        serve: impl Fn(TcpStream, Arc<Seat>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let roster = &self.roster;
        for number in 0.. {
            let tcp = match self.socket.accept().await {
                Ok((tcp, _)) => tcp,
                Err(error) => {
                    if !(is_out_of_descriptors(&error) && roster.evict().await) {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    continue;
                }
            };
            if roster.open() >= limit() && !roster.evict().await {
                METRICS.connections_shed.inc();
                continue;
            }
            let _ = tcp.set_nodelay(true);
            roster.open.fetch_add(1, Relaxed);
            roster.unproven.lock().insert(number, None);
            let task = tokio::spawn(serve(
                tcp,
                Arc::new(Seat { roster: roster.clone(), number, proven: false.into() }),
            ));
            if let Some(place) = roster.unproven.lock().get_mut(&number) {
                *place = Some(task);
            }
        }
    }
}

impl Roster {
    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Closes the oldest unproven connection, if there is one.
    async fn evict(&self) -> bool {
        let Some((_, Some(task))) = self.unproven.lock().pop_first() else { return false };
        METRICS.connections_shed.inc();
        task.abort();
        let _ = task.await;
        true
    }
}

impl Seat {
    /// The connection has sent a whole request, and is safe from eviction.
    pub(crate) fn prove(&self) {
        self.proven.store(true, Relaxed);
        self.roster.unproven.lock().remove(&self.number);
    }

    pub(crate) fn is_proven(&self) -> bool {
        self.proven.load(Relaxed)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.roster.unproven.lock().remove(&self.number);
        self.roster.open.fetch_sub(1, Relaxed);
    }
}

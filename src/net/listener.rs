//! Accepts connections up to a limit. At the limit, a stalled or idle connection is evicted, so
//! that such connections cannot lock out real callers. Nor can one peer lock out another.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::activity::{Activity, Need};
use super::peer::{Holdings, Peer};
use crate::config::address::Listen;
use crate::telemetry::metrics::METRICS;

pub(crate) struct Listener {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    pub(crate) connections: Arc<Connections>,
}

/// A listener's open connections, oldest first.
#[derive(Default)]
pub(crate) struct Connections(Mutex<BTreeMap<u64, Entry>>);

struct Entry {
    task: Option<JoinHandle<()>>,
    activity: Arc<Activity>,
}

/// Counts one connection as open, until it is dropped.
pub(crate) struct ConnectionGuard {
    connections: Arc<Connections>,
    number: u64,
    pub(super) activity: Arc<Activity>,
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
        Ok(Self { address: socket.local_addr()?, socket, connections: Arc::default() })
    }

    /// Spawns `serve` for each connection, for as long as this is polled.
    pub(crate) async fn run<F>(
        self,
        limit: impl Fn() -> usize,
        serve: impl Fn(TcpStream, ConnectionGuard) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let connections = &self.connections;
        for number in 0.. {
            let (tcp, peer) = match self.socket.accept().await {
                Ok((tcp, address)) => (tcp, Peer::from(address)),
                Err(error) => {
                    if !(is_out_of_descriptors(&error) && connections.evict(None).await) {
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    continue;
                }
            };
            if connections.open() >= limit() && !connections.evict(Some(peer)).await {
                METRICS.connections_shed.inc();
                continue;
            }
            let _ = tcp.set_nodelay(true);
            let activity = Arc::new(Activity::of(peer));
            connections.0.lock().insert(number, Entry { task: None, activity: activity.clone() });
            let task = tokio::spawn(serve(
                tcp,
                ConnectionGuard { connections: connections.clone(), number, activity },
            ));
            if let Some(entry) = connections.0.lock().get_mut(&number) {
                entry.task = Some(task);
            }
        }
    }
}

impl Connections {
    pub(crate) fn open(&self) -> usize {
        self.0.lock().len()
    }

    /// Closes the connections that have had no request since this was last called.
    pub(crate) fn close_idle(&self) {
        self.0.lock().values().for_each(|entry| entry.activity.leave_if_idle());
    }

    /// Closes one of a peer that must give way to `newcomer`, busy or not; or else one that is not busy.
    /// It is that with the lowest `Need`, the oldest on a tie. False if there is none.
    async fn evict(&self, newcomer: Option<Peer>) -> bool {
        let task = {
            let mut entries = self.0.lock();
            let held = Holdings::from_iter(entries.values().map(|it| (it.activity.peer, 1)));
            let spare = entries.values_mut().filter_map(|entry| {
                let (peer, need) = (entry.activity.peer, entry.activity.need());
                let newcomer = newcomer.unwrap_or(peer);
                let excess = match need {
                    _ if held.yields(peer, newcomer) => held.of(peer),
                    Need::Busy => return None,
                    Need::Idle(_) | Need::New if held.yields(newcomer, peer) => return None,
                    _ => 0,
                };
                Some(((Reverse(excess), need), entry))
            });
            spare.min_by_key(|(order, _)| *order).and_then(|(_, entry)| entry.task.take())
        };
        let Some(task) = task else { return false };
        METRICS.connections_shed.inc();
        task.abort();
        let _ = task.await;
        true
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.connections.0.lock().remove(&self.number);
    }
}

/// `ENFILE` or `EMFILE`, which have no `ErrorKind`.
pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(23 | 24))
}

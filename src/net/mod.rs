//! Sockets, TLS, bodies in memory, and the drain. It knows nothing of reviews or rules.

mod activity;
pub(crate) mod buffer;
pub(crate) mod channel;
mod connection;
pub(crate) mod drain;
mod listener;
pub(crate) mod peer;
pub(crate) mod server;
pub(crate) mod tls;
pub(crate) mod wake;

use std::io;

pub(crate) use self::activity::Activity;
pub(crate) use self::listener::{ConnectionGuard, Connections, Listener};

/// The most that one connection buffers, and so the largest request head.
pub(crate) const READ_BUFFER: usize = 64 << 10;

/// `ENFILE` or `EMFILE`, which have no `ErrorKind`.
pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(23 | 24))
}

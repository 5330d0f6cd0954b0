//! Sockets, TLS, bodies in memory, and the drain. It knows nothing of reviews or rules.

mod activity;
pub(crate) mod buffer;
pub(crate) mod channel;
mod connection;
pub(crate) mod drain;
pub(crate) mod handler;
mod listener;
pub(crate) mod peer;
pub(crate) mod server;
pub(crate) mod tls;

pub(crate) use self::listener::{ConnectionGuard, Connections, Listener, is_out_of_descriptors};

/// The most that one connection buffers, and so the largest request head.
pub(crate) const READ_BUFFER: usize = 64 << 10;

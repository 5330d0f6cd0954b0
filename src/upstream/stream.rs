//! The byte stream to a webhook, with or without TLS, and a copy of what it delivers.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(super) struct TappedStream {
    pub(super) io: Box<dyn Duplex>,
    pub(super) tap: Arc<Mutex<Tap>>,
}

/// A copy of an answer's first raw bytes. hyper discards what it cannot parse, which may include a
/// denial.
#[derive(Default)]
pub(super) struct Tap {
    pub(super) bytes: Vec<u8>,
    pub(super) overflowed: bool,
}

impl Tap {
    pub(super) const LONGEST: usize = 64 << 10;

    fn record(&mut self, bytes: &[u8]) {
        let room = Self::LONGEST - self.bytes.len();
        self.overflowed |= bytes.len() > room;
        self.bytes.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    /// An idle connection keeps room for a usual answer only.
    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(1024);
        self.overflowed = false;
    }
}

impl AsyncRead for TappedStream {
    /// Go treats a close without TLS's `close_notify` as a normal end of data, and webhooks that
    /// answer in HTTP/1.0 rely on it. HTTP's own framing still shows a body that was cut short.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        match Pin::new(&mut self.io).poll_read(cx, buf) {
            Poll::Ready(Ok(())) => {
                self.tap.lock().record(&buf.filled()[before..]);
                Poll::Ready(Ok(()))
            }
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            other => other,
        }
    }
}

/// A webhook may deny a large review and close without reading the rest. A failed write must not
/// hide that answer, so it is the read side that reports a closed connection.
fn unless_closed<T>(
    write: Poll<io::Result<T>>,
    as_if_written: impl FnOnce() -> T,
) -> Poll<io::Result<T>> {
    write.map(|written| match written {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
            ) =>
        {
            Ok(as_if_written())
        }
        other => other,
    })
}

impl AsyncWrite for TappedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.io).poll_write(cx, buf), || buf.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        unless_closed(Pin::new(&mut self.io).poll_write_vectored(cx, bufs), || {
            bufs.iter().map(|buf| buf.len()).sum()
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        unless_closed(Pin::new(&mut self.io).poll_flush(cx), || ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

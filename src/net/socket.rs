//! A TCP connection that takes one system call to read a usual message, and a cheap one to write it.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// rustls asks for 4 KiB at a time.
const READ_AHEAD: usize = 16 << 10;

thread_local! {
    /// Lent to each connection in turn, so that it stays in the processor's cache and an idle
    /// connection holds none.
    static SPARE: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

pub(crate) struct Socket {
    tcp: TcpStream,
    /// A buffer, and the part of it that has come and not been asked for.
    ahead: Option<(Box<[u8]>, Range<usize>)>,
}

impl From<TcpStream> for Socket {
    fn from(tcp: TcpStream) -> Self {
        Self { tcp, ahead: None }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (buffer, unread, outcome) = match self.ahead.take() {
            Some((buffer, unread)) => (buffer, unread, Poll::Ready(Ok(()))),
            None => {
                let mut buffer = SPARE.take().unwrap_or_else(|| vec![0; READ_AHEAD].into());
                let mut read = ReadBuf::new(&mut buffer);
                let outcome = Pin::new(&mut self.tcp).poll_read(cx, &mut read);
                let unread = 0..read.filled().len();
                (buffer, unread, outcome)
            }
        };
        let given = unread.end.min(unread.start + buf.remaining());
        buf.put_slice(&buffer[unread.start..given]);
        if given < unread.end {
            self.ahead = Some((buffer, given..unread.end));
        } else {
            SPARE.set(Some(buffer));
        }
        outcome
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, buf)
    }

    /// `writev` passes through the kernel's file layer, which `send` does not.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match bufs {
            [only] => self.poll_write(cx, only),
            _ => Pin::new(&mut self.tcp).poll_write_vectored(cx, bufs),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// A socket whose peer sends `bytes` and closes.
    async fn receiving(bytes: Vec<u8>) -> Socket {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(async move { peer.write_all(&bytes).await.unwrap() });
        listener.accept().await.unwrap().0.into()
    }

    #[tokio::test]
    async fn connections_that_share_the_buffer_each_get_their_own_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut streams = Vec::new();
        for size in [0, 1, 7000, READ_AHEAD, READ_AHEAD + 1, 300_000] {
            let sent: Vec<u8> = (0..size).map(|_| random.u8(..)).collect();
            streams.push((receiving(sent.clone()).await, sent, Vec::<u8>::new()));
        }
        while !streams.is_empty() {
            let turn = random.usize(..streams.len());
            let (socket, sent, received) = &mut streams[turn];
            let mut piece = vec![0; random.usize(1..6000)];
            let size = socket.read(&mut piece).await.unwrap();
            received.extend(&piece[..size]);
            if size == 0 {
                assert!(received == sent && socket.ahead.is_none(), "of {} bytes", sent.len());
                streams.remove(turn);
            }
        }
    }
}

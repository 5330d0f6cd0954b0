//! Notices connections that stall or stay idle.
//!
//! hyper has one timeout for both, and arms a timer for every request. This module checks counters
//! periodically instead.

use std::cmp::Reverse;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::peer::Peer;

/// A caller opens a connection for a call that is on its way, and never repeats a call that is lost.
/// So for this long, and as long again after its handshake, no drain or crash closes a connection
/// that has had no request, and it is the last idle one to be evicted.
pub(super) const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(2500);

const SAMPLE: Duration = Duration::from_millis(2500);
const LONGEST_HEAD: Duration = Duration::from_secs(10);
/// Longer than the apiserver's 90 s idle timeout, so that the apiserver closes first. A call that
/// races with our close would be lost.
const LONGEST_IDLE: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) peer: Peer,
    /// It has sent a whole request.
    proven: AtomicBool,
    /// When [`FIRST_REQUEST_GRACE`] ends.
    first_request_due: Mutex<Option<Instant>>,
    idle_seconds: AtomicU64,
    begun: AtomicU64,
    ended: AtomicU64,
    /// Bytes have come since the last request ended.
    mid_head: AtomicBool,
    /// Something has been written and not yet flushed.
    mid_write: AtomicBool,
    /// It is to be closed once no request is in progress.
    pub(super) closing: AtomicBool,
    /// `begun + 1` as of the last time that [`Self::leave_if_idle`] found no request in progress. 0
    /// means never.
    idle_at: AtomicU64,
    /// Closes the connection, gracefully.
    pub(super) leave: Notify,
}

/// How much a connection is needed, for eviction. The lowest is evicted first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Need {
    /// It has never sent a whole request.
    Stalled,
    /// Idle for this many seconds.
    Idle(Reverse<u64>),
    /// Its first request is on the way.
    New,
    /// It has a call in progress.
    Busy,
}

/// A request in progress, until it is dropped.
pub(super) struct Busy(pub(super) Arc<Activity>);

impl Activity {
    pub(super) fn of(peer: Peer) -> Self {
        let activity = Self { peer, ..Self::default() };
        activity.start_grace();
        activity
    }

    /// Returns when it ends.
    pub(super) fn start_grace(&self) -> Instant {
        *self.first_request_due.lock().insert(Instant::now() + FIRST_REQUEST_GRACE)
    }

    /// Whether its first request is still expected.
    pub(super) fn is_new(&self) -> bool {
        !self.is_proven() && self.first_request_due.lock().is_some_and(|due| Instant::now() < due)
    }

    pub(crate) fn prove(&self) {
        self.proven.store(true, Relaxed);
    }

    fn is_proven(&self) -> bool {
        self.proven.load(Relaxed)
    }

    pub(super) fn need(&self) -> Need {
        let is_idle = self.begun.load(Relaxed) == self.ended.load(Relaxed);
        match self.is_proven() {
            true if is_idle => Need::Idle(Reverse(self.idle_seconds.load(Relaxed))),
            true => Need::Busy,
            false if self.is_new() => Need::New,
            false => Need::Stalled,
        }
    }

    /// Whether the connection has been idle for at least one `SAMPLE` interval.
    pub(super) fn is_quiet(&self) -> bool {
        self.idle_seconds.load(Relaxed) > 0
    }

    /// Whether every answer has been written, and nothing has come since.
    pub(super) fn is_at_rest(&self) -> bool {
        self.begun.load(Relaxed) == self.ended.load(Relaxed)
            && !self.mid_head.load(Relaxed)
            && !self.mid_write.load(Relaxed)
    }

    /// Closes the connection if it has had no request since this was last called.
    pub(super) fn leave_if_idle(&self) {
        if self.is_new() {
            return;
        }
        let begun = self.begun.load(Relaxed);
        if begun == self.ended.load(Relaxed) && self.idle_at.swap(begun + 1, Relaxed) == begun + 1 {
            self.leave.notify_one();
        }
    }

    pub(super) fn begin(self: &Arc<Self>) -> Busy {
        self.begun.fetch_add(1, Relaxed);
        self.idle_seconds.store(0, Relaxed);
        Busy(self.clone())
    }

    /// Returns when the connection has gone too long without a request.
    pub(super) async fn stalled(&self) {
        let (mut seen, mut idle, mut mid_head) = (0, Duration::ZERO, Duration::ZERO);
        while idle < LONGEST_IDLE && mid_head < LONGEST_HEAD {
            self.idle_seconds.store(idle.as_secs(), Relaxed);
            tokio::time::sleep(SAMPLE).await;
            let ended = self.ended.load(Relaxed);
            if std::mem::replace(&mut seen, ended) != self.begun.load(Relaxed) {
                (idle, mid_head) = (Duration::ZERO, Duration::ZERO);
                continue;
            }
            idle += SAMPLE;
            mid_head += SAMPLE * u32::from(self.mid_head.load(Relaxed));
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.mid_head.store(false, Relaxed);
        self.0.ended.fetch_add(1, Relaxed);
    }
}

/// A stream that tells an [`Activity`] when bytes come and go.
pub(super) struct Watched<T> {
    pub(super) inner: T,
    activity: Option<Arc<Activity>>,
    /// Bytes that were read and handed back. They are read again first.
    pub(super) unread: Bytes,
}

impl<T> Watched<T> {
    /// In HTTP/2, bytes between requests are pings and do not start a request.
    pub(super) fn new(inner: T, activity: Arc<Activity>, bytes_start_requests: bool) -> Self {
        Self { inner, activity: bytes_start_requests.then_some(activity), unread: Bytes::new() }
    }

    fn note_write(&self, is_pending: bool) {
        if let Some(activity) = &self.activity {
            activity.mid_write.store(is_pending, Relaxed);
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = match self.unread.len().min(buf.remaining()) {
            0 => Pin::new(&mut self.inner).poll_read(cx, buf),
            length => {
                buf.put_slice(&self.unread.split_to(length));
                Poll::Ready(Ok(()))
            }
        };
        if read.is_ready()
            && let Some(activity) = self.activity.as_ref()
        {
            activity.mid_head.store(true, Relaxed);
        }
        read
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.note_write(true);
        Pin::new(&mut self.inner).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.note_write(true);
        Pin::new(&mut self.inner).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.inner).poll_flush(cx);
        self.note_write(flushed.is_pending());
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.note_write(true);
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    async fn seconds_until_stalled(activity: &Activity) -> Option<u64> {
        let start = Instant::now();
        timeout(Duration::from_secs(600), activity.stalled())
            .await
            .ok()
            .map(|()| start.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn idleness_outlasts_the_apiservers_and_a_slow_head_does_not() {
        let activity = Arc::new(Activity::default());
        assert_eq!(seconds_until_stalled(&activity).await, Some(120));
        activity.mid_head.store(true, Relaxed);
        assert_eq!(seconds_until_stalled(&activity).await, Some(10));
        let busy = activity.begin();
        assert_eq!(seconds_until_stalled(&activity).await, None);
        drop(busy);
        assert_eq!(seconds_until_stalled(&activity).await, Some(122));
    }
}

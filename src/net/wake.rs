//! Polls a part of a task only when that part has been woken, whatever else wakes the task.
//! Polling a connection's timers at every wake costs several percent of the CPU of a small review.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

pub(crate) struct WakeFilter {
    signal: Arc<Signal>,
    waker: Waker,
}

struct Signal {
    woken: AtomicBool,
    task: AtomicWaker,
}

impl WakeFilter {
    pub(crate) fn new() -> Self {
        let signal = Arc::new(Signal { woken: AtomicBool::new(true), task: AtomicWaker::new() });
        Self { waker: signal.clone().into(), signal }
    }

    /// Marks the work as woken, for a change that none of its registered wakers would report.
    pub(crate) fn wake(&self) {
        self.signal.woken.store(true, SeqCst);
    }

    /// Runs `work` if anything that it waits for has happened since it last ran.
    pub(crate) fn if_woken<T>(&self, work: impl FnOnce(&mut Context<'_>) -> T) -> Option<T> {
        self.signal.woken.swap(false, SeqCst).then(|| work(&mut Context::from_waker(&self.waker)))
    }

    /// Polls `work` if it has been woken, and passes its later wakeups on to `task`. Wakeups during
    /// the poll that completes `work` are not passed on.
    pub(crate) fn poll<T>(
        &self,
        task: &Context<'_>,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // If the work wakes itself, poll it once more right away, while it is still in the CPU
        // cache.
        for _ in 0..2 {
            match self.if_woken(&mut work) {
                Some(Poll::Ready(outcome)) => return Poll::Ready(outcome),
                Some(Poll::Pending) => {}
                None => break,
            }
        }
        self.signal.task.register(task.waker());
        if self.signal.woken.load(SeqCst) {
            self.signal.task.wake();
        }
        Poll::Pending
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
        self.task.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_hears_of_every_wake_until_the_work_is_done_and_of_none_after() {
        let (wakes, task) = (WakeFilter::new(), WakeFilter::new());
        let was_woken = || task.if_woken(|_| ()).is_some();
        let cx = Context::from_waker(&task.waker);
        let waking = |outcome: Poll<()>| {
            wakes.poll(&cx, |cx| {
                cx.waker().wake_by_ref();
                outcome
            })
        };
        was_woken();

        assert!(waking(Poll::Pending).is_pending());
        assert!(was_woken(), "a wake during the poll");

        assert!(wakes.poll(&cx, |_| Poll::<()>::Pending).is_pending());
        assert!(wakes.poll(&cx, |_| Poll::Ready(())).is_pending(), "nothing has happened");
        assert!(!was_woken());
        wakes.waker.wake_by_ref();
        assert!(was_woken(), "a wake between polls");

        assert!(waking(Poll::Ready(())).is_ready());
        assert!(!was_woken());
        assert!(wakes.if_woken(|_| ()).is_some(), "the next holder still hears of it");
    }
}

//! Polls a part of a task only when that part has been woken, whatever else wakes the task.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::task::AtomicWaker;

pub(crate) struct Alarm {
    bell: Arc<Bell>,
    waker: Waker,
}

struct Bell {
    rung: AtomicBool,
    listener: AtomicWaker,
}

impl Alarm {
    pub(crate) fn new() -> Self {
        let bell = Arc::new(Bell { rung: AtomicBool::new(true), listener: AtomicWaker::new() });
        Self { waker: bell.clone().into(), bell }
    }

    /// There is new work, of which nothing that was polled can know.
    pub(crate) fn ring(&self) {
        self.bell.rung.store(true, SeqCst);
    }

    /// Runs `work` if anything that it waits for has happened since it last ran.
    pub(crate) fn if_rung<T>(&self, work: impl FnOnce(&mut Context<'_>) -> T) -> Option<T> {
        self.bell.rung.swap(false, SeqCst).then(|| work(&mut Context::from_waker(&self.waker)))
    }

    /// Polls `work` for a task. What rings while `work` finishes does not wake the task.
    pub(crate) fn poll<T>(
        &self,
        task: &Context<'_>,
        mut work: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        // Work that wakes itself goes again while it is in the processor's cache, but only once.
        for _ in 0..2 {
            match self.if_rung(&mut work) {
                Some(Poll::Ready(outcome)) => return Poll::Ready(outcome),
                Some(Poll::Pending) => {}
                None => break,
            }
        }
        self.bell.listener.register(task.waker());
        if self.bell.rung.load(SeqCst) {
            self.bell.listener.wake();
        }
        Poll::Pending
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.rung.store(true, SeqCst);
        self.listener.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_hears_of_every_wake_until_the_work_is_done_and_of_none_after() {
        let (alarm, task) = (Alarm::new(), Alarm::new());
        let was_woken = || task.if_rung(|_| ()).is_some();
        let cx = Context::from_waker(&task.waker);
        let waking = |outcome: Poll<()>| {
            alarm.poll(&cx, |cx| {
                cx.waker().wake_by_ref();
                outcome
            })
        };
        was_woken();

        assert!(waking(Poll::Pending).is_pending());
        assert!(was_woken(), "a wake during the poll");

        assert!(alarm.poll(&cx, |_| Poll::<()>::Pending).is_pending());
        assert!(alarm.poll(&cx, |_| Poll::Ready(())).is_pending(), "nothing has happened");
        assert!(!was_woken());
        alarm.waker.wake_by_ref();
        assert!(was_woken(), "a wake between polls");

        assert!(waking(Poll::Ready(())).is_ready());
        assert!(!was_woken());
        assert!(alarm.if_rung(|_| ()).is_some(), "the next holder still hears of it");
    }
}

//! Parses large reviews on another thread, one at a time, so that small ones do not wait for them
//! and only one has its trees in memory.

use std::panic::resume_unwind;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::policy::Reason;

/// Smaller bodies are parsed inline, which takes about as long as receiving them.
pub(super) const LARGE_REVIEW_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub(super) struct ParserThread(Arc<Semaphore>);

impl Default for ParserThread {
    fn default() -> Self {
        Self(Semaphore::new(1).into())
    }
}

impl ParserThread {
    /// Runs `job` on the parsing thread. If that is still busy at `by`, `job` runs on the current
    /// task instead, with a `Reason` that tells it not to parse.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        by: Instant,
        job: impl FnOnce(Option<Reason>) -> T + Send + 'static,
    ) -> T {
        let Ok(Ok(turn)) = timeout_at(by, self.0.clone().acquire_owned()).await else {
            return job(Some(Reason::NoTimeToParse));
        };
        match spawn_blocking(move || (job(None), turn).0).await {
            Ok(result) => result,
            Err(error) => resume_unwind(error.try_into_panic().unwrap_or_else(|it| Box::new(it))),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn a_job_blocks_no_task_and_the_next_gives_up_in_time() {
        let (parser, soon) = (ParserThread::default(), Instant::now() + Duration::from_millis(50));
        let (release, released) = std::sync::mpsc::channel();
        let first = parser.run(soon, move |reason| (released.recv().unwrap(), reason).1);
        let second = async { (parser.run(soon, |reason| reason).await, release.send(())).0 };
        assert_eq!(tokio::join!(biased; first, second), (None, Some(Reason::NoTimeToParse)));
        assert_eq!(parser.run(soon, |reason| reason).await, None);
    }
}

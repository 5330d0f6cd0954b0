//! Owns the long-lived tasks and threads, and notices when one of them ends.

use std::collections::HashMap;
use std::io;

use tokio::sync::oneshot;
use tokio::task::{Id, JoinSet};

#[derive(Default)]
pub(crate) struct Supervisor {
    tasks: JoinSet<()>,
    names: HashMap<Id, &'static str>,
}

impl Supervisor {
    /// For work that should last as long as the process.
    pub(crate) fn task(
        &mut self,
        name: &'static str,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        self.names.insert(self.tasks.spawn(work).id(), name);
    }

    /// For work that may finish. Only a panic counts as a failure.
    pub(crate) fn job(&mut self, name: &'static str, work: impl Future + Send + 'static) {
        self.task(name, async {
            work.await;
            std::future::pending().await
        });
    }

    /// For blocking work that should last as long as the process.
    pub(crate) fn thread(
        &mut self,
        name: &'static str,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        let (alive, ended) = oneshot::channel::<()>();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _alive = alive;
            work();
        })?;
        self.task(name, async { _ = ended.await });
        Ok(())
    }

    /// Waits for a task or thread to fail, and returns its name.
    pub(crate) async fn failure(&mut self) -> &'static str {
        let Some(ended) = self.tasks.join_next_with_id().await else {
            return std::future::pending().await;
        };
        self.names[&ended.map_or_else(|error| error.id(), |(id, ())| id)]
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn every_end_is_reported_but_that_of_a_finished_job() {
        let mut supervisor = Supervisor::default();
        supervisor.job("finishes", async {});
        supervisor.job("job panics", async { panic!("a fault") });
        assert_eq!(supervisor.failure().await, "job panics");
        supervisor.task("task returns", async {});
        assert_eq!(supervisor.failure().await, "task returns");
        supervisor.thread("thread panics", || panic!("a fault")).unwrap();
        assert_eq!(supervisor.failure().await, "thread panics");
        assert_eq!(supervisor.failure().now_or_never(), None);
    }
}

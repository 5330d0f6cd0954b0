//! What a command runs on, and how it ends.

use crate::tools::Error;

/// Whether the command found all to be well, or why it could not tell.
pub(super) type Exit = Result<bool, Error>;

/// Runs `work` on as many threads as the CPU limit is worth. A sidecar has no use for more than four.
pub(super) fn block_on(work: impl Future<Output = Exit>) -> Exit {
    let mut builder = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => tokio::runtime::Builder::new_current_thread(),
        cores => {
            let mut builder = tokio::runtime::Builder::new_multi_thread();
            builder.worker_threads(cores.min(4));
            builder
        }
    };
    // The blocking threads only resolve names, and parse one large review at a time.
    let runtime = builder.max_blocking_threads(8).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

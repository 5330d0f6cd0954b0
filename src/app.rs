//! Wires the proxy together, and runs it until it has drained and been told to stop.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::audit::KUBE_EVENTS;
use crate::config::address::Listen;
use crate::config::document::Problem;
use crate::control::admin::Admin;
use crate::control::operator;
pub(crate) use crate::control::reload::Placement;
use crate::control::reload::Reloader;
use crate::control::supervisor::Supervisor;
use crate::net::channel::Channel;
use crate::net::drain::{self, Drain};
use crate::net::{Connections, Listener, server};
use crate::proxy::Proxy;
use crate::telemetry::log;

/// After a drain, and `shutdown.timeout` more.
const WAIT_FOR_SIGTERM: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Config(#[from] Problem),
    #[error("{}: {field}: cannot listen on {address}: {error}; choose another address", config.display())]
    Listen { config: PathBuf, field: &'static str, address: Listen, error: io::Error },
    #[error("cannot start: {0}")]
    Start(#[from] io::Error),
    #[error("the `{0}` task has failed, so the proxy has shut down; please report this")]
    TaskFailed(&'static str),
    #[error("no SIGTERM followed the drain, so the proxy exits in order to be restarted")]
    NoSigterm,
}

/// `log_writer` is run on a thread, and supervised like the rest.
pub(crate) async fn run(
    config: &Path,
    placement: Placement,
    log_writer: impl FnOnce() + Send + 'static,
) -> Result<(), Error> {
    // Install the handlers first: PID 1 has no default action for a signal, so an early signal
    // would be lost.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut supervisor = Supervisor::default();
    supervisor.thread("log", log_writer)?;
    let admin = start(config, placement, &mut supervisor)?;

    let (drain, told_to_stop) = (&admin.drain, CancellationToken::new());
    let signals = async {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if told_to_stop.is_cancelled() {
                drain.cut.cancel();
            }
            told_to_stop.cancel();
            drain.started.cancel();
        }
    };
    // If a task dies, drain and exit so that the kubelet restarts the proxy. Without the reloader,
    // for example, it would keep serving until its certificate expired.
    let failures = async {
        loop {
            let task = supervisor.failure().await;
            log::warn("task_failed", json!({"task": task}));
            admin.failed_task.get_or_init(|| task);
            told_to_stop.cancel();
            drain.started.cancel();
        }
    };
    let shutdown = async {
        drain.started.cancelled().await;
        let settings = admin.proxy.snapshot().config.shutdown;
        let by = Instant::now() + settings.timeout.0;
        drain.run(settings, || admin.callers.open()).await;
        admin.proxy.finish_records(by, &drain.cut).await;
        drain.finished.cancel();
        // Wait for SIGTERM, since the kubelet would restart a native sidecar that exited before it. If
        // none comes, the pod is not ending, and a restart is what puts it back in service.
        if timeout(settings.timeout.0 + WAIT_FOR_SIGTERM, told_to_stop.cancelled()).await.is_err() {
            log::warn("drain_abandoned", json!({"message": Error::NoSigterm.to_string()}));
        }
        // Give the webhook's preStop hook time to receive its response from `/drained`.
        let _ =
            timeout(Duration::from_millis(250), drain::until(|| admin.probes.open() == 0)).await;
    };
    tokio::select! {
        () = signals => {}
        () = failures => {}
        () = shutdown => {}
    }
    match admin.failed_task.get() {
        Some(task) => Err(Error::TaskFailed(task)),
        None if told_to_stop.is_cancelled() => Ok(()),
        None => Err(Error::NoSigterm),
    }
}

/// Opens the configuration and the ports, and starts every task.
fn start(
    config: &Path,
    placement: Placement,
    supervisor: &mut Supervisor,
) -> Result<Arc<Admin>, Error> {
    let descriptors =
        rlimit::increase_nofile_limit(1 << 20).map_or(1024, |limit| limit.min(1 << 20) as usize);
    let (reloader, snapshot) = Reloader::open(std::path::absolute(config)?, placement)?;
    let bind = |field, address| {
        Listener::bind(address).map_err(|error| Error::Listen {
            config: config.into(),
            field,
            address,
            error,
        })
    };
    let (callers, probes) =
        (bind("listen", snapshot.config.listen)?, bind("admin", snapshot.config.admin)?);
    // Not fatal: reviews must be served even if another process holds the name of the operator
    // channel's socket.
    let channel = Channel::open(probes.address.port())
        .inspect_err(|error| log::warn("channel_failed", json!({"error": error.to_string()})));
    log::info(
        "listening",
        json!({"listen": callers.address, "admin": probes.address, "version": env!("CARGO_PKG_VERSION")}),
    );

    let (proxy, drain) = (Arc::new(Proxy::new(snapshot)), Arc::<Drain>::default());
    let admin = Arc::new(Admin {
        proxy: proxy.clone(),
        drain: drain.clone(),
        callers: callers.connections.clone(),
        probes: probes.connections.clone(),
        started: jiff::Timestamp::now(),
        failed_task: Default::default(),
    });
    let reloaded = proxy.clone();
    supervisor.thread("reload", move || reloader.run(&reloaded))?;
    supervisor.job("server", serve(proxy.clone(), drain.clone(), callers, descriptors));
    supervisor.task("admin", admin.clone().run(probes, descriptors));
    supervisor.task("presence", follow_webhook(proxy.clone(), admin.callers.clone()));
    if let (Ok(channel), admin) = (channel, admin.clone()) {
        supervisor.task("channel", channel.run(move |request| operator::answer(&admin, request)));
    }
    supervisor.task("tidy", prune_idle(proxy.clone()));
    let overridden = proxy.clone();
    supervisor.task("overrides", async move { overridden.overrides.expire().await });
    supervisor.task("events", KUBE_EVENTS.run());
    supervisor.job("recheck", async move {
        drain.finished.run_until_cancelled(proxy.run_rechecks()).await
    });
    Ok(admin)
}

/// `descriptors` is the process's limit on open files.
async fn serve(proxy: Arc<Proxy>, drain: Arc<Drain>, listener: Listener, descriptors: usize) {
    let limit = || proxy.snapshot().config.connection_limit(descriptors);
    let stack = proxy.stack(&drain, descriptors);
    server::run(listener, limit, || proxy.snapshot().server_tls.clone(), drain, stack).await;
}

/// Tracks whether the webhook is available, and closes idle caller connections while it is not.
/// Active callers are asked to disconnect in each response, but an idle connection gets no response
/// and would bring its next call to this pod. Only connections that have been idle for a while are
/// closed, since closing one loses a call sent at that instant.
async fn follow_webhook(proxy: Arc<Proxy>, callers: Arc<Connections>) {
    let upstream = proxy.snapshot().upstream.clone();
    let dismiss = async {
        loop {
            upstream.summary.until_sending_callers_away().await;
            callers.close_idle();
            sleep(Duration::from_millis(500)).await;
            callers.close_idle();
            sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::join!(upstream.follow(), dismiss);
}

/// Closes stale or dead connections to the webhook, once a second.
async fn prune_idle(proxy: Arc<Proxy>) {
    loop {
        sleep(Duration::from_secs(1)).await;
        proxy.snapshot().upstream.prune_idle();
    }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_task_that_dies_makes_the_proxy_unhealthy_and_then_ends_it() {
        // Bound but not listening, which keeps the port for the proxy.
        let reserved = TcpSocket::new_v4().unwrap();
        reserved.set_reuseaddr(true).and(reserved.bind(([127, 0, 0, 1], 0).into())).unwrap();
        let admin = reserved.local_addr().unwrap().to_string();
        let config = tempfile::NamedTempFile::new().unwrap();
        let text = "version: 1\nlisten: 127.0.0.1:0\nupstream: {url: 'http://127.0.0.1:1'}\nshutdown: {minDelay: 3s}";
        std::fs::write(&config, format!("{text}\nadmin: {admin}")).unwrap();

        let (kill, killed) = std::sync::mpsc::channel::<()>();
        let health = async || {
            let response = crate::tools::client::ask(Method::GET, &admin, "/healthz").await;
            response.unwrap().status().as_u16()
        };
        let probes = async {
            assert_eq!(health().await, 200);
            drop(kill);
            while health().await != 503 {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let proxy = run(config.path(), Placement::default(), move || killed.recv().unwrap());
        let both = async { tokio::join!(biased; proxy, probes).0 };
        let ended = timeout(Duration::from_secs(60), both).await.unwrap();
        assert!(matches!(ended, Err(Error::TaskFailed("log"))), "{ended:?}");
    }
}

//! Wires the proxy together and runs it until it has drained and been told to stop.

use std::error::Error;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::config::address::Listen;
use crate::control::admin;
use crate::control::reload::Reloader;
use crate::net::drain;
use crate::net::{Listener, server};
use crate::proxy::recheck;
use crate::runtime::Runtime;
use crate::telemetry::log;

pub(crate) async fn run(config: &Path) -> Result<(), Box<dyn Error>> {
    // First of all: PID 1 has no default action for a signal, so an early one would be lost.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let descriptors =
        rlimit::increase_nofile_limit(1 << 20).map_or(1024, |limit| limit.min(1 << 20) as usize);

    let (reloader, snapshot) = Reloader::open(config)?;
    let bind = |field: &str, address: Listen| {
        Listener::bind(address).map_err(|error| {
            format!(
                "{}: {field}: cannot listen on {address}: {error}; choose another address",
                config.display()
            )
        })
    };
    let (callers, probes) =
        (bind("listen", snapshot.config.listen)?, bind("admin", snapshot.config.admin)?);
    log::info(
        "listening",
        json!({"listen": callers.address, "admin": probes.address, "version": env!("CARGO_PKG_VERSION")}),
    );

    let runtime = Runtime::leak(snapshot);
    let (open_callers, open_probes) = (callers.connections.clone(), probes.connections.clone());
    std::thread::Builder::new().name("reload".into()).spawn(move || reloader.run(runtime))?;
    tokio::spawn(server::run(runtime, callers, descriptors));
    tokio::spawn(admin::run(runtime, probes, open_callers.clone(), descriptors));
    tokio::spawn(await_webhook(runtime));
    tokio::spawn(tidy(runtime));
    let rechecks = tokio::spawn(recheck::run(runtime));

    let (drain, told_to_stop) = (&runtime.drain, CancellationToken::new());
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
    let shutdown = async {
        drain.started.cancelled().await;
        let settings = runtime.snapshot.load().config.shutdown;
        drain.run(settings, || open_callers.open()).await;
        rechecks.abort();
        runtime.rechecks.abandon();
        drain.finished.cancel();
        // A native sidecar that left before its SIGTERM would be restarted.
        told_to_stop.cancelled().await;
        // The webhook's preStop hook must get its answer.
        let _ = timeout(Duration::from_millis(250), drain::until(|| open_probes.open() == 0)).await;
    };
    tokio::select! {
        () = signals => {}
        () = shutdown => {}
    }
    Ok(())
}

/// Holds back readiness until a sidecar's webhook has started.
async fn await_webhook(runtime: &'static Runtime) {
    loop {
        let snapshot = runtime.snapshot.load_full();
        if !snapshot.config.upstream.url.is_loopback() {
            return runtime.webhook_seen.store(true, Relaxed);
        }
        if let Ok(handshake) = snapshot.upstream.probe().await {
            runtime.webhook_seen.store(true, Relaxed);
            if let Err(failure) = handshake.await {
                log::warn("webhook_unusable", json!({"error": failure.detail}));
            }
            return;
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// Gives back what a burst has left behind.
async fn tidy(runtime: &'static Runtime) {
    loop {
        sleep(Duration::from_secs(1)).await;
        runtime.buffers.trim();
        runtime.snapshot.load().upstream.tidy();
    }
}

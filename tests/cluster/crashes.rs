//! When one of two webhook processes crashes, a sidecar is no worse than no proxy.

use futures_util::future::try_join_all;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::api::*;
use crate::installation::*;
use crate::support::*;

/// A restart with no policies loaded, and then a longer death. Until the pod has left its Service,
/// calls meet the fault with or without a proxy. After that none may. Returns how many of the steady
/// writers' calls did.
async fn crash(label: &str, rules: Option<&str>) -> Vec<usize> {
    let mut site = Installation::new(label, 2).await;
    site.add_flag("--warm-up=10s");
    // So that the steady writers keep several connections busy.
    site.add_flag("--latency=150ms");
    site.add_probes();
    site.add_steady_entry();
    site.install(&rules.map_or(site.manifests.clone(), |rules| site.injected("", rules))).await;
    let (connections, mut counts) = (site.force_connections(), Vec::new());
    let victim = &site.pods("webhook").await[..1];
    // The kubelet restarts a container at once the first time, and after 10 s the second.
    for (run, fault) in ["restarts unready", "stays dead"].into_iter().enumerate() {
        let new_pool = json!([{"op": "add", "path": "/webhooks/1/clientConfig/service/path", "value": format!("/validate-steady-{run}")}]);
        must("PATCH", &site.configuration(), new_pool).await;
        let (steady, forced) = (writers_ending(label, "-steady"), writers(label));
        sleep(ms(3000)).await;
        signal(victim, "KILL");
        site.until_ready("webhook", 1).await;
        let left = Instant::now();
        site.until_ready("webhook", 2).await;
        for (kind, load) in [("new connections", forced), ("steady", steady)] {
            let outcomes = load.finish().await;
            let harm = outcomes.harm(&format!("{label}, one replica {fault}, {kind}"));
            let late: Vec<_> =
                outcomes.bad().into_iter().filter(|(at, _)| *at > left + ms(6000)).collect();
            assert!(rules.is_none() || (harm.silent == 0 && late.is_empty()), "{harm:?} {late:?}");
            counts.extend((kind == "steady").then_some(outcomes.bad().len()));
        }
    }
    connections.finish().await;
    counts
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sidecar_lets_go_of_its_callers_when_its_webhook_crashes() {
    // Each gets a thread, since kubectl blocks.
    let runs = [
        ("crash-no-proxy", None),
        ("crash-no-rules", Some("rules: []")),
        ("crash-allow", Some(ALLOWING)),
    ]
    .map(|(label, rules)| spawn_blocking(move || Handle::current().block_on(crash(label, rules))));
    let counts = try_join_all(runs).await.unwrap();
    for with_sidecar in &counts[1..] {
        assert!(
            with_sidecar.iter().zip(&counts[0]).all(|(with, without)| with <= without),
            "{counts:?}"
        );
    }
}

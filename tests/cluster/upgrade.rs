//! What commit a399683 installed upgrades with no failed call. `tests/cluster/run` builds that commit.

use crate::api::*;
use crate::installation::*;
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "builds the released commit first"]
async fn a_released_installation_gets_the_new_image_and_a_standby_and_keeps_its_rules() {
    let mut site = Installation::new("upgraded", 2).await;
    site.add_probes();
    site.add_steady_entry();
    let rules = tempfile::NamedTempFile::new().unwrap();
    let config = format!("version: 1\nupstream: {{url: 'https://127.0.0.1:9443'}}\n{ALLOWING}");
    std::fs::write(&rules, config).unwrap();
    let inject =
        ["inject", "--image=failopen:released", "--config", rules.path().to_str().unwrap(), "-"];
    let released = run(std::env::var("RELEASED_BIN").unwrap(), &inject, &site.manifests).ok();
    site.install(&released).await;
    let before = failopen(&["status", "upgraded"], "");
    assert!(
        before.code == Some(1) && before.out.contains("unrecognized subcommand"),
        "{}",
        before.out
    );

    let connections = site.force_connections();
    let (load, steady) = (writers("upgraded"), writers_ending("upgraded", "-steady"));
    apply(&failopen(&["inject", "--image=failopen:local", "--standby", "-"], &released).ok());
    site.settle("webhook").await;
    site.settle("webhook-standby").await;
    let mut outcomes = load.finish().await;
    outcomes.0.extend(steady.finish().await.0);
    outcomes.report("an upgrade from a399683 that adds a standby").assert_all_ok();
    assert!(failopen(&["doctor", "upgraded"], "").ok().ends_with("0 findings\n"));

    site.kubectl("scale deployment/webhook --replicas=0");
    eventually("no pods", async || site.pods("webhook").await.is_empty()).await;
    let reply = create("upgraded", "deny-2").await;
    assert!(reply.status == 201 && warnings(&reply).contains(r#"rule "r""#), "{reply:?}");
    connections.finish().await;
}

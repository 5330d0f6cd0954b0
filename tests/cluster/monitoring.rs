//! The metrics, alerts and dashboard, before a real Prometheus.

use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn prometheus_sees_an_outage_in_every_panel_and_alerts_on_it() {
    run("promtool", &["test", "rules", "deploy/monitoring/alerts.test.yaml"], "").ok();
    let rules = "rules: [{name: r, timeout: 5s, breaker: {}, fallback: {action: allow, recheck: true, budget: {allows: 8}}}]";
    let (webhook, proxy) = start(rules).await;
    let scrape = json!({"job_name": "failopen", "static_configs": [{"targets": [proxy.admin], "labels": {"namespace": "n"}}]});
    let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [scrape], "rule_files": [project("deploy/monitoring/alerts.yaml")]});
    proxy.plan.write("prometheus.yaml", &config.to_string());
    let mut command = Command::new("prometheus");
    // The port is free: these tests have a network of their own.
    command.args([
        "--web.listen-address=127.0.0.1:19090",
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
    ]);
    let _prometheus =
        Prometheus(command.current_dir(proxy.plan.path("")).stderr(Stdio::null()).spawn().unwrap());
    let has_data = async |query: &str| {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer =
            plain(([127, 0, 0, 1], 19090).into(), &format!("GET /api/v1/query?query={encoded}"))
                .await;
        let answer: Value = serde_json::from_str(&answer.unwrap_or_default().1).unwrap_or_default();
        answer["data"]["result"][0]["value"][1].as_str().is_some_and(|value| value != "NaN")
    };
    eventually("the first scrape", async || has_data("up == 1").await).await;

    webhook.refuse().await;
    for _ in 0..12 {
        proxy.ask(&review_in("a", "deny")).await;
    }
    webhook.listen();
    proxy.until_events("recheck", 8).await;
    proxy.ask(&review_in("a", "fine")).await;
    run("promtool", &["check", "metrics"], &proxy.admin("GET /metrics").await.1).ok();

    let dashboard: Value = serde_json::from_str(&read("deploy/monitoring/dashboard.json")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| {
        target["expr"]
            .as_str()
            .unwrap()
            .replace("$namespace", ".*")
            .replace("$__rate_interval", "5m")
    });
    let alerts = ["FailingOpen", "RecheckDenied", "BudgetLow", "BudgetSpent"]
        .map(|name| format!(r#"ALERTS{{alertname="Failopen{name}",alertstate="firing"}}"#));
    for query in queries.chain(alerts) {
        eventually(&query, async || has_data(&query).await).await;
    }
}

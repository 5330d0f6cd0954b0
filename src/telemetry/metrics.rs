//! The Prometheus metrics. No label value comes from a request.

use std::sync::LazyLock;

use prometheus::core::Collector;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder,
};

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) proxy_info: IntGaugeVec,
    pub(crate) reviews: IntCounterVec,
    pub(crate) forwarded: IntCounter,
    pub(crate) fallbacks: IntCounterVec,
    pub(crate) shadow_fallbacks: IntCounterVec,
    pub(crate) budget_refusals: IntCounterVec,
    pub(crate) budget_left: GaugeVec,
    pub(crate) overrides: IntCounterVec,
    pub(crate) override_active: IntGaugeVec,
    pub(crate) events: IntCounterVec,
    pub(crate) breaker_open: IntGaugeVec,
    pub(crate) rechecks: IntCounterVec,
    pub(crate) rechecks_pending: IntGauge,
    pub(crate) upstream_duration: Histogram,
    pub(crate) review_duration: HistogramVec,
    pub(crate) probes: IntCounterVec,
    pub(crate) upstream_in_flight: IntGauge,
    pub(crate) upstream_queued: IntGauge,
    pub(crate) extra_attempts: IntCounterVec,
    pub(crate) marks: IntCounterVec,
    pub(crate) replicas: IntGaugeVec,
    pub(crate) webhook_state: IntGaugeVec,
    pub(crate) webhook_registered: IntGaugeVec,
    pub(crate) reloads: IntCounterVec,
    pub(crate) last_reload_successful: IntGaugeVec,
    pub(crate) config_info: IntGaugeVec,
    pub(crate) certificate_expiry: IntGauge,
    pub(crate) certificate_trust: IntGaugeVec,
    pub(crate) handshake_failures: IntCounterVec,
    pub(crate) api_watch_up: IntGaugeVec,
    pub(crate) connections: IntGauge,
    pub(crate) connections_shed: IntCounter,
    pub(crate) buffered_bytes: IntGauge,
    pub(crate) log_lines_dropped: IntCounter,
}

impl Metrics {
    fn new() -> Self {
        fn add<C: Collector + Clone + 'static>(
            registry: &Registry,
            metric: prometheus::Result<C>,
        ) -> C {
            let metric = metric.expect("a constant, valid name");
            registry.register(Box::new(metric.clone())).expect("registered once");
            metric
        }
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(format!("failopen_{name}"), help);
        let counter = |name, help| add(&registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| add(&registry, IntGauge::with_opts(opts(name, help)));
        let counters = |name, labels: &[&str], help| {
            add(&registry, IntCounterVec::new(opts(name, help), labels))
        };
        let gauges = |name, labels: &[&str], help| {
            add(&registry, IntGaugeVec::new(opts(name, help), labels))
        };
        let [duration, review_duration] = [
            opts("upstream_duration_seconds", "Time until the webhook answered."),
            opts("review_duration_seconds", "Time from a review's arrival to its answer."),
        ]
        .map(|opts| {
            HistogramOpts::from(opts).buckets(vec![
                0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
            ])
        });
        let build = gauges("build_info", &["version"], "The running version.");
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        Self {
            proxy_info: gauges(
                "proxy_info",
                &["webhook", "role"],
                "The webhook that this proxy serves, and how.",
            ),
            marks: counters(
                "pod_marks_total",
                &["change"],
                "Pods marked unready for a lost node, and marks taken back.",
            ),
            reviews: counters(
                "reviews_total",
                &["rule", "outcome"],
                "Admission reviews, by how they ended.",
            ),
            forwarded: counter("forwarded_total", "Requests that were not admission reviews."),
            fallbacks: counters(
                "fallbacks_total",
                &["rule", "action", "cause"],
                "Answers that were not the webhook's own.",
            ),
            shadow_fallbacks: counters(
                "shadow_fallbacks_total",
                &["rule", "action", "cause"],
                "What shadow rules would have done.",
            ),
            budget_refusals: counters(
                "budget_refusals_total",
                &["rule"],
                "Allows that a spent budget prevented.",
            ),
            budget_left: add(
                &registry,
                GaugeVec::new(
                    opts("budget_left_ratio", "The share of the rule's budget that is left."),
                    &["rule"],
                ),
            ),
            overrides: counters("overrides_total", &["rule", "action"], "Overrides that were set."),
            override_active: gauges(
                "override_active",
                &["rule", "action"],
                "1 while the rule is overridden.",
            ),
            events: counters(
                "events_total",
                &["result"],
                "Kubernetes Events, by what became of them.",
            ),
            breaker_open: gauges(
                "breaker_open",
                &["rule"],
                "1 while the rule answers at once on some path.",
            ),
            rechecks: counters(
                "rechecks_total",
                &["rule", "verdict"],
                "Late verdicts on admitted reviews.",
            ),
            rechecks_pending: gauge("rechecks_pending", "Reviews waiting for a recheck."),
            upstream_duration: add(&registry, Histogram::with_opts(duration)),
            review_duration: add(&registry, HistogramVec::new(review_duration, &["rule"])),
            probes: counters("confirm_replays_total", &["result"], "The proxy's own dry runs."),
            upstream_in_flight: gauge("upstream_in_flight", "Calls at the webhook."),
            upstream_queued: gauge("upstream_queued", "Calls waiting for a turn at the webhook."),
            extra_attempts: counters(
                "extra_attempts_total",
                &["reason"],
                "Calls also sent to another replica.",
            ),
            replicas: gauges(
                "replicas",
                &["state"],
                "Known webhook endpoints, the first choice included.",
            ),
            webhook_state: gauges(
                "webhook_state",
                &["state"],
                "1 for how this proxy finds its webhook.",
            ),
            webhook_registered: gauges(
                "webhook_registered",
                &[],
                "0 once no webhook configuration calls the Service.",
            ),
            reloads: counters(
                "reloads_total",
                &["source", "result"],
                "Updates of the configuration and certificates.",
            ),
            last_reload_successful: gauges(
                "last_reload_successful",
                &["source"],
                "0 while the latest version is unusable.",
            ),
            config_info: gauges(
                "config_info",
                &["sha256"],
                "The hash of the configuration file in force.",
            ),
            certificate_expiry: gauge(
                "certificate_expiry_timestamp_seconds",
                "When the served certificate expires; 0 without one.",
            ),
            certificate_trust: gauges(
                "certificate_trust",
                &["state"],
                "1 for how tls.trustedBy sees the served certificate.",
            ),
            handshake_failures: counters(
                "tls_handshake_failures_total",
                &["reason"],
                "Callers' handshakes that failed.",
            ),
            api_watch_up: gauges(
                "api_watch_up",
                &["watch"],
                "0 while a watch of the Kubernetes API is failing.",
            ),
            connections: gauge("connections", "Open connections from callers."),
            connections_shed: counter(
                "connections_shed_total",
                "Connections closed to stay within a limit.",
            ),
            buffered_bytes: gauge("buffered_bytes", "Bodies held in memory."),
            log_lines_dropped: counter(
                "log_lines_dropped_total",
                "Log lines lost to a blocked or closed output.",
            ),
            registry,
        }
    }

    pub(crate) fn render(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).unwrap_or_default()
    }
}

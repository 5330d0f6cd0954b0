# Run with: promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: 'failopen_fallbacks_total{namespace="n1",rule="r",action="allow",cause="timeout"}'
        values: 0x10 1x10
    alert_rule_test:
      - {alertname: FailopenFailingOpen, eval_time: 10m, exp_alerts: []}
      - alertname: FailopenFailingOpen
        eval_time: 12m
        exp_alerts:
          - exp_labels: {namespace: n1, rule: r, severity: warning}
            exp_annotations:
              summary: Rule r is answering for a failing webhook.
  - interval: 1m
    input_series:
      - series: 'failopen_rechecks_total{namespace="n1",rule="r",verdict="denied"}'
        values: 0x10 1x40
    alert_rule_test:
      - {alertname: FailopenRecheckDenied, eval_time: 10m, exp_alerts: []}
      - alertname: FailopenRecheckDenied
        eval_time: 45m
        exp_alerts:
          - exp_labels: {namespace: n1, rule: r, severity: critical}
            exp_annotations:
              summary: Rule r admitted something that the webhook denies.
  - interval: 1m
    input_series:
      - series: 'failopen_budget_refusals_total{namespace="n1",rule="r"}'
        values: 0x10 5x10
    alert_rule_test:
      - {alertname: FailopenBudgetSpent, eval_time: 20m, exp_alerts: []}
      - alertname: FailopenBudgetSpent
        eval_time: 12m
        exp_alerts:
          - exp_labels: {namespace: n1, rule: r, severity: critical}
            exp_annotations:
              summary: Rule r has spent its budget, so writes are failing.
  - interval: 1m
    input_series:
      - series: 'failopen_certificate_expiry_timestamp_seconds{namespace="n1"}'
        values: 0x20 606600x60
    alert_rule_test:
      - {alertname: FailopenCertificateNearExpiry, eval_time: 40m, exp_alerts: []}
      - alertname: FailopenCertificateNearExpiry
        eval_time: 50m
        exp_alerts:
          - exp_labels: {namespace: n1, severity: warning}
            exp_annotations:
              summary: The proxy's certificate expires within a week.
  - interval: 1m
    input_series:
      - series: 'failopen_tls_handshake_failures_total{namespace="n1",reason="rejected"}'
        values: 0 1x10 2+5x10
    alert_rule_test:
      - {alertname: FailopenCertificateRejected, eval_time: 4m, exp_alerts: []}
      - alertname: FailopenCertificateRejected
        eval_time: 18m
        exp_alerts:
          - exp_labels: {namespace: n1, severity: critical}
            exp_annotations:
              summary: Callers reject the proxy's certificate, so no rule can help them.
  - interval: 1m
    input_series:
      - series: 'failopen_last_reload_successful{namespace="n1",source="config"}'
        values: 1x5 0x20
    alert_rule_test:
      - {alertname: FailopenReloadFailing, eval_time: 8m, exp_alerts: []}
      - alertname: FailopenReloadFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {namespace: n1, source: config, severity: warning}
            exp_annotations:
              summary: The latest config is unusable, and a new pod would not come up with it.
  - interval: 1m
    input_series:
      - series: 'failopen_webhook_state{namespace="n1",state="unreached"}'
        values: 1 0x9 1x10
    alert_rule_test:
      - {alertname: FailopenWebhookUnreached, eval_time: 12m, exp_alerts: []}
      - alertname: FailopenWebhookUnreached
        eval_time: 15m
        exp_alerts:
          - exp_labels: {namespace: n1, severity: critical}
            exp_annotations:
              summary: A proxy cannot reach a webhook that may be healthy, so it is out of its Service.
  - interval: 1m
    input_series:
      - series: 'failopen_budget_left_ratio{namespace="n1",rule="r"}'
        values: 1-0.1x9
      - series: 'failopen_override_active{namespace="n1",rule="r",action="allow"}'
        values: _x4 1x2 stale
    alert_rule_test:
      - {alertname: FailopenBudgetLow, eval_time: 7m, exp_alerts: []}
      - alertname: FailopenBudgetLow
        eval_time: 8m
        exp_alerts:
          - exp_labels: {namespace: n1, rule: r, severity: warning}
            exp_annotations:
              summary: Rule r has under a quarter of its budget left, after which writes will fail.
      - alertname: FailopenOverridden
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: n1, rule: r, action: allow, severity: warning}
            exp_annotations:
              summary: Rule r is overridden to allow.
      - {alertname: FailopenOverridden, eval_time: 9m, exp_alerts: []}
  - interval: 1m
    input_series:
      - series: 'failopen_webhook_registered{namespace="n1"}'
        values: 1x10 0x10
    alert_rule_test:
      - {alertname: FailopenWebhookUnregistered, eval_time: 10m, exp_alerts: []}
      - alertname: FailopenWebhookUnregistered
        eval_time: 14m
        exp_alerts:
          - exp_labels: {namespace: n1, severity: critical}
            exp_annotations:
              summary: No webhook configuration calls the proxy any more, so writes get in unchecked.
  - interval: 1m
    input_series:
      - series: 'failopen_proxy_info{namespace="n1",webhook="gone",role="sidecar",pod="a"}'
        values: 1x10 stale
      - series: 'failopen_proxy_info{namespace="n1",webhook="gone",role="standby",pod="b"}'
        values: 1x30
      - series: 'failopen_proxy_info{namespace="n1",webhook="rolled",role="sidecar",pod="c"}'
        values: 1x10 stale
      - series: 'failopen_proxy_info{namespace="n1",webhook="rolled",role="sidecar",pod="d"}'
        values: _x12 1x20
    alert_rule_test:
      - {alertname: FailopenProxyLost, eval_time: 10m, exp_alerts: []}
      - alertname: FailopenProxyLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {namespace: n1, webhook: gone, severity: critical}
            exp_annotations:
              summary: No pod of gone has the proxy any more.

# Prometheus rules. docs/monitoring.md has a runbook entry for each, under its name.
groups:
  - name: failopen
    rules:
      - alert: FailopenFailingOpen
        expr: sum by (namespace, rule) (increase(failopen_fallbacks_total{action=~"allow|remembered"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Rule {{ $labels.rule }} is answering for a failing webhook.
      - alert: FailopenRecheckDenied
        expr: sum by (namespace, rule) (increase(failopen_rechecks_total{verdict="denied"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Rule {{ $labels.rule }} admitted something that the webhook denies.
      - alert: FailopenBudgetLow
        expr: min by (namespace, rule) (min_over_time(failopen_budget_left_ratio[2m])) < 0.25
        labels: {severity: warning}
        annotations:
          summary: Rule {{ $labels.rule }} has under a quarter of its budget left, after which writes will fail.
      - alert: FailopenOverridden
        expr: max by (namespace, rule, action) (failopen_override_active) == 1
        labels: {severity: warning}
        annotations:
          summary: Rule {{ $labels.rule }} is overridden to {{ $labels.action }}.
      - alert: FailopenBudgetSpent
        expr: sum by (namespace, rule) (increase(failopen_budget_refusals_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Rule {{ $labels.rule }} has spent its budget, so writes are failing.
      - alert: FailopenCertificateNearExpiry
        expr: min by (namespace) (failopen_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The proxy's certificate expires within a week.
      - alert: FailopenCertificateRejected
        expr: sum by (namespace) (increase(failopen_tls_handshake_failures_total{reason="rejected"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Callers reject the proxy's certificate, so no rule can help them.
      - alert: FailopenReloadFailing
        expr: min by (namespace, source) (failopen_last_reload_successful) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The latest {{ $labels.source }} is unusable, and a new pod would not come up with it.
      - alert: FailopenWebhookUnreached
        expr: max by (namespace) (failopen_webhook_state{state="unreached"}) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A proxy cannot reach a webhook that may be healthy, so it is out of its Service.
      - alert: FailopenWebhookUnregistered
        expr: max by (namespace) (failopen_webhook_registered == 0) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No webhook configuration calls the proxy any more, so writes get in unchecked.
      - alert: FailopenProxyLost
        expr: >-
          max by (namespace, webhook) (max_over_time(failopen_proxy_info[1d]))
          unless max by (namespace, webhook) (failopen_proxy_info{role!="standby"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No pod of {{ $labels.webhook }} has the proxy any more.

# While a database operator's validator is away, refuse changes to the fields that can take a
# replica down, and let everything else, such as scaling, through.
version: 1
upstream:
  url: https://127.0.0.1:9443
rules:
  - name: control-plane
    match: {preset: control-plane}
    timeout: 1s
    fallback: allow
  - name: fragile-fields
    match:
      resources: [databases]
      changed: [/spec/podTemplateSpec, /spec/nodeSelector, /spec/tolerations]
    timeout: 2s
    fallback: {action: deny, message: frozen until validation is back}
  - name: other-changes
    match: {resources: [databases], operations: [UPDATE]}
    timeout: 2s
    fallback:
      action: allow
      budget: {allows: 100, per: 1m, outage: 1h}
      recheck: true

# Keep a rollout controller's webhook from pausing Deployments or rewriting their strategy.
version: 1
upstream:
  url: https://127.0.0.1:9443
rules:
  - name: hands-off
    match: {apiGroups: [apps], resources: [deployments]}
    protect: [/spec/paused, /spec/strategy]
  - name: control-plane
    match: {preset: control-plane}
    timeout: 1s
    fallback: allow

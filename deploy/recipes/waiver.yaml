# Let one over-strict check through, in one namespace, until a date. Set `until` to your own.
version: 1
upstream:
  url: https://127.0.0.1:9443
rules:
  - name: batch-restart-policy
    match: {namespaces: [batch], scope: Namespaced}
    waive:
      - message: 'spec\.template\.spec\.restartPolicy: Unsupported value: "OnFailure"'
        until: 2099-12-31
  - name: control-plane
    match: {preset: control-plane}
    timeout: 1s
    fallback: allow

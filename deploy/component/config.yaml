version: 1
upstream:
  url: https://127.0.0.1:9443
  # The webhook's readiness probe, if it has one:
  # readiness: {httpGet: {port: 8081, path: /readyz}}
# Without rules the proxy changes no answer.
rules: []

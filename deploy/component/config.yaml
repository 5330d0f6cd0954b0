version: 1
upstream:
  url: https://127.0.0.1:9443
# Without rules the proxy changes no answer.
rules: []

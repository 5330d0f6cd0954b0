# The keys for the webhook's health, as commit 42905eb accepted them.
version: 1
listen: 127.0.0.1:19543
admin: 127.0.0.1:19544
tls: {certFile: tls.crt, keyFile: tls.key}
upstream:
  url: https://127.0.0.1:19443
  maxInFlight: 64
rules:
  - name: trial
    shadow: true
    timeout: 200ms
    fallback: deny
  - name: shop
    match: {namespaces: [shop], scope: Namespaced}
    timeout: 200ms
    breaker: {after: 3, retryEvery: 1s}
    fallback:
      action: allow
      confirm: false
      budget: {allows: 4, per: 1m, then: defer}
  - name: payments
    match: {namespaces: [payments]}
    timeout: 200ms
    fallback: deny

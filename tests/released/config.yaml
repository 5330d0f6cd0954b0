# Every key of version 1, in the spellings that commit a399683 accepted.
version: 1
listen: ":9543"
admin: 9544
x-writes: &writes {operations: [CREATE, update]}
tls:
  certFile: /etc/failopen/tls/tls.crt
  keyFile: /etc/failopen/tls/tls.key
  clientCAFile: /etc/failopen/tls/ca.crt
  secret: {name: pair, namespace: hooks, certKey: cert, keyKey: key}
  trustedBy: validatingwebhookconfiguration/policy
upstream:
  url: https://127.0.0.1:9443
  caFile: /etc/failopen/tls/ca.crt
  serverName: policy.hooks.svc
  clientCertFile: /etc/failopen/tls/tls.crt
  clientKeyFile: /etc/failopen/tls/tls.key
  maxInFlight: "64"
  replicas: {service: policy, namespace: hooks, port: 9443, hedgeAfter: .25s}
limits: {bodyBytes: 32MiB, fallbackBytes: 4M, bufferBytes: 134217728, connections: 2048}
shutdown: {minDelay: 0, quietPeriod: 500000us, timeout: 1m 30s}
rules:
  - name: trial
    shadow: yes
    timeout: 0.01m
    fallback: Deny
  - name: pods
    match:
      <<: *writes
      paths: /mutate*
      apiGroups: [""]
      apiVersions: [v1]
      resources: [pods, pods/*]
      scope: Namespaced
      namespaces: ["sh*"]
      users: ["*@example.com"]
      groups: system:authenticated
      dryRun: false
    except:
      - names: ["kube-*"]
      - objectSelector: {matchLabels: {tier: critical}}
    timeout: 1 s 500 ms
    breaker: {after: 3, retryEvery: 2s}
    fallback:
      action: allow
      causes: [timeout, unavailable, badResponse]
      message: see the runbook
      budget: {allows: 100, per: 1.5m, outage: 1h, then: deny}
      mutate:
        labels: {example.com/unchecked: "true"}
        annotations: {example.com/why: outage}
        patch: [{op: add, path: /spec/schedulingGates/-, value: {name: example.com/unchecked}}]
      remember: 24h
      recheck: true
    waive: [{message: "image [a-z]+ is unsigned", until: 2027-03-31}]
    protect: [/spec/restartPolicy]
  - name: scaling
    match:
      changed: /spec/replicas
      namespaceSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [test]}]}
    fallback: deny

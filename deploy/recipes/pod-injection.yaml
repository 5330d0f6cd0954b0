# While a pod webhook is away, give each new pod the patch that its sibling got. A pod with no
# sibling starts without one, and is labelled so that it can be found and replaced.
version: 1
upstream:
  url: https://127.0.0.1:9443
rules:
  - name: pods
    match:
      paths: [/mutate-v1-pod]
      operations: [CREATE]
      resources: [pods]
      users: ["system:serviceaccount:kube-system:*-controller"]
    timeout: 2s
    fallback:
      action: allow
      remember: 24h
      mutate: {labels: {example.com/unchecked: "true"}}
      budget: {allows: 500, per: 1m, outage: 30m}
      recheck: true
  - name: control-plane
    match: {preset: control-plane}
    timeout: 1s
    fallback: allow

# Every key of a test file, as commit a399683 accepted it.
config: config.yaml
cases:
  - &pod
    name: a failure allows
    review: ../reviews/pod-create-generate-name.json
    path: /mutate
    timeoutSeconds: 5
    failure: unavailable
    expect: {rule: pods, action: allow, says: see the runbook}
  - {<<: *pod, name: a cause that is not named defers, failure: overloaded, expect: {action: defer}}
  - {<<: *pod, name: an internal error stands, failure: internalError, expect: {action: pass}}
  - {<<: *pod, name: a denial is remembered, remembered: {denial: refused}, expect: {action: remembered}}
  - name: a waiver holds
    review: ../reviews/pod-create-generate-name.json
    path: /mutate
    time: 2027-01-01T00:00:00Z
    answer: {denial: image app is unsigned}
    expect: {action: waive}
  - name: a field is protected
    object: {apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {restartPolicy: Never}}
    operation: CREATE
    resource: pods
    namespace: shop
    user: ci@example.com
    groups: [system:authenticated]
    dryRun: false
    path: /mutate
    answer: {patch: [{op: replace, path: /spec/restartPolicy, value: Always}]}
    expect: {action: protect}
  - name: scaling is denied
    oldObject: {apiVersion: apps/v1, kind: Deployment, metadata: {name: d, namespace: a}, spec: {replicas: 1}}
    object: {apiVersion: apps/v1, kind: Deployment, metadata: {name: d, namespace: a}, spec: {replicas: 2}}
    namespaceLabels: {tier: live}
    expect: {rule: scaling, action: deny}
  - name: nothing else matches
    review: ../reviews/secret-create.json
    namespaceLabels: {tier: test}
    expect: {rule: null, action: defer}

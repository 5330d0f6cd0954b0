# Run with: failopen test deploy/recipes/fragile-fields.test.yaml
config: fragile-fields.yaml
cases:
  - name: scaling goes through
    oldObject: &before
      apiVersion: example.com/v1
      kind: Database
      metadata: {name: orders, namespace: shop}
      spec: {size: 3, nodeSelector: {disk: ssd}}
    object:
      <<: *before
      spec: {size: 5, nodeSelector: {disk: ssd}}
    user: alice@example.com
    failure: timeout
    expect: {rule: other-changes, action: allow}

  - name: moving the replicas waits for the validator
    oldObject: *before
    object:
      <<: *before
      spec: {size: 3, nodeSelector: {disk: hdd}}
    failure: unavailable
    expect: {rule: fragile-fields, action: deny, says: /spec/nodeSelector}

  - name: a denial stands
    oldObject: *before
    object: *before
    answer: {denial: size must be even}
    expect: {rule: other-changes, action: pass}

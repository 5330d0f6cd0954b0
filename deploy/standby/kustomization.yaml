# Adds two proxy-only pods to the webhook's Service. List it after ../component. It expects:
#   - a `namespace` in your kustomization, and a `namePrefix` if the cluster has another of these;
#   - one Service, whose other ports target names;
#   - the label failopen/sidecar: "true" on the webhook's PodDisruptionBudget, which selects by
#     matchLabels alone. The build fails on a `test` if it has matchExpressions.
# The pods have that Service's labels. Keep them out of the webhook's anti-affinity and spread
# rules, let them through its NetworkPolicies, and patch in its tolerations and pull secrets.
# `failopen inject` does all of this, and also lets the standby mark pods on lost nodes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - standby.yaml
configurations:
  - references.yaml
patches:
  - target: {kind: PodDisruptionBudget, labelSelector: failopen/sidecar=true}
    patch: |
      - {op: test, path: /spec/selector/matchExpressions, value: null}
      - op: add
        path: /spec/selector/matchExpressions
        value: [{key: failopen/standby, operator: DoesNotExist}]
replacements:
  - source: {kind: Service, fieldPath: spec.selector}
    targets:
      - select: {kind: Deployment, name: failopen-standby}
        fieldPaths:
          - spec.template.metadata.labels
          - spec.template.spec.affinity.podAntiAffinity.preferredDuringSchedulingIgnoredDuringExecution.*.podAffinityTerm.labelSelector.matchLabels
  - source: {kind: Service, fieldPath: metadata.name}
    targets:
      - select: {kind: Deployment, name: failopen-standby}
        options: {create: true}
        fieldPaths:
          - spec.selector.matchLabels.failopen/standby
          - spec.template.metadata.labels.failopen/standby
          - spec.template.spec.topologySpreadConstraints.0.labelSelector.matchLabels.failopen/standby
          - spec.template.spec.topologySpreadConstraints.1.labelSelector.matchLabels.failopen/standby
          - spec.template.spec.subdomain
          - spec.template.metadata.annotations.failopen/service
      - select: {kind: PodDisruptionBudget, name: failopen-standby}
        fieldPaths: [spec.selector.matchLabels.failopen/standby]

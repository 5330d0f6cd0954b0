# Required. No image is published; docs/install.md says how to build one.
image: ""
imagePullSecrets: []

# Required: the Secret with a certificate for this release's Service, RELEASE.NAMESPACE.svc.
# Only tls.crt and tls.key are mounted.
tlsSecret: ""

webhook:
  # Required: the webhook's Service, such as https://webhook.policy.svc:443.
  url: ""
  # Required: the Secret, in this namespace, with the CA of the webhook's certificate.
  # Only this one key is mounted.
  caSecret: ""
  caKey: ca.crt

# Laid over the generated configuration: rules, limits, upstream.replicas and so on.
# The RBAC that it needs is added.
config:
  rules: []

replicas: 3
maxUnavailable: 1
# The proxy must not be the first to go from a full node.
priorityClassName: system-cluster-critical
# DoNotSchedule insists on the spread over zones, and needs every node to have a zone.
zoneSpread: ScheduleAnyway
# Longer than config.shutdown.timeout.
terminationGracePeriodSeconds: 30
resources:
  requests: {cpu: 20m, memory: 32Mi}
  limits: {memory: 256Mi}
nodeSelector: {}
tolerations: []
podLabels: {}
podAnnotations: {}

# Required. No image is published; docs/install.md says how to build one.
image: ""
imagePullSecrets: []

# Required: the Secret with a certificate for this release's Service, RELEASE.NAMESPACE.svc.
# Only tls.crt and tls.key are mounted.
tlsSecret: ""
# The name that the apiserver calls, if it is another. A certificate that lacks it is refused.
serverName: ""

webhook:
  # Required: the webhook's Service, such as https://webhook.policy.svc:443.
  url: ""
  # Required: the Secret, in this namespace, with the CA of the webhook's certificate.
  # Only this one key is mounted.
  caSecret: ""
  caKey: ca.crt
  # Watch the pods of the Service that `url` names, which takes a Role in its namespace. Without
  # that, a new proxy is not ready until it has reached the webhook, so it cannot start in an outage.
  watch: true

# Laid over the generated configuration: rules, limits, upstream.replicas and so on.
# The RBAC that it needs is added.
config:
  rules: []
# Run `failopen check` on it in a Job before each install and upgrade. Turn this off to upgrade in
# an outage that lets no pod start.
checkConfig: true

replicas: 3
maxUnavailable: 1
# The proxy must not be the first to go from a full node.
priorityClassName: system-cluster-critical
# Add the ResourceQuota without which GKE refuses that class outside kube-system.
priorityQuota: true
# DoNotSchedule insists on the spread over zones, and needs every node to have a zone.
zoneSpread: ScheduleAnyway
# Longer than config.shutdown.timeout.
terminationGracePeriodSeconds: 30
# Under a quota on limits.cpu, add one.
resources:
  requests: {cpu: 20m, memory: 32Mi}
  limits: {memory: 256Mi}
nodeSelector: {}
tolerations: []
podLabels: {}
podAnnotations: {}

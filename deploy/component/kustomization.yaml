# Adds the proxy to each Deployment labelled failopen/sidecar: "true", and points the Service
# with that label at it. It expects:
#   - the webhook in the first container, whose first port is 9443 and which has no `lifecycle`;
#   - the certificate in the Secret webhook-server-cert;
#   - the webhook's port first in the Service;
#   - no firewall that keeps the apiserver from port 9543, as those of GKE and EKS may.
# The build fails on a `test` below if the first does not hold. For any other webhook, have
# `failopen inject --kustomize` write a component that fits it. ../standby adds the standby.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: failopen
    files: [config.yaml]
    options:
      # A hashed name would roll the pods on every edit. The proxy reloads live.
      disableNameSuffixHash: true
patches:
  - target: {kind: Deployment, labelSelector: failopen/sidecar=true}
    path: sidecar.yaml
  - target: {kind: Deployment, labelSelector: failopen/sidecar=true}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/ports/0/containerPort, value: 9443}
      - {op: test, path: /spec/template/spec/containers/0/lifecycle, value: null}
      # Before 1.33 a Service does not find a port name on a native sidecar, so it is declared here.
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: failopen, containerPort: 9543}
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value: {preStop: {httpGet: {path: /drained, port: 9544}}}
  - target: {kind: Service, labelSelector: failopen/sidecar=true}
    patch: |
      - {op: add, path: /spec/ports/0/targetPort, value: failopen}

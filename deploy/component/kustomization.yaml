# Adds the proxy to each Deployment labelled failopen/sidecar: "true", and points the Service
# with that label at it. It expects:
#   - the webhook in the first container, on port 9443, with `ports` declared and no preStop hook;
#   - the certificate in the Secret webhook-server-cert;
#   - the webhook's port first in the Service.
# Patch what differs, or use `failopen inject`, which finds these by itself and keeps the old
# pods in the Service during the first rollout. ../standby adds the standby.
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

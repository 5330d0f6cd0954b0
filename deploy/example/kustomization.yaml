# The demo webhook behind the proxy. docs/install.md walks through it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: failopen-demo
resources:
  - namespace.yaml
  - webhook.yaml
components:
  - ../component
  - ../standby
patches:
  - path: rules.yaml
images:
  - {name: failopen, newName: failopen, newTag: local}

apiVersion: v1
kind: Namespace
metadata:
  name: failopen-demo
  labels:
    pod-security.kubernetes.io/enforce: restricted

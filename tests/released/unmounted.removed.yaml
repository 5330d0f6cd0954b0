# A webhook that registers itself and reads its Secret through the API: the stream has no webhook
# configuration, and the pod mounts nothing and names no port.
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Service
  metadata:
    name: admission
    namespace: ops
  spec:
    selector:
      app: admission
    ports:
    - port: 443
      targetPort: 9876
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: admission
    namespace: ops
  spec:
    selector:
      matchLabels:
        app: admission
    template:
      metadata:
        labels:
          app: admission
      spec:
        containers:
        - name: admission
          image: example.com/admission:1

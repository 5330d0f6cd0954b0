# An operator: the Service targets a number, the pod names that port, cert-manager issues one of
# two mounted Secrets, and a NetworkPolicy lists the port.
apiVersion: v1
kind: ServiceAccount
metadata:   { name: 'operator',  namespace: ops }   # spacing that must survive
imagePullSecrets: [{name: registry}]
---
apiVersion: v1
kind: Service
metadata: {name: hooks, namespace: ops}
spec:
  selector: {app: operator}
  ports:
    - {port: 443, targetPort: 9443}
---
# Source: a comment above a changed document
apiVersion: apps/v1
kind: Deployment
metadata: {name: operator, namespace: ops}
spec:
  selector:
    matchLabels: {app: operator}
  template:
    metadata:
      labels: {app: operator}
    spec:
      serviceAccountName: operator
      terminationGracePeriodSeconds: 10
      enableServiceLinks: no
      containers:
        - name: manager
          image: example.com/operator:1
          args: ["--metrics=:9544", "yes", "on", "y", "0755", "1e3", "1_000", "0x1f", "1:20", "~", "", "2027-01-01", "a: b", " x\n\ty\n\n", "<<", "=", ".5", "0o7", "+1"]
          ports:
            - {name: webhook-server, containerPort: 9443}
          volumeMounts:
            - {name: metrics, mountPath: /metrics-certs}
            - {name: serving, mountPath: /serving-certs}
      volumes:
        - {name: metrics, secret: {secretName: metrics-cert}}
        - {name: serving, secret: {secretName: serving-cert, defaultMode: 0440}}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: serving, namespace: ops}
spec: {secretName: serving-cert, dnsNames: [hooks.ops.svc]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hooks, namespace: ops}
spec:
  podSelector:
    matchLabels: {app: operator}
  ingress:
    - ports: [{port: 9443}]
    - ports: [{port: 8080}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: operator}
webhooks:
  - name: m.example.com
    clientConfig:
      service: {namespace: ops, name: hooks, path: /mutate}
    sideEffects: None
    admissionReviewVersions: [v1]

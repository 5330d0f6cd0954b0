# A policy engine: the Service targets a name that a probe uses too, the pod fills its own
# Secret, the container has a preStop hook, and the webhook fails open.
apiVersion: v1
kind: Secret
metadata: {name: engine-cert}
---
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector:
    role: webhook
  ports:
  - name: metrics
    port: 8888
  - name: https
    port: 443
    targetPort: https
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels:
      role: webhook
  template:
    metadata:
      labels:
        role: webhook
    spec:
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsUser: 1000
      initContainers:
      - name: prepare
        image: example.com/engine:1
      containers:
      - name: exporter
        image: example.com/exporter:1
      - name: engine
        image: example.com/engine:1
        ports:
        - name: https
          containerPort: 8443
        readinessProbe:
          httpGet:
            path: /ready
            port: https
            scheme: HTTPS
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "5"
        volumeMounts:
        - name: cert
          mountPath: /certs
      volumes:
      - name: cert
        secret:
          secretName: engine-cert
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: engine}
webhooks:
  - name: v.example.com
    clientConfig:
      service: {namespace: ops, name: engine}
    failurePolicy: Ignore
    sideEffects: None
    admissionReviewVersions: [v1]

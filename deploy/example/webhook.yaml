apiVersion: apps/v1
kind: Deployment
metadata:
  name: webhook
  namespace: failopen-demo
  labels: {failopen/sidecar: "true"}
spec:
  replicas: 2
  selector:
    matchLabels: {app: webhook}
  template:
    metadata:
      labels: {app: webhook}
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app: webhook}
      containers:
        - name: webhook
          image: failopen:local
          args:
            - demo
            - webhook
            - --listen=:9443
            - --cert-file=/tls/tls.crt
            - --key-file=/tls/tls.key
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 1
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: webhook-server-cert}
---
apiVersion: v1
kind: Service
metadata:
  name: webhook
  namespace: failopen-demo
  labels: {failopen/sidecar: "true"}
spec:
  selector: {app: webhook}
  ports:
    - {port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: webhook
  namespace: failopen-demo
  labels: {failopen/sidecar: "true"}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: failopen-demo
  annotations:
    # Only for cert-manager.yaml; make-certificate sets the caBundle itself.
    cert-manager.io/inject-ca-from: failopen-demo/webhook
webhooks:
  - name: demo.example.com
    clientConfig:
      service: {namespace: failopen-demo, name: webhook, path: /validate}
    # Only namespaces that opt in, so the example is safe in a shared cluster.
    namespaceSelector:
      matchLabels: {failopen-demo: checked}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    failurePolicy: Fail
    timeoutSeconds: 5
    sideEffects: None
    admissionReviewVersions: [v1]

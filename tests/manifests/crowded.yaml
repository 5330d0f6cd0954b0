# A webhook whose labels are selected by much else: a budget, anti-affinity, a metrics Service, a
# second port of its own Service, monitors, NetworkPolicies and an autoscaler.
apiVersion: v1
kind: Service
metadata: {name: gate, namespace: ops}
spec:
  selector: {app: gate}
  ports:
    - {name: https, port: 443, targetPort: 443}
    - {name: debug, port: 6060}
---
apiVersion: v1
kind: Service
metadata: {name: gate-metrics, namespace: ops}
spec:
  selector: {app: gate}
  ports:
    - {name: metrics, port: 80, targetPort: 8080}
    - {name: health, port: 81, targetPort: 8081}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gate, namespace: ops}
spec:
  selector:
    matchLabels: {app: gate}
  template:
    metadata:
      labels: {app: gate, tier: control}
      annotations: {linkerd.io/inject: disabled, prometheus.io/scrape: "true"}
    spec:
      priorityClassName: system-cluster-critical
      imagePullSecrets: [{name: registry}]
      tolerations: [{key: CriticalAddonsOnly, operator: Exists}]
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchExpressions: [{key: app, operator: In, values: [gate]}]
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 1
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: database}
      containers:
        - name: gate
          image: example.com/gate:1
          ports:
            - {containerPort: 443}
            - {containerPort: 6060}
            - {name: health, containerPort: 8081}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            initialDelaySeconds: 5
            periodSeconds: 3
          volumeMounts:
            - {name: cert, mountPath: /certs}
      volumes:
        - {name: cert, secret: {secretName: gate-cert}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gate, namespace: ops}
spec:
  minAvailable: 1
  selector:
    matchLabels: {tier: control}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: gate, namespace: monitoring}
spec:
  namespaceSelector: {matchNames: [ops]}
  selector:
    matchLabels: {app: gate}
  podMetricsEndpoints: [{path: /metrics}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed, namespace: ops}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{ipBlock: {cidr: 10.0.0.0/28}}]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: gate, namespace: ops}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gate}
  maxReplicas: 5
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gate}
webhooks:
  - name: v.example.com
    clientConfig:
      service: {namespace: ops, name: gate}
    sideEffects: None
    admissionReviewVersions: [v1]

apiVersion: v1
kind: ServiceAccount
metadata: {name: failopen-standby}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: failopen-standby}
rules:
  - {apiGroups: [admissionregistration.k8s.io], resources: [mutatingwebhookconfigurations], verbs: [list, watch]}
  - {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: failopen-standby}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: failopen-standby}
subjects:
  - {kind: ServiceAccount, name: failopen-standby}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: failopen-standby}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: failopen-standby}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: failopen-standby}
subjects:
  - {kind: ServiceAccount, name: failopen-standby}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: failopen-standby}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {failopen/standby: webhook}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: failopen-standby}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {failopen/standby: webhook}
  template:
    metadata:
      labels: {app: webhook, failopen/standby: webhook}
      annotations: {failopen/service: webhook}
    spec:
      # With these two, the Service's EndpointSlices show which pods are standbys.
      hostname: failopen-standby
      subdomain: webhook
      serviceAccountName: failopen-standby
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {failopen/standby: webhook}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {failopen/standby: webhook}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app: webhook}
                  matchExpressions: [{key: failopen/standby, operator: DoesNotExist}]
            - weight: 50
              podAffinityTerm:
                topologyKey: topology.kubernetes.io/zone
                labelSelector:
                  matchLabels: {app: webhook}
                  matchExpressions: [{key: failopen/standby, operator: DoesNotExist}]
      containers:
        - name: failopen
          image: failopen:local
          args: [serve, --config, /etc/failopen/config/config.yaml, --standby, $(SERVICE)]
          env:
            - name: FAILOPEN_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: SERVICE
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['failopen/service']"}
            - name: FAILOPEN_POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: FAILOPEN_SERVER_NAME, value: $(SERVICE).$(FAILOPEN_POD_NAMESPACE).svc}
          ports:
            - {name: failopen-admin, containerPort: 9544}
            # A standby listens on the webhook's own port.
            - {name: failopen, containerPort: 9443}
          readinessProbe:
            httpGet: {path: /readyz, port: 9544}
            periodSeconds: 1
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 9544}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 20m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: failopen-config, mountPath: /etc/failopen/config, readOnly: true}
            - {name: failopen-tls, mountPath: /etc/failopen/tls, readOnly: true}
      volumes:
        - name: failopen-config
          configMap: {name: failopen}
        - name: failopen-tls
          secret:
            secretName: webhook-server-cert
            optional: true
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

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
  annotations:
    failopen/injected: "{\"otherPorts\":[{\"port\":8888,\"protocol\":\"TCP\",\"targetPort\":null}],\"service\":\"engine\"}"
spec:
  selector:
    role: webhook
  ports:
  - name: metrics
    port: 8888
    targetPort: tcp-8888
  - name: https
    port: 443
    targetPort: https
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  annotations:
    failopen/injected: "{\"container\":\"engine\",\"portName\":\"https\",\"flags\":{\"standby\":2,\"namespace\":\"hooks\",\"keepPrestop\":true},\"service\":\"engine\",\"namedPorts\":[{\"name\":\"tcp-8888\",\"added\":true}]}"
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
      - name: failopen
        image: failopen:0.1.0
        args:
        - serve
        - --config
        - /etc/failopen/config/config.yaml
        env:
        - name: FAILOPEN_POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: FAILOPEN_POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: FAILOPEN_POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: FAILOPEN_SERVER_NAME
          value: engine.$(FAILOPEN_POD_NAMESPACE).svc
        ports:
        - name: failopen-admin
          containerPort: 9544
        readinessProbe:
          httpGet:
            path: /readyz
            port: 9544
          periodSeconds: 2
          timeoutSeconds: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: 9544
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests:
            cpu: 20m
            memory: 32Mi
          limits:
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: failopen-config
          mountPath: /etc/failopen/config
          readOnly: true
        - name: failopen-tls
          mountPath: /etc/failopen/tls
          readOnly: true
        restartPolicy: Always
        lifecycle:
          preStop:
            exec:
              command:
              - /usr/local/bin/failopen
              - drain
              - --admin
              - 127.0.0.1:9544
      containers:
      - name: exporter
        image: example.com/exporter:1
        ports:
        - name: tcp-8888
          containerPort: 8888
          protocol: TCP
      - name: engine
        image: example.com/engine:1
        ports:
        - name: failopen-direct
          containerPort: 8443
        - name: https
          containerPort: 9543
        readinessProbe:
          httpGet:
            path: /ready
            port: failopen-direct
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
      - name: failopen-config
        configMap:
          name: engine-failopen
      - name: failopen-tls
        secret:
          secretName: engine-cert
          optional: true
          items:
          - key: tls.crt
            path: tls.crt
          - key: tls.key
            path: tls.key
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
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: engine-failopen
  annotations:
    failopen/injected: "{\"added\":true,\"sha256\":\"2e5752a07367c01b\",\"service\":\"engine\"}"
data:
  config.yaml: |
    # Edits here are LOST at the next helm upgrade or apply. Keep rules in a file, for inject --config.
    version: 1
    listen: ":9543"
    admin: ":9544"
    upstream:
      url: https://127.0.0.1:8443
      readiness:
        httpGet:
          port: 8443
          path: /ready
          scheme: HTTPS
    # Without rules the proxy changes no answer.
    rules: []
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: engine-standby
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hooks-engine-standby
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
rules:
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  verbs:
  - list
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingwebhookconfigurations
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hooks-engine-standby
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hooks-engine-standby
subjects:
- kind: ServiceAccount
  name: engine-standby
  namespace: hooks
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: engine-standby
  namespace: hooks
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
rules:
- apiGroups:
  - discovery.k8s.io
  resources:
  - endpointslices
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: engine-standby
  namespace: hooks
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: engine-standby
subjects:
- kind: ServiceAccount
  name: engine-standby
  namespace: hooks
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: engine-standby
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      failopen/standby: engine
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine-standby
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      failopen/standby: engine
  template:
    metadata:
      labels:
        role: webhook
        failopen/standby: engine
    spec:
      hostname: failopen-standby
      subdomain: engine
      serviceAccountName: engine-standby
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
      - topologyKey: topology.kubernetes.io/zone
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            failopen/standby: engine
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys:
        - pod-template-hash
        labelSelector:
          matchLabels:
            failopen/standby: engine
      containers:
      - name: failopen
        image: failopen:0.1.0
        args:
        - serve
        - --config
        - /etc/failopen/config/config.yaml
        - --standby
        - engine
        env:
        - name: FAILOPEN_POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: FAILOPEN_POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: FAILOPEN_POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: FAILOPEN_SERVER_NAME
          value: engine.$(FAILOPEN_POD_NAMESPACE).svc
        ports:
        - name: failopen-admin
          containerPort: 9544
        - name: https
          containerPort: 8443
        readinessProbe:
          httpGet:
            path: /readyz
            port: 9544
          periodSeconds: 1
          timeoutSeconds: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: 9544
          timeoutSeconds: 5
          failureThreshold: 6
        resources:
          requests:
            cpu: 20m
            memory: 32Mi
          limits:
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        volumeMounts:
        - name: failopen-config
          mountPath: /etc/failopen/config
          readOnly: true
        - name: failopen-tls
          mountPath: /etc/failopen/tls
          readOnly: true
      volumes:
      - name: failopen-config
        configMap:
          name: engine-failopen
      - name: failopen-tls
        secret:
          secretName: engine-cert
          optional: true
          items:
          - key: tls.crt
            path: tls.crt
          - key: tls.key
            path: tls.key
      securityContext:
        runAsUser: 1000

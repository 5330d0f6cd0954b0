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
    annotations:
      failopen/injected: "{\"port\":443,\"targetPort\":9876,\"service\":\"ops/admission\"}"
  spec:
    selector:
      app: admission
    ports:
    - port: 443
      targetPort: failopen
- apiVersion: apps/v1
  kind: Deployment
  metadata:
    name: admission
    namespace: ops
    annotations:
      failopen/injected: "{\"container\":\"admission\",\"portName\":\"failopen\",\"flags\":{\"service\":\"admission\",\"secret\":\"pair\",\"watchSecret\":true,\"rbac\":true},\"preStop\":null,\"service\":\"ops/admission\"}"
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
          ports:
          - name: failopen
            containerPort: 9543
          lifecycle:
            preStop:
              httpGet:
                path: /drained
                port: 9544
        initContainers:
        - name: failopen
          image: failopen:0.1.0
          args:
          - serve
          - --config
          - /etc/failopen/config/config.yaml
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
            runAsUser: 65532
          volumeMounts:
          - name: failopen-config
            mountPath: /etc/failopen/config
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
        volumes:
        - name: failopen-config
          configMap:
            name: admission-failopen
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: admission-failopen
  namespace: ops
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"ops/admission\"}"
data:
  config.yaml: |
    version: 1
    listen: ":9543"
    admin: ":9544"
    upstream:
      url: https://127.0.0.1:9876
    tls:
      secret:
        name: pair
        certKey: tls.crt
        keyKey: tls.key
    # Without rules the proxy changes no answer. Edits here take effect live.
    rules: []
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: admission-failopen
  namespace: ops
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"ops/admission\"}"
rules:
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - list
  - watch
  resourceNames:
  - pair
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: admission-failopen
  namespace: ops
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"ops/admission\"}"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: admission-failopen
subjects:
- kind: ServiceAccount
  name: default
  namespace: ops

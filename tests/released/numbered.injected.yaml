# An operator: the Service targets a number, the pod names that port, cert-manager issues one of
# two mounted Secrets, and a NetworkPolicy lists the port.
apiVersion: v1
kind: ServiceAccount
metadata:   { name: 'operator',  namespace: ops }   # spacing that must survive
---
apiVersion: v1
kind: Service
metadata:
  name: hooks
  namespace: ops
  annotations:
    failopen/injected: "{\"port\":443,\"targetPort\":9443,\"service\":\"ops/hooks\"}"
spec:
  selector:
    app: operator
  ports:
  - port: 443
    targetPort: webhook-server
---
# Source: a comment above a changed document
apiVersion: apps/v1
kind: Deployment
metadata:
  name: operator
  namespace: ops
  annotations:
    failopen/injected: "{\"container\":\"manager\",\"portName\":\"webhook-server\",\"flags\":{},\"preStop\":null,\"grace\":10,\"service\":\"ops/hooks\"}"
spec:
  selector:
    matchLabels:
      app: operator
  template:
    metadata:
      labels:
        app: operator
    spec:
      serviceAccountName: operator
      terminationGracePeriodSeconds: 30
      enableServiceLinks: false
      containers:
      - name: manager
        image: example.com/operator:1
        args:
        - --metrics=:9543
        - "yes"
        - "on"
        - "y"
        - "0755"
        - "1e3"
        - "1_000"
        - "0x1f"
        - "1:20"
        - "~"
        - ""
        - "2027-01-01"
        - "a: b"
        - |2+
           x
          	y

        - "<<"
        - "="
        - ".5"
        - "0o7"
        - "+1"
        ports:
        - name: failopen-direct
          containerPort: 9443
        - name: webhook-server
          containerPort: 9544
        volumeMounts:
        - name: metrics
          mountPath: /metrics-certs
        - name: serving
          mountPath: /serving-certs
        lifecycle:
          preStop:
            httpGet:
              path: /drained
              port: 9545
      volumes:
      - name: metrics
        secret:
          secretName: metrics-cert
      - name: serving
        secret:
          secretName: serving-cert
          defaultMode: 288
      - name: failopen-config
        configMap:
          name: operator-failopen
      - name: failopen-tls
        secret:
          secretName: serving-cert
          optional: true
          items:
          - key: tls.crt
            path: tls.crt
          - key: tls.key
            path: tls.key
      initContainers:
      - name: failopen
        image: failopen:0.1.0
        args:
        - serve
        - --config
        - /etc/failopen/config/config.yaml
        ports:
        - name: failopen-admin
          containerPort: 9545
        readinessProbe:
          httpGet:
            path: /readyz
            port: 9545
          periodSeconds: 2
          timeoutSeconds: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: 9545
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
              - 127.0.0.1:9545
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata: {name: serving, namespace: ops}
spec: {secretName: serving-cert, dnsNames: [hooks.ops.svc]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hooks
  namespace: ops
  annotations:
    failopen/injected: "{\"port\":9544,\"service\":\"ops/hooks\"}"
spec:
  podSelector:
    matchLabels:
      app: operator
  ingress:
  - ports:
    - port: 9443
    - protocol: TCP
      port: 9544
  - ports:
    - port: 8080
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
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: operator-failopen
  namespace: ops
  annotations:
    failopen/injected: "{\"added\":true,\"service\":\"ops/hooks\"}"
data:
  config.yaml: |
    version: 1
    listen: ":9544"
    admin: ":9545"
    upstream:
      url: https://127.0.0.1:9443
    # Without rules the proxy changes no answer. Edits here take effect live.
    rules: []

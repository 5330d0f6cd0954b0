# A policy engine: the Service targets a name that a probe uses too, the pod fills its own
# Secret, the container has a preStop hook, and the webhook fails open.
apiVersion: v1
kind: Secret
metadata: {name: engine-cert}
---
apiVersion: v1
kind: Service
metadata: {name: engine}
spec:
  selector: {role: webhook}
  ports:
    - {name: metrics, port: 8888}
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
  annotations:
    failopen/injected: "{\"container\":\"engine\",\"portName\":\"https\",\"flags\":{\"replacePrestop\":true},\"preStop\":{\"exec\":{\"command\":[\"sleep\",\"5\"]}},\"service\":\"engine\"}"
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
            httpGet:
              path: /drained
              port: 9544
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
    failopen/injected: "{\"added\":true,\"service\":\"engine\"}"
data:
  config.yaml: |
    version: 1
    listen: ":9543"
    admin: ":9544"
    upstream:
      url: https://127.0.0.1:8443
    # Without rules the proxy changes no answer. Edits here take effect live.
    rules: []

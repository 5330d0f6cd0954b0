apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 30
      initContainers:
        - name: failopen
          image: failopen:local
          args: [serve, --config, /etc/failopen/config/config.yaml]
          env:
            - name: FAILOPEN_POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: FAILOPEN_POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: FAILOPEN_POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          restartPolicy: Always
          ports:
            - {name: failopen-admin, containerPort: 9544}
          lifecycle:
            preStop:
              exec:
                command: [/usr/local/bin/failopen, drain, --admin, "127.0.0.1:9544"]
          readinessProbe:
            httpGet: {path: /readyz, port: 9544}
            periodSeconds: 2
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

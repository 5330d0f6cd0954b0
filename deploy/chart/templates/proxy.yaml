apiVersion: v1
kind: ConfigMap
metadata: {{- include "failopen.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- include "failopen.config" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "failopen.metadata" . | nindent 2 }}
spec:
  selector: {{- include "failopen.labels" . | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: failopen}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "failopen.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "failopen.labels" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "failopen.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "failopen.labels" . | nindent 6 }}
  template:
    metadata:
      # There is no checksum of the ConfigMap here: the proxy reloads it live.
      labels: {{ merge (include "failopen.labels" . | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      automountServiceAccountToken: {{ ne (include "failopen.grants" .) "{}" }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        {{- range $key, $when := dict "topology.kubernetes.io/zone" .Values.zoneSpread "kubernetes.io/hostname" "ScheduleAnyway" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $when }}
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "failopen.labels" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: failopen
          image: {{ .Values.image | quote }}
          args: [serve, --config, /etc/failopen/config/config.yaml]
          env:
            - name: FAILOPEN_SERVER_NAME
              value: {{ .Values.serverName | default (print .Release.Name "." .Release.Namespace ".svc") | quote }}
            - {name: FAILOPEN_POD_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            - {name: FAILOPEN_WORKLOAD, value: {{ .Release.Name | quote }}}
            - {name: FAILOPEN_ACCOUNT, value: {{ .Release.Name | quote }}}
            {{- if include "failopen.marks" . }}
            - {name: FAILOPEN_SERVICE, value: {{ .Release.Name | quote }}}
            {{- end }}
          ports:
            - {name: failopen, containerPort: {{ (include "failopen.config" . | fromYaml).listen | toString | splitList ":" | last }} }
            - {name: failopen-admin, containerPort: 9544}
          readinessProbe:
            httpGet: {path: /readyz, port: 9544}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: 9544}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "failopen.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/failopen/config, readOnly: true}
            - {name: tls, mountPath: /etc/failopen/tls, readOnly: true}
            - {name: upstream, mountPath: /etc/failopen/upstream, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ .Release.Name | quote }}}
        - name: tls
          secret:
            secretName: {{ .Values.tlsSecret | quote }}
            optional: true
            items:
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
        - name: upstream
          secret:
            secretName: {{ .Values.webhook.caSecret | quote }}
            optional: true
            items:
              - {key: {{ .Values.webhook.caKey | quote }}, path: ca.crt}

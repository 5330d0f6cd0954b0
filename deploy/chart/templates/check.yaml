{{- if ne (toString .Values.checkConfig) "false" }}
# A running proxy keeps its last good configuration, so a typo would show only when the next pod
# starts. This stops the release before it changes anything.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ printf "%s-check" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      # Not the Service's labels. A mesh's sidecar would keep the Job from ending.
      labels: {{ merge (dict "app.kubernetes.io/name" "failopen-check" "sidecar.istio.io/inject" "false") .Values.podLabels | toJson }}
      annotations:
        linkerd.io/inject: disabled
        failopen/config: {{ include "failopen.config" . | quote }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: check
          image: {{ .Values.image | quote }}
          args: [check, /values/config]
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "failopen.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: values, mountPath: /values, readOnly: true}
      volumes:
        - name: values
          downwardAPI:
            items:
              - {path: config, fieldRef: {fieldPath: "metadata.annotations['failopen/config']"}}
{{- end }}

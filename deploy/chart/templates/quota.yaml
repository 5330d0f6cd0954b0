{{- if and (ne (toString .Values.priorityQuota) "false") (hasPrefix "system-" .Values.priorityClassName) (ne .Release.Namespace "kube-system") }}
# GKE admits a critical pod outside kube-system only under a quota for its class. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "failopen.metadata" . | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ .Values.priorityClassName | quote }}]}
{{- end }}

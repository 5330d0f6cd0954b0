apiVersion: v1
kind: ServiceAccount
metadata: {{- include "failopen.metadata" . | nindent 2 }}
{{- range $namespace, $rules := include "failopen.grants" . | fromJson }}
{{- $kind := ternary "ClusterRole" "Role" (eq $namespace "*") }}
{{- $name := print $.Release.Namespace "-" $.Release.Name }}
{{- $metadata := ternary (dict "name" $name) (dict "name" $name "namespace" $namespace) (eq $namespace "*") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $.Release.Name | quote }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}

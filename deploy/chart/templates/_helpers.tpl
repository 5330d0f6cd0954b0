{{- define "failopen.labels" -}}
app.kubernetes.io/name: failopen
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "failopen.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "failopen.labels" . | nindent 2 }}
{{- end -}}

{{/* The read-only rules that the configuration needs, by namespace; "*" is the cluster. */}}
{{- define "failopen.grants" -}}
{{- $config := .Values.config -}}
{{- $all := list -}}
{{- with dig "tls" "secret" nil $config -}}
{{- $all = append $all (list (.namespace | default $.Release.Namespace) "" "secrets" .name) -}}
{{- end -}}
{{- range dig "tls" "trustedBy" list $config -}}
{{- $kind := ternary "mutating" "validating" (hasPrefix "mutating" (lower .)) -}}
{{- $all = append $all (list "*" "admissionregistration.k8s.io" (print $kind "webhookconfigurations") (base .)) -}}
{{- end -}}
{{- if dig "upstream" "replicas" "service" nil $config -}}
{{- $all = append $all (list (dig "upstream" "replicas" "namespace" .Release.Namespace $config) "discovery.k8s.io" "endpointslices" "") -}}
{{- end -}}
{{- if contains "\"namespaceSelector\":" (toJson $config.rules) -}}
{{- $all = append $all (list "*" "" "namespaces" "") -}}
{{- end -}}
{{- $grants := dict -}}
{{- range $all -}}
{{- $rule := dict "apiGroups" (list (index . 1)) "resources" (list (index . 2)) "verbs" (list "list" "watch") -}}
{{- with index . 3 -}}{{- $_ := set $rule "resourceNames" (list .) -}}{{- end -}}
{{- $_ := set $grants (first .) (append (get $grants (first .) | default list) $rule) -}}
{{- end -}}
{{- toJson $grants -}}
{{- end -}}

{{- define "failopen.labels" -}}
app.kubernetes.io/name: failopen
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "failopen.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "failopen.labels" . | nindent 2 }}
{{- end -}}

{{/* With no runAsUser, which OpenShift refuses. The image has its own. */}}
{{- define "failopen.securityContext" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
readOnlyRootFilesystem: true
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/*
The proxy's configuration. Where the URL or serverName is a Service's, the proxy also watches that
Service's pods, to tell a webhook that is down from one that it cannot reach, and to do without DNS.
The firewalls of GKE and EKS admit the control plane to port 10250.
*/}}
{{- define "failopen.config" -}}
{{- $upstream := dict "url" .Values.webhook.url "caFile" "/etc/failopen/upstream/ca.crt" -}}
{{- $config := mergeOverwrite (dict "version" 1 "listen" ":10250" "upstream" $upstream) (deepCopy .Values.config) -}}
{{- $address := splitList ":" (urlParse $config.upstream.url).host -}}
{{- $replicas := $config.upstream.replicas | default dict -}}
{{- range list (first $address) ($config.upstream.serverName | default "") -}}
{{- if and (dig "watch" true $.Values.webhook) (regexMatch "^[^.]+\\.[^.]+\\.svc(\\.|$)" .) (not $replicas.service) (not $replicas.addresses) -}}
{{- $_ := set $replicas "service" (index (splitList "." .) 0) -}}
{{- $_ := set $replicas "namespace" (index (splitList "." .) 1) -}}
{{- if not $replicas.port -}}
{{- $_ := set $replicas "servicePort" (last $address | atoi | default 443) -}}
{{- end -}}
{{- $_ := set $config.upstream "replicas" $replicas -}}
{{- end -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* Not empty if the proxies may mark pods on lost nodes. From 1.30 a policy can confine that right. */}}
{{- define "failopen.marks" -}}
{{- $isOff := has (dig "upstream" "markLost" true .Values.config | toString | lower) (list "false" "no" "off") -}}
{{- if and (not $isOff) (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}yes{{ end -}}
{{- end -}}

{{/* The rules that the configuration needs, by namespace; "*" is the cluster. */}}
{{- define "failopen.grants" -}}
{{- $config := include "failopen.config" . | fromYaml -}}
{{- $all := list -}}
{{- with dig "tls" "secret" nil $config -}}
{{- $all = append $all (list (.namespace | default $.Release.Namespace) "" "secrets" .name) -}}
{{- end -}}
{{- $trustedBy := dig "tls" "trustedBy" list $config -}}
{{- range ternary (list $trustedBy) $trustedBy (kindIs "string" $trustedBy) -}}
{{- $kind := ternary "mutating" "validating" (hasPrefix "mutating" (lower .)) -}}
{{- $all = append $all (list "*" "admissionregistration.k8s.io" (print $kind "webhookconfigurations") (base .)) -}}
{{- end -}}
{{- if dig "upstream" "replicas" "service" nil $config -}}
{{- $all = append $all (list (dig "upstream" "replicas" "namespace" .Release.Namespace $config) "discovery.k8s.io" "endpointslices" "") -}}
{{- end -}}
{{- if dig "upstream" "replicas" "servicePort" nil $config -}}
{{- $all = append $all (list (dig "upstream" "replicas" "namespace" .Release.Namespace $config) "" "services" $config.upstream.replicas.service) -}}
{{- end -}}
{{- if contains "\"namespaceSelector\":" (toJson $config.rules) -}}
{{- $all = append $all (list "*" "" "namespaces" "") -}}
{{- end -}}
{{- $grants := dict -}}
{{- if has (dig "record" "events" false $config | toString | lower) (list "true" "yes" "on") -}}
{{- $_ := set $grants "*" (list (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create"))) -}}
{{- end -}}
{{- if include "failopen.marks" . -}}
{{- $_ := set $grants "*" (append (get $grants "*" | default list) (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get"))) -}}
{{- $all = append $all (list .Release.Namespace "discovery.k8s.io" "endpointslices" "") | uniq -}}
{{- range list .Release.Namespace (dig "upstream" "replicas" "namespace" .Release.Namespace $config) | uniq -}}
{{- $status := dict "apiGroups" (list "") "resources" (list "pods/status") "verbs" (list "get" "patch") -}}
{{- $_ := set $grants . (list $status (dict "apiGroups" (list "") "resources" (list "events") "verbs" (list "create"))) -}}
{{- end -}}
{{- end -}}
{{- range $all -}}
{{- $rule := dict "apiGroups" (list (index . 1)) "resources" (list (index . 2)) "verbs" (list "list" "watch") -}}
{{- with index . 3 -}}{{- $_ := set $rule "resourceNames" (list .) -}}{{- end -}}
{{- $_ := set $grants (first .) (append (get $grants (first .) | default list) $rule) -}}
{{- end -}}
{{- toJson $grants -}}
{{- end -}}

{{- if include "failopen.marks" . }}
{{- $replicas := dig "upstream" "replicas" dict (include "failopen.config" . | fromYaml) }}
{{- $name := print .Release.Namespace "-" .Release.Name }}
# RBAC cannot say which pods, or which fields: pods/status also changes labels and addresses.
{{- $namespace := $replicas.namespace | default .Release.Namespace }}
{{- /* Not a paramRef: if that Service were missing, the policy would refuse every kubelet's writes. */}}
{{- $selector := dict }}
{{- with $replicas.service }}{{ $selector = dig "spec" "selector" dict (lookup "v1" "Service" $namespace .) }}{{ end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name | quote }}}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ list .Release.Namespace $namespace | uniq | toJson }}}]
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
  matchConditions:
    - name: proxy
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'
  validations:
    - message: failopen may mark only its own pods and the webhook's
      expression: |
        (request.namespace == '{{ .Release.Namespace }}'
          && [{{ include "failopen.labels" . | fromYaml | toJson }}].all(wanted, wanted.all(key, oldObject.metadata.?labels[?key] == optional.of(wanted[key]))))
        {{- with $selector }}
        || (request.namespace == '{{ $namespace }}'
          && [{{ toJson . }}].all(wanted, wanted.all(key, oldObject.metadata.?labels[?key] == optional.of(wanted[key]))))
        {{- end }}
    - message: failopen may change only the Ready condition
      expression: |-
        [[dyn(object).metadata, dyn(oldObject).metadata], [dyn(object).status, dyn(oldObject).status]].all(pair,
          [0, 1].all(i, pair[i].all(key, key in ['conditions', 'managedFields'] || (key in pair[1 - i] && pair[0][key] == pair[1][key]))))
        && object.status.conditions.filter(c, c.type != 'Ready') == oldObject.status.conditions.filter(c, c.type != 'Ready')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name | quote }}}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- end }}

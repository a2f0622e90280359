{{- $box := .Values.sandbox }}
{{- $name := include "orchestrate.clusterName" . }}
{{- $namespace := include "orchestrate.sandboxNamespace" . }}
{{- if $box.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  labels:
    {{- include "orchestrate.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ eq $box.seal "init-container" | ternary "privileged" "baseline" }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
data:
  purpose: It owns the release's sandbox pods, which are deleted with it.
{{- with $box.quota }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "orchestrate.labels" $ | nindent 4 }}
spec:
  hard:
    {{- range $resource, $most := . }}
    {{ quote $resource }}: {{ quote $most }}
    {{- end }}
{{- end }}
---
# It leaves out the decoy and its control, which must be able to meet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {orchestrate/role: sandbox}
  policyTypes: [Ingress, Egress]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "orchestrate.name" . }}-runner
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "orchestrate.name" . }}-runner, namespace: {{ quote .Release.Namespace }}}
  {{- range $box.runners }}
  - {kind: ServiceAccount, name: {{ quote .name }}, namespace: {{ quote .namespace }}}
  {{- end }}

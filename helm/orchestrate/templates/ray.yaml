{{- if not .Values.ray.address }}
{{- $name := include "orchestrate.name" . }}
{{- $workers := .Values.ray.workers }}
{{- if not .Values.ray.tokenSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-ray" $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-ray
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
data:
  auth_token: {{ dig "data" "auth_token" (randAlphaNum 64 | b64enc) $earlier | quote }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-head
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "orchestrate.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  ports: [{name: ray, port: 6379}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-head
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "orchestrate.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  template:
    metadata:
      labels:
        {{- include "orchestrate.labels" . | nindent 8 }}
        app.kubernetes.io/component: head
      annotations: {{- include "orchestrate.stayPut" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "orchestrate.pod" . | nindent 6 }}
      containers:
        - name: head
          args: [node, "$(POD_IP):6379", --head, --offer, none]
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "orchestrate.tokenEnv" . | nindent 12 }}
          ports: [{name: ray, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: ray}, periodSeconds: 2}
          resources: {{ toJson .Values.ray.head.resources }}
          {{- include "orchestrate.container" . | nindent 10 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-worker
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec:
  replicas: {{ $workers.replicas }}
  selector:
    matchLabels:
      {{- include "orchestrate.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        {{- include "orchestrate.labels" . | nindent 8 }}
        app.kubernetes.io/component: worker
    spec:
      serviceAccountName: {{ $name }}-runner
      terminationGracePeriodSeconds: {{ int $workers.drainSeconds }}
      {{- include "orchestrate.pod" . | nindent 6 }}
        {{- with $workers.registrySecret }}
        - name: registry
          secret: {secretName: {{ quote . }}, items: [{key: .dockerconfigjson, path: config.json}]}
        {{- end }}
      containers:
        - name: worker
          args: [node, {{ include "orchestrate.rayAddress" . | quote }}, --offer, "kubernetes={{ int $workers.tries }}"]
          env:
            {{- include "orchestrate.tokenEnv" . | nindent 12 }}
            {{- include "orchestrate.sandboxEnv" . | nindent 12 }}
            {{- range $workers.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $workers.keySecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          resources: {{ toJson $workers.resources }}
          {{- include "orchestrate.container" . | nindent 10 }}
            {{- if $workers.registrySecret }}
            - {name: registry, mountPath: /home/orchestrate/.docker, readOnly: true}
            {{- end }}
{{- if .Values.ray.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "orchestrate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "orchestrate.selector" . | nindent 14 }}
    - ports: [{port: metrics}]
{{- end }}
{{- end }}

{{- $name := include "orchestrate.name" . }}
{{- $labels := merge (include "orchestrate.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "orchestrate.selector" . | nindent 6 }}
      app.kubernetes.io/component: driver
  endpoints: [{port: metrics, interval: 15s}]
{{- end }}
{{- if .Values.monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "alerts/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (include "orchestrate.labels" . | fromYaml) .Values.monitoring.dashboardLabels | toJson }}
data:
  orchestrate.json: {{ .Files.Get "dashboards/orchestrate.json" | toJson }}
{{- end }}

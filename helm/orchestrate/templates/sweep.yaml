{{- if .Values.sweep.enabled }}
{{- $name := include "orchestrate.name" . }}
{{- $job := include "orchestrate.sweepJob" . }}
{{- if and (hasPrefix "/" .Values.sweep.out) (not .Values.sweep.volumeMounts) }}
{{- fail "sweep.out is a folder, which would go with the pod. Mount a volume there, or use s3://" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-driver
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.sweep.serviceAccountAnnotations }}
automountServiceAccountToken: false
{{- with .Values.sweep.content }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-sweep
  labels: {{- include "orchestrate.labels" $ | nindent 4 }}
data:
  sweep.yaml: {{ toJson . }}
{{- end }}
---
# A Job cannot be changed, so an upgrade that changes it makes another, which resumes the sweep.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-sweep-{{ sha256sum $job | trunc 6 }}
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
spec: {{- $job | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels:
    {{- include "orchestrate.labels" . | nindent 4 }}
    app.kubernetes.io/component: driver
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "orchestrate.selector" . | nindent 4 }}
    app.kubernetes.io/component: driver
  ports: [{name: metrics, port: 9464}]
{{- end }}

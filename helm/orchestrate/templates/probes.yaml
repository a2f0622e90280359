# `helm test`: the probes, in a pod made as the workers make theirs.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "orchestrate.name" . }}-probes
  labels: {{- include "orchestrate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    # Helm does not uninstall hooks, so this one goes at once, and its output is shown first.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "orchestrate.name" . }}-runner
  {{- include "orchestrate.pod" . | nindent 2 }}
  containers:
    - name: probes
      args: [probe, --sandbox, kubernetes]
      env: {{- include "orchestrate.sandboxEnv" . | nindent 8 }}
      resources:
        requests: {cpu: 50m, memory: 256Mi}
        limits: {memory: 1Gi}
      {{- include "orchestrate.container" . | nindent 6 }}

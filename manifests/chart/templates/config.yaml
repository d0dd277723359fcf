apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpu-dra.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "gpu-dra.config" . | nindent 4 }}

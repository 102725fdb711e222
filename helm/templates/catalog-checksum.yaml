{{- /* Argo CD compares only what is no hook. Without this, a new catalog would start no sync. */}}
{{- if .Values.catalog }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "oncebox.metadata" (list . "catalog-checksum") | nindent 2 }}
data:
  sha256: {{ include "oncebox.catalog" . | sha256sum | quote }}
{{- end }}

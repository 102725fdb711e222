{{- with .Values.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "oncebox.metadata" (list $ "dashboard") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  oncebox.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}

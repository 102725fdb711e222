{{- if .Values.catalog }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "oncebox.metadata" (list . "catalog") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  oncebox.yaml: {{ include "oncebox.catalog" . | toJson }}
{{- end }}

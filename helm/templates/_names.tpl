{{- define "oncebox.name" -}}
{{- if contains "oncebox" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-oncebox{{ end -}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "oncebox.nameOf" -}}
{{ include "oncebox.name" (first .) | trunc 36 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "oncebox.selector" -}}
app.kubernetes.io/name: oncebox
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "oncebox.selectorOf" -}}
{{ include "oncebox.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and a component, and gives its name and labels. */}}
{{- define "oncebox.metadata" -}}
name: {{ include "oncebox.nameOf" . }}
namespace: {{ (first .).Release.Namespace }}
labels:
  {{- include "oncebox.selectorOf" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

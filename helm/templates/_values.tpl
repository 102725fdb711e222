{{- define "oncebox.catalog" -}}
{{- if kindIs "string" .Values.catalog }}{{ .Values.catalog }}{{ else }}{{ toYaml .Values.catalog }}{{ end -}}
{{- end }}

{{/* A duration such as 1m30s, in whole seconds. */}}
{{- define "oncebox.seconds" -}}
{{- $units := dict "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 }}
{{- $total := 0.0 }}
{{- range regexFindAll "[0-9.]+ *(ms|s|m|h|d)" . -1 }}
  {{- $total = addf $total (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .))) }}
{{- end }}
{{- ceil $total | int }}
{{- end }}

{{/* A call may start a lease after its claim, and its outcome gets another lease to be stored. */}}
{{- define "oncebox.graceSeconds" -}}
{{- $longest := 30 }}
{{- $timeouts := "\\btimeout[\"']?\\s*:\\s*(&\\S+\\s+)?[\"']?([0-9.]+ *(ms|s|m|h|d) *)+" }}
{{- range regexFindAll $timeouts (include "oncebox.catalog" .) -1 }}
  {{- $longest = max $longest (include "oncebox.seconds" (regexReplaceAll "&\\S+" . "")) }}
{{- end }}
{{- add $longest (mul 2 (include "oncebox.seconds" .Values.lease)) 5 }}
{{- end }}

{{/* Takes the root and a pool. Gives, as JSON, the kinds that it leaves to other pools. */}}
{{- define "oncebox.othersKinds" -}}
{{- $kinds := list }}
{{- if not (last .).kinds }}
  {{- range compact (values (first .).Values.dispatchers) }}
    {{- $kinds = concat $kinds (.kinds | default list) }}
  {{- end }}
{{- end }}
{{- $kinds | uniq | sortAlpha | toJson }}
{{- end }}

{{/* Takes the root and a component's values. Gives those over the defaults, as JSON. */}}
{{- define "oncebox.over" -}}
{{- $defaults := (first .).Values.defaults }}
{{- $own := last . }}
{{- $merged := mergeOverwrite (deepCopy $defaults) (deepCopy $own) }}
{{- range list "existingSecrets" "secretFiles" }}
  {{- $_ := set $merged . (concat (get $defaults . | default list) (get $own . | default list) | uniq) }}
{{- end }}
{{- toJson $merged }}
{{- end }}

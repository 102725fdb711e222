{{- $needed := include "oncebox.graceSeconds" . | int }}
{{- range $name, $pool := .Values.dispatchers }}
{{- if not (kindIs "invalid" $pool) }}
{{- $own := include "oncebox.over" (list $ $pool) | fromJson }}
{{- $args := list "dispatch" "--processes" (toString ($own.processes | default 1)) }}
{{- range $own.kinds }}{{ $args = concat $args (list "--kind" .) }}{{ end }}
{{- range include "oncebox.othersKinds" (list $ $pool) | fromJsonArray }}
  {{- $args = concat $args (list "--except-kind" .) }}
{{- end }}
{{- $grace := $own.graceSeconds | default $needed | int }}
{{- if lt $grace $needed }}
  {{- fail (printf "dispatchers.%s.graceSeconds is %d, but a call and its settling may take %d. Raise it, or leave it out." $name $grace $needed) }}
{{- end }}
---
{{ include "oncebox.deployment" (dict "root" $ "component" (print "dispatcher-" $name) "own" $own "args" $args "withRedis" true "graceSeconds" $grace) }}
{{- end }}
{{- end }}

{{- $needed := include "oncebox.graceSeconds" . | int }}
{{- range $name, $pool := .Values.dispatchers }}
{{- if not (kindIs "invalid" $pool) }}
{{- $own := include "oncebox.over" (list $ $pool) | fromJson }}
{{- $args := list "dispatch" "--processes" (toString ($own.processes | default 1)) }}
{{- range $own.kinds }}{{ $args = concat $args (list "--kind" .) }}{{ end }}
{{- range include "oncebox.othersKinds" (list $ $pool) | fromJsonArray }}
  {{- $args = concat $args (list "--except-kind" .) }}
{{- end }}
{{- if and (include "oncebox.catalog" $ | fromYaml).include (not $own.graceSeconds) }}
  {{- fail (printf "The catalog includes functions, whose timeouts the chart cannot read. Set dispatchers.%s.graceSeconds to the longest of them, plus two leases and 5." $name) }}
{{- end }}
{{- if and $.Values.state (gt (len (include "oncebox.nameOf" (list $ (print "dispatcher-" $name)))) 52) }}
  {{- fail (printf "A StatefulSet's name has at most 52 characters. Shorten the name of the release, or of dispatchers.%s." $name) }}
{{- end }}
{{- $grace := $own.graceSeconds | default $needed | int }}
{{- if lt $grace $needed }}
  {{- fail (printf "dispatchers.%s.graceSeconds is %d, but a call and its settling may take %d. Raise it, or leave it out." $name $grace $needed) }}
{{- end }}
---
{{ include "oncebox.deployment" (dict "root" $ "component" (print "dispatcher-" $name) "own" $own "args" $args "withRedis" true "state" $.Values.state "graceSeconds" $grace) }}
{{- end }}
{{- end }}

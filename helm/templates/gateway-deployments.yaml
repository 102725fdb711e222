{{- range $name, $gateway := .Values.gateways }}
{{- $own := include "oncebox.over" (list $ $gateway) | fromJson }}
{{- $args := list "gateway" ($own.server | default $name) "--port" "8477" }}
{{- with $own.repeatWindow }}{{ $args = concat $args (list "--repeat-window" .) }}{{ end }}
---
{{ include "oncebox.deployment" (dict "root" $ "component" (print "gateway-" $name) "own" $own "args" $args "port" 8477 "graceSeconds" 30) }}
{{- end }}

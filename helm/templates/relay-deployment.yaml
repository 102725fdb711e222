{{- if .Values.redis.existingSecret }}
{{- $own := include "oncebox.over" (list . .Values.relay) | fromJson }}
{{- include "oncebox.deployment" (dict "root" . "component" "relay" "own" $own "args" (list "relay") "withRedis" true "graceSeconds" 30) }}
{{- end }}

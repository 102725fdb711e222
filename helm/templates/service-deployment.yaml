{{- $own := include "oncebox.over" (list . .Values.service) | fromJson }}
{{- $args := list "serve" "--port" "8477" }}
{{- include "oncebox.deployment" (dict "root" . "component" "service" "own" $own "args" $args "port" 8477 "graceSeconds" 30) }}

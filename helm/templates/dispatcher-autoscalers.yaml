{{- range $name, $pool := .Values.dispatchers }}
{{- with ($pool | default dict).autoscaling }}
{{- $who := list $ (print "dispatcher-" $name) }}
{{- $others := include "oncebox.othersKinds" (list $ $pool) | fromJsonArray }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "oncebox.metadata" $who | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ empty $.Values.state | ternary "Deployment" "StatefulSet" }}
    name: {{ include "oncebox.nameOf" $who }}
  minReplicas: {{ .minReplicas | default 1 }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: oncebox_due
          {{- if or $pool.kinds $others }}
          selector:
            matchExpressions:
              - key: kind
                operator: {{ empty $others | ternary "In" "NotIn" }}
                values: {{ toJson ($pool.kinds | default $others) }}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ .duePerPod | default 1000 | int | quote }}}
{{- end }}
{{- end }}

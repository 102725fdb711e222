{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $namespace := list (dict "podSelector" dict) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "oncebox.metadata" (list $ "ingress") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "oncebox.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from: {{ toJson (.apiFrom | default $namespace) }}
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels:
              {{- include "oncebox.selectorOf" (list $ "test") | nindent 14 }}
    - ports: [{port: metrics}]
      from: {{ toJson (.metricsFrom | default $namespace) }}
{{- end }}
{{- end }}

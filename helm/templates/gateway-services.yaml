{{- range $name, $_ := .Values.gateways }}
{{- $who := list $ (print "gateway-" $name) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "oncebox.metadata" $who | nindent 2 }}
spec:
  selector:
    {{- include "oncebox.selectorOf" $who | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
{{- end }}

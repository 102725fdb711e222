apiVersion: v1
kind: Service
metadata:
  {{- include "oncebox.metadata" (list . "service") | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "oncebox.selectorOf" (list . "service") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}

apiVersion: v1
kind: Service
metadata:
  {{- include "oncebox.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # An outage is when metrics matter most.
  selector:
    {{- include "oncebox.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metricsPort }}, targetPort: metrics}

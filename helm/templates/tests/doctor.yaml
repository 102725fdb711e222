{{- $pod := dict "root" . "component" "test" "own" .Values.defaults "withRedis" true }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "oncebox.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "oncebox.pod" $pod | nindent 2 }}
  restartPolicy: Never
  initContainers:
    - name: service
      command: [python, -c, "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=10)"]
      args: ["http://{{ include "oncebox.nameOf" (list . "service") }}:{{ .Values.service.port }}/openapi.json"]
      {{- include "oncebox.container" $pod | nindent 6 }}
  containers:
    - name: doctor
      command: [oncebox]
      args: [doctor]
      {{- include "oncebox.container" $pod | nindent 6 }}

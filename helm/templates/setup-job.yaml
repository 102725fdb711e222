{{- $own := include "oncebox.over" (list . .Values.setup) | fromJson }}
{{- $pod := dict "root" . "component" "setup" "own" $own "withCatalog" (not (empty .Values.catalog)) }}
{{- $steps := list (list "migrate" "--drain") }}
{{- if .Values.catalog }}
  {{- $steps = list (list "check" "/etc/oncebox/oncebox.yaml") (list "migrate" "--drain") (compact (list "apply" "/etc/oncebox/oncebox.yaml" ($own.replace | default false | ternary "--replace" ""))) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "oncebox.metadata" (list . "setup") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  activeDeadlineSeconds: {{ int $own.deadlineSeconds }}
  template:
    metadata:
      {{- include "oncebox.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "oncebox.pod" $pod | nindent 6 }}
      restartPolicy: Never
      {{- range $field, $listed := dict "initContainers" (initial $steps) "containers" (list (last $steps)) }}
      {{ $field }}:
        {{- range $listed }}
        - name: {{ first . }}
          command: [oncebox]
          args: {{ toJson . }}
          {{- include "oncebox.container" $pod | nindent 10 }}
        {{- end }}
      {{- end }}

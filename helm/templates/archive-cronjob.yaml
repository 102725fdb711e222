{{- if .Values.archive.enabled }}
{{- $own := include "oncebox.over" (list . .Values.archive) | fromJson }}
{{- $claim := required "Set archive.existingClaim to a PersistentVolumeClaim for the archive's files." $own.existingClaim }}
{{- $pod := dict "root" . "component" "archive" "own" $own "archiveClaim" $claim }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "oncebox.metadata" (list . "archive") | nindent 2 }}
spec:
  schedule: {{ quote $own.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          {{- include "oncebox.podMetadata" $pod | nindent 10 }}
        spec:
          {{- include "oncebox.pod" $pod | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: archive
              command: [oncebox]
              args: [archive, /archive, --older-than, {{ quote $own.olderThan }}]
              {{- include "oncebox.container" $pod | nindent 14 }}
{{- end }}

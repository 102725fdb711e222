{{/* Each of these takes `root`, `component`, and `own`: the component's values over the defaults. */}}

{{- define "oncebox.podMetadata" -}}
labels:
  {{- include "oncebox.selectorOf" (list .root .component) | nindent 2 }}
  {{- with .own.podLabels }}{{ toYaml . | nindent 2 }}{{ end }}
annotations: {{ toJson .own.podAnnotations }}
{{- end }}

{{- define "oncebox.pod" -}}
# A Service named oncebox would otherwise set ONCEBOX_PORT.
enableServiceLinks: false
automountServiceAccountToken: {{ .own.automountServiceAccountToken | default false }}
{{- with .own.serviceAccountName }}
serviceAccountName: {{ . }}
{{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  {{- with .root.Values.uid }}
  runAsUser: {{ int64 . }}
  runAsGroup: {{ int64 . }}
  fsGroup: {{ int64 . }}
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
affinity: {{ toJson .own.affinity }}
volumes:
  - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
  {{- range $place, $name := .own.secretFiles }}
  - {name: secret-{{ $place }}, secret: {secretName: {{ $name }}}}
  {{- end }}
  {{- with .archiveClaim }}
  - {name: archive, persistentVolumeClaim: {claimName: {{ . }}}}
  {{- end }}
  {{- if .withCatalog }}
  - {name: catalog, configMap: {name: {{ include "oncebox.nameOf" (list .root "catalog") }}}}
  {{- end }}
{{- end }}

{{- define "oncebox.container" -}}
{{- $values := .root.Values -}}
image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{ toJson .own.resources }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if .state }}
  - {name: state, mountPath: /var/lib/oncebox}
  {{- end }}
  {{- range $place, $name := .own.secretFiles }}
  - {name: secret-{{ $place }}, mountPath: /run/secrets/{{ $name }}, readOnly: true}
  {{- end }}
  {{- if .archiveClaim }}
  - {name: archive, mountPath: /archive}
  {{- end }}
  {{- if .withCatalog }}
  - {name: catalog, mountPath: /etc/oncebox, readOnly: true}
  {{- end }}
{{- with .own.existingSecrets }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ . }}}
  {{- end }}
{{- end }}
env:
  - name: ONCEBOX_DATABASE_URL
    valueFrom:
      secretKeyRef:
        name: {{ required "Set database.existingSecret to a Secret that holds PostgreSQL's URL." $values.database.existingSecret }}
        key: {{ $values.database.key }}
  {{- if and .withRedis $values.redis.existingSecret }}
  - name: ONCEBOX_REDIS_URL
    valueFrom:
      secretKeyRef: {name: {{ $values.redis.existingSecret }}, key: {{ $values.redis.key }}}
  {{- end }}
  {{- $settings := dict "ONCEBOX_HOST" "0.0.0.0" "ONCEBOX_LEASE" $values.lease "ONCEBOX_LOG_LEVEL" $values.logLevel }}
  {{- $_ := set $settings "ONCEBOX_METRICS_PORT" (toString $values.metricsPort) }}
  {{- $_ := set $settings "ONCEBOX_STATE_DIR" (empty .state | ternary "/tmp" "/var/lib/oncebox") }}
  {{- range $name, $value := mergeOverwrite $settings .own.env }}
  - {name: {{ quote $name }}, value: {{ toJson $value }}}
  {{- end }}
{{- end }}

{{/* Also takes `args`, `graceSeconds`, the service's `port` and a pool's `state`. */}}
{{- define "oncebox.deployment" -}}
{{- $who := list .root .component -}}
apiVersion: apps/v1
kind: {{ empty .state | ternary "Deployment" "StatefulSet" }}
metadata:
  {{- include "oncebox.metadata" $who | nindent 2 }}
spec:
  {{- if not .own.autoscaling }}
  replicas: {{ hasKey .own "replicas" | ternary .own.replicas 1 }}
  {{- end }}
  {{- with .state }}
  serviceName: {{ include "oncebox.nameOf" (list $.root "metrics") }}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .size }}}}
        {{- with .storageClass }}
        storageClassName: {{ . }}
        {{- end }}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  {{- end }}
  selector:
    matchLabels:
      {{- include "oncebox.selectorOf" $who | nindent 6 }}
  template:
    metadata:
      {{- include "oncebox.podMetadata" . | nindent 6 }}
    spec:
      {{- include "oncebox.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ .graceSeconds }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "oncebox.selectorOf" $who | nindent 14 }}
      containers:
        - name: oncebox
          command: [oncebox]
          args: {{ toJson .args }}
          {{- include "oncebox.container" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ .root.Values.metricsPort }}}
            {{- with .port }}
            - {name: http, containerPort: {{ . }}}
            {{- end }}
          {{- if .port }}
          lifecycle:
            preStop:  # Until the proxies have stopped sending it requests.
              exec: {command: [sleep, "5"]}
          {{- end }}
          # /healthz never asks the database, since a restart would not mend that.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "oncebox.metadata" $who | nindent 2 }}
spec:
  maxUnavailable: 1
  # While the database is down no pod is ready, and that must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "oncebox.selectorOf" $who | nindent 6 }}
{{- end }}

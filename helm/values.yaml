# Build the image from the Dockerfile, and push it to a registry of your own.
image:
  repository: oncebox
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# An existing Secret with the URL of PostgreSQL, as the outbox's owner. Required.
database:
  existingSecret: ""
  key: url

# An existing Secret with the URL of Redis. Without one there is no relay, and dispatchers
# watch PostgreSQL themselves.
redis:
  existingSecret: ""
  key: url

# Best given as text, with `--set-file catalog=oncebox.yaml`. Helm reads a mapping as YAML 1.1,
# which sorts its keys and turns a bare `on:` into `true:`. Left empty, none is applied.
catalog:

# The user and group of every pod. On OpenShift, which assigns its own, set this to null.
uid: 10001

# Each dispatcher keeps its last commit on a volume, and so notices a database that was restored while
# none ran. On a cluster that has no volumes, set this to null, and see docs/failover.md.
state:
  size: 1Gi
  storageClass: ""  # Default: the cluster's.

lease: 30s
logLevel: info
metricsPort: 9477

# What the service, the relay, the jobs, each pool and each gateway have, unless they say otherwise.
# Their own lists of Secrets add to these.
defaults:
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}
  env: {}  # Plain variables, such as GATEWAY_URL or OTEL_EXPORTER_OTLP_ENDPOINT.
  existingSecrets: []  # Each key of each becomes a variable.
  secretFiles: []  # Each is mounted at /run/secrets/NAME, for ${file:...}.
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  serviceAccountName: ""
  automountServiceAccountToken: false  # Vault's injector and its like need the token.

service:
  replicas: 2
  type: ClusterIP
  port: 80

relay:
  replicas: 1

setup:
  deadlineSeconds: 600
  replace: false  # As `oncebox apply --replace`, for one upgrade that is meant to lose a kind or a rule.

# Runs `oncebox archive`. The claim is yours, so that the files outlive the release. See docs/archive.md.
archive:
  enabled: false
  existingClaim: ""
  olderThan: 90d
  schedule: "17 3 * * *"

# A pool with no `kinds` serves every kind that no other pool names. Drop this one with
# `default: null`. Resources are for a whole pod, so raise them with `processes`.
dispatchers:
  default:
    replicas: 2
  # payments:
  #   kinds: [charge_customer]
  #   existingSecrets: [gateway]
  #   processes: 1
  #   graceSeconds: 120  # Default: the catalog's longest timeout and two leases, and 5. Needed with `include`.
  #   autoscaling: {minReplicas: 2, maxReplicas: 10, duePerPod: 1000}

# Each stands in for one of the catalog's mcp_servers, at http://RELEASE-gateway-NAME/mcp. Its Secret
# has the credentials for that server's reads. The pool that sends its writes needs them too.
gateways: {}
  # tracker:
  #   server: tracker  # Default: this entry's name.
  #   existingSecrets: [tracker]
  #   replicas: 2
  #   repeatWindow: 10m

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Lists of NetworkPolicy peers. An empty one stands for the release's namespace.
networkPolicy:
  enabled: false
  apiFrom: []
  metricsFrom: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  runbookUrl: docs/runbook.md  # Where your people can read that page.

# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

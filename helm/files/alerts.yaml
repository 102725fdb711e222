# Every process gives the same values for what is read from the database, so each rule takes the max.
groups:
  - name: oncebox
    rules:
      - alert: OnceboxInDoubt
        expr: max by (namespace, kind) (oncebox_backlog{state="in_doubt"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} effects of {{ $labels.kind }} may or may not have happened."
          runbook_url: docs/runbook.md#doubt
      # After a failover that lost nothing, dispatchers end the hold within seconds.
      - alert: OnceboxRewound
        expr: max by (namespace) (oncebox_rewound) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database may have gone back in time, so kinds hold.
          runbook_url: docs/runbook.md#a-database-that-has-gone-back-in-time
      - alert: OnceboxBacklogStuck
        expr: |
          (
            max by (namespace, kind) (oncebox_oldest_age_seconds{state=~"proposed|ready|running"}) > 900
            or max by (namespace, kind) (oncebox_oldest_age_seconds{state="waiting"}) > 4 * 3600
          ) unless max by (namespace, kind) (oncebox_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An effect of {{ $labels.kind }} has waited {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#a-stuck-backlog
      - alert: OnceboxKeyWindowClosing
        expr: min by (namespace, kind) (oncebox_key_window_seconds) < 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Within the hour, an unknown outcome of {{ $labels.kind }} can no longer be repeated."
          runbook_url: docs/runbook.md#a-closing-key-window
      - alert: OnceboxApprovalsOld
        expr: max by (namespace, kind) (oncebox_oldest_age_seconds{state="awaiting_approval"}) > 4 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An approval of {{ $labels.kind }} has waited {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#old-approvals
      - alert: OnceboxBreakerOpen
        expr: |
          max by (namespace, kind) (oncebox_breaker_open) == 1
          unless max by (namespace, kind) (oncebox_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The provider of {{ $labels.kind }} is failing, so only probes are sent."
          runbook_url: docs/runbook.md#an-open-breaker
      # A provider that turns calls away, as it does a revoked token, opens no breaker.
      - alert: OnceboxCallsFailing
        expr: |
          max by (namespace, kind) (oncebox_failing) > 0
          unless max by (namespace, kind) (oncebox_paused + oncebox_breaker_open) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} effects of {{ $labels.kind }} cannot get through to the provider."
          runbook_url: docs/runbook.md#calls-that-do-not-get-through
      - alert: OnceboxBehindAFailure
        expr: max by (namespace, kind) (oncebox_stuck) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} effects of {{ $labels.kind }} wait for one that failed or was stopped."
          runbook_url: docs/runbook.md#behind-a-failure
      - alert: OnceboxReportFlagged
        expr: max by (namespace, kind) (oncebox_flagged_reports) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} reports on {{ $labels.kind }} contradict an effect, or do not single one out."
          runbook_url: docs/runbook.md#a-flagged-report
      # A provider counts as failing once it fails for several tenants, and for more than it serves.
      - alert: OnceboxProviderFailing
        expr: |
          max by (namespace, kind) (oncebox_tenants{condition="failing"}) > 1
          and max by (namespace, kind) (oncebox_tenants{condition="failing"})
            > max by (namespace, kind) (oncebox_tenants{condition="succeeding"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The provider of {{ $labels.kind }} is failing for {{ $value }} tenants."
          runbook_url: docs/runbook.md#a-failing-provider
      - alert: OnceboxTenantFailing
        expr: |
          max by (namespace, kind) (oncebox_tenants{condition=~"failing|held"}) > 0
          unless on (namespace, kind) ALERTS{alertname="OnceboxProviderFailing"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} tenants of {{ $labels.kind }} are failing or held. `oncebox tenants` names them."
          runbook_url: docs/runbook.md#a-failing-tenant
      - alert: OnceboxNoDispatcher
        expr: max by (namespace, kind) (oncebox_dispatchers) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No live dispatcher serves {{ $labels.kind }}."
          runbook_url: docs/runbook.md#no-live-dispatcher
      - alert: OnceboxSecretMissing
        expr: max by (namespace, kind) (oncebox_secret_missing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A dispatcher lacks a secret that {{ $labels.kind }} needs, and holds its effects."
          runbook_url: docs/runbook.md#a-missing-secret
      - alert: OnceboxBlind
        expr: max by (namespace) (oncebox_database_up) == 0 or absent(oncebox_database_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No process can be scraped or read the outbox, so no other alert can fire.
          runbook_url: docs/runbook.md#no-metrics
      - alert: OnceboxPossibleDuplicate
        expr: max by (namespace, kind) (oncebox_needs_a_person{cause="duplicate"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "An effect of {{ $labels.kind }} was reported sent after it was declared not sent."
          runbook_url: docs/runbook.md#a-possible-duplicate
      # These are the causes that have no alert of their own.
      - alert: OnceboxNeedsAPerson
        expr: max by (namespace, kind, cause) (oncebox_needs_a_person{cause=~"failed|held|orphaned|unclaimed|paused|removed"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} effects of {{ $labels.kind }} need a person. `oncebox list --need {{ $labels.cause }}` names them."
          runbook_url: docs/runbook.md#what-else-needs-a-person

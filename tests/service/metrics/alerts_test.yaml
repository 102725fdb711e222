rule_files: [../../../helm/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: Doubt fires once for all processes, and not while a lookup settles it quickly
    interval: 1m
    input_series:
      - {series: 'oncebox_backlog{kind="mail",state="in_doubt",pod="a"}', values: 2x20}
      - {series: 'oncebox_backlog{kind="mail",state="in_doubt",pod="b"}', values: 2x20}
      - {series: 'oncebox_backlog{kind="sms",state="in_doubt"}', values: 0x6 1 1 0x12}
      - {series: 'oncebox_backlog{kind="sms",state="ready"}', values: 9x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxInDoubt", severity="critical", kind="mail"}', value: 1}]
  - name: An old effect is stuck, unless its kind is paused or it has waited only a while for another
    interval: 1m
    input_series:
      - {series: 'oncebox_oldest_age_seconds{kind="charge",state="ready"}', values: 800+60x20}
      - {series: 'oncebox_oldest_age_seconds{kind="mail",state="ready"}', values: 800+60x20}
      - {series: 'oncebox_paused{kind="mail"}', values: 1x20}
      - {series: 'oncebox_paused{kind="charge"}', values: 0x20}
      - {series: 'oncebox_oldest_age_seconds{kind="sms",state="waiting"}', values: 800+60x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxBacklogStuck", severity="warning", kind="charge"}', value: 1}]
  - name: One failing tenant is told from a failing provider
    interval: 1m
    input_series:
      - {series: 'oncebox_tenants{kind="reply",condition="failing"}', values: 2x20}
      - {series: 'oncebox_tenants{kind="reply",condition="succeeding"}', values: 40x20}
      - {series: 'oncebox_tenants{kind="refund",condition="failing"}', values: 40x20}
      - {series: 'oncebox_tenants{kind="refund",condition="succeeding"}', values: 2x20}
      - {series: 'oncebox_tenants{kind="mail",condition="failing"}', values: 0x20}
      - {series: 'oncebox_tenants{kind="mail",condition="paused"}', values: 3x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="OnceboxTenantFailing", severity="warning", kind="reply"}', value: 1}
          - {labels: '{alertname="OnceboxProviderFailing", severity="critical", kind="refund"}', value: 1}
  - name: An effect that is held for hours is stuck
    interval: 1m
    input_series:
      - {series: 'oncebox_oldest_age_seconds{kind="sms",state="waiting"}', values: 15000+60x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxBacklogStuck", severity="warning", kind="sms"}', value: 1}]
  - name: A key window closes
    interval: 1m
    input_series:
      - {series: 'oncebox_key_window_seconds{kind="charge"}', values: 3700-60x20}
      - {series: 'oncebox_key_window_seconds{kind="refund"}', values: 80000-60x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxKeyWindowClosing", severity="critical", kind="charge"}', value: 1}]
  - name: Approvals grow old
    interval: 1m
    input_series:
      - {series: 'oncebox_oldest_age_seconds{kind="order",state="awaiting_approval"}', values: 14400+60x20}
      - {series: 'oncebox_oldest_age_seconds{kind="refund",state="awaiting_approval"}', values: 1000+60x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxApprovalsOld", severity="warning", kind="order"}', value: 1}]
  - name: A breaker stays open
    interval: 1m
    input_series:
      - {series: 'oncebox_breaker_open{kind="charge"}', values: 1x20}
      - {series: 'oncebox_breaker_open{kind="sms"}', values: 1x20}
      - {series: 'oncebox_paused{kind="sms"}', values: 1x20}
      - {series: 'oncebox_breaker_open{kind="mail"}', values: 0x8 1x12}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxBreakerOpen", severity="warning", kind="charge"}', value: 1}]
  - name: A kind has no dispatcher
    interval: 1m
    input_series:
      - {series: 'oncebox_dispatchers{kind="charge"}', values: 1 1 0x18}
      - {series: 'oncebox_dispatchers{kind="mail"}', values: 2x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxNoDispatcher", severity="critical", kind="charge"}', value: 1}]
  - name: A failure has waited an hour
    interval: 1m
    input_series:
      - {series: 'oncebox_needs_a_person{kind="mail",cause="failed"}', values: 1x70}
      - {series: 'oncebox_database_up', values: 1x70}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{alertname="OnceboxNeedsAPerson", severity="warning", kind="mail"}', value: 1}]
  - name: A possible duplicate has not been dismissed
    interval: 1m
    input_series:
      - {series: 'oncebox_needs_a_person{kind="mail",cause="duplicate"}', values: 1x20}
      - {series: 'oncebox_possible_duplicates_total{kind="sms"}', values: 3x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxPossibleDuplicate", severity="critical", kind="mail"}', value: 1}]
  - name: No process can read the database
    interval: 1m
    input_series:
      - {series: 'oncebox_database_up{pod="a"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxBlind", severity="critical"}', value: 1}]
  - name: No process is scraped
    interval: 1m
    input_series:
      - {series: 'up', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxBlind", severity="critical"}', value: 1}]
  - name: A secret is missing
    interval: 1m
    input_series:
      - {series: 'oncebox_secret_missing{kind="charge"}', values: 1x20}
      - {series: 'oncebox_secret_missing{kind="mail"}', values: 0x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxSecretMissing", severity="warning", kind="charge"}', value: 1}]
  - name: Calls are turned away, effects are stuck and a report is flagged, while accepted ones raise nothing
    interval: 1m
    input_series:
      - {series: 'oncebox_failing{kind="charge"}', values: 280x20}
      - {series: 'oncebox_failing{kind="sms"}', values: 280x20}
      - {series: 'oncebox_paused{kind="sms"}', values: 1x20}
      - {series: 'oncebox_breaker_open{kind="sms"}', values: 0x20}
      - {series: 'oncebox_stuck{kind="mail"}', values: 1x20}
      - {series: 'oncebox_flagged_reports{kind="refund"}', values: 0x15 1x5}
      - {series: 'oncebox_backlog{kind="payout",state="accepted"}', values: 900x20}
      - {series: 'oncebox_oldest_age_seconds{kind="payout",state="accepted"}', values: 200000+60x20}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="OnceboxCallsFailing", severity="warning", kind="charge"}', value: 1}
          - {labels: '{alertname="OnceboxBehindAFailure", severity="warning", kind="mail"}', value: 1}
          - {labels: '{alertname="OnceboxReportFlagged", severity="warning", kind="refund"}', value: 1}
  - name: The database has gone back in time
    interval: 1m
    input_series:
      - {series: 'oncebox_rewound', values: 0x5 1x15}
      - {series: 'oncebox_database_up', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, severity, kind) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="OnceboxRewound", severity="critical"}', value: 1}]

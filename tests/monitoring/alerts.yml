# `promtool test rules` runs these: each alert fires on its trouble, and none fires on a sound service.
rule_files: [../../monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a sound service
    interval: 1m
    input_series:
      - series: 'tower_quota_decisions_total{job="api",limit="hourly",outcome="admitted"}'
        values: 0+6000x120
      - series: 'tower_quota_decisions_total{job="api",limit="hourly",outcome="denied"}'
        values: 0+120x120
      - series: 'tower_quota_fallbacks_total{job="api",limit="hourly"}'
        values: 5x120
      - series: 'tower_quota_lost_settlements_total{job="api"}'
        values: 1x120
    promql_expr_test:
      - expr: ALERTS
        eval_time: 100m
        exp_samples: []

  - name: a service in trouble
    interval: 1m
    input_series:
      - series: 'tower_quota_decisions_total{job="api",limit="hourly",outcome="admitted"}'
        values: 0+600x120
      - series: 'tower_quota_decisions_total{job="api",limit="hourly",outcome="denied"}'
        values: 0+600x120
      - series: 'tower_quota_decisions_total{job="api",limit="login",outcome="admitted"}'
        values: 0+600x80 48000x40
      - series: 'tower_quota_decisions_total{job="api",limit="payouts",outcome="unavailable"}'
        values: 0+6x120
      - series: 'tower_quota_decisions_total{job="api",limit="trial",outcome="would_deny"}'
        values: 0+1x1600
      - series: 'tower_quota_fallbacks_total{job="api",limit="hourly"}'
        values: 0+600x120
      - series: 'tower_quota_shed_total{job="api"}'
        values: 0+6x120
      - series: 'tower_quota_evictions_total{job="api"}'
        values: 0+6x120
      - series: 'tower_quota_lost_settlements_total{job="api"}'
        values: _x95 1x25
    alert_rule_test:
      - alertname: QuotaRefusalsHigh
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, limit: hourly, severity: warning }
            exp_annotations:
              summary: "hourly refuses over a fifth of its requests. See its top keys."
      - alertname: QuotaLimitSilent
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, limit: login, severity: warning }
            exp_annotations:
              summary: "login was busy, and has decided nothing for 15 minutes. It may be off."
      - alertname: QuotaShadowLeftOn
        eval_time: 25h
        exp_alerts:
          - exp_labels: { job: api, limit: trial, severity: info }
            exp_annotations:
              summary: "trial has let requests over its quota pass for a day, as a shadow."
      - alertname: QuotaOnFallback
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, severity: warning }
            exp_annotations:
              summary: "The failure policy decides in the backend's place, so limits are not exact."
      - alertname: QuotaUnavailable
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, limit: payouts, severity: critical }
            exp_annotations:
              summary: "payouts answers 503, because the backend fails."
      - alertname: QuotaBackendOverloaded
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, severity: warning }
            exp_annotations:
              summary: "The backend has no time for some requests."
      - alertname: QuotaSettlementsLost
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, severity: warning }
            exp_annotations:
              summary: "Refunds or late charges were lost, so some customers' counts are wrong."
      - alertname: QuotaCountersEvicted
        eval_time: 100m
        exp_alerts:
          - exp_labels: { job: api, severity: warning }
            exp_annotations:
              summary: "The table in memory is full, and forgets live counters. Raise max_keys."

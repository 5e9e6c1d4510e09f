# Prometheus alert rules for the metrics of tower-quota. docs/runbook.md says what to do about each.
# The thresholds are places to start. `job` tells services apart.
groups:
  - name: tower-quota
    rules:
      - alert: QuotaRefusalsHigh
        expr: |
          sum by (job, limit) (rate(tower_quota_decisions_total{outcome="denied"}[5m]))
            / sum by (job, limit) (rate(tower_quota_decisions_total[5m])) > 0.2
          and sum by (job, limit) (rate(tower_quota_decisions_total{outcome="denied"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.limit }} refuses over a fifth of its requests. See its top keys."

      # A limit that is off, or whose rule no longer matches, reports nothing, and so trips no other alert.
      - alert: QuotaLimitSilent
        expr: |
          sum by (job, limit) (rate(tower_quota_decisions_total[1h] offset 15m)) > 1
          unless sum by (job, limit) (rate(tower_quota_decisions_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.limit }} was busy, and has decided nothing for 15 minutes. It may be off."

      - alert: QuotaShadowLeftOn
        expr: sum by (job, limit) (rate(tower_quota_decisions_total{outcome="would_deny"}[1h])) > 0
        for: 1d
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.limit }} has let requests over its quota pass for a day, as a shadow."

      - alert: QuotaOnFallback
        expr: |
          sum by (job) (rate(tower_quota_fallbacks_total[5m]))
            / sum by (job) (rate(tower_quota_decisions_total[5m])) > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The failure policy decides in the backend's place, so limits are not exact."

      - alert: QuotaUnavailable
        expr: sum by (job, limit) (rate(tower_quota_decisions_total{outcome="unavailable"}[5m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.limit }} answers 503, because the backend fails."

      - alert: QuotaBackendOverloaded
        expr: sum by (job) (rate(tower_quota_shed_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The backend has no time for some requests."

      # The series begins with the first loss, which `increase` alone would miss.
      - alert: QuotaSettlementsLost
        expr: |
          sum by (job) (
            increase(tower_quota_lost_settlements_total[15m]) > 0
            or (tower_quota_lost_settlements_total > 0 unless tower_quota_lost_settlements_total offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: "Refunds or late charges were lost, so some customers' counts are wrong."

      - alert: QuotaCountersEvicted
        expr: sum by (job) (rate(tower_quota_evictions_total[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The table in memory is full, and forgets live counters. Raise max_keys."

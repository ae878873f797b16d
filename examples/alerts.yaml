# Prometheus alert rules for kvroute. List this file under `rule_files`, and set the latency limits
# to your own targets. `promtool test rules alerts_test.yaml` tests them.
groups:
  - name: kvroute
    rules:
      - alert: KvrouteModelDown
        expr: max by (model) (kvroute_model_workers_up) == 0 and on (model) sum by (model) (rate(kvroute_model_requests_total{model!="other"}[5m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is up for {{ $labels.model }}, which has traffic. GET /workers says why.

      - alert: KvrouteRequestsFailing
        expr: >
          sum by (model) (rate(kvroute_model_requests_total{status=~"5.."}[5m])
            or rate(kvroute_model_requests_total{result="engine_error"}[5m]))
          / sum by (model) (rate(kvroute_model_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} fail. GET /decisions lists them.

      - alert: KvrouteSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(kvroute_model_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One stream in twenty for {{ $labels.model }} waits over 10 s for its first token.

      - alert: KvrouteQueueStanding
        expr: sum by (model) (min_over_time(kvroute_model_queued_requests[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue for {{ $labels.model }} never empties. Add workers, or shed load.

      - alert: KvrouteWorkerUnhealthy
        expr: max by (worker) (kvroute_worker_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has been down or draining for 15 minutes."

      - alert: KvrouteEventsDisconnected
        expr: kvroute_worker_connected == 0 and kvroute_worker_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} takes requests, but its cache events do not arrive."

      - alert: KvrouteOverPredicting
        expr: max by (worker) (kvroute_proxy_overpredicting) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has fewer cache hits than were predicted. GET /workers says what to check."

      - alert: KvroutePolicyFailing
        expr: sum by (instance, hook) (rate(kvroute_policy_errors_total[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policy's {{ $labels.hook }} hook keeps failing. GET /policy has the error.

      - alert: KvrouteReloadFailed
        expr: max by (instance, subject) (kvroute_reload_failed) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An edit of the {{ $labels.subject }} was refused, so the old version still runs.

      - alert: KvrouteIndexFull
        expr: increase(kvroute_index_shed_blocks_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The index is leaving blocks out. Raise --index-mb.

      - alert: KvrouteLinesDropped
        expr: increase(kvroute_output_dropped_lines_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.output }} is losing lines. Check its reader or its disk.

# For `promtool test rules`. Each test has series that fire its alert, and near misses that must not.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvroute_model_workers_up{model="a"}', values: 0x30}
      - {series: 'kvroute_model_requests_total{model="a",status="503"}', values: 0+9x30}
      - {series: 'kvroute_model_workers_up{model="retired"}', values: 0x30}
      - {series: 'kvroute_model_requests_total{model="retired",status="200"}', values: 7x30}
      - {series: 'kvroute_model_workers_up{model="other"}', values: 0x30}
      - {series: 'kvroute_model_requests_total{model="other",status="404"}', values: 0+9x30}
    alert_rule_test:
      - alertname: KvrouteModelDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: No worker is up for a, which has traffic. GET /workers says why.

  - interval: 1m
    input_series:
      - {series: 'kvroute_model_requests_total{model="a",status="200",result="ok"}', values: 0+94x30}
      - {series: 'kvroute_model_requests_total{model="a",status="200",result="engine_error"}', values: 0+3x30}
      - {series: 'kvroute_model_requests_total{model="a",status="503",result="refused"}', values: 0+3x30}
      - {series: 'kvroute_model_requests_total{model="b",status="200",result="ok"}', values: 0+50x30}
      - {series: 'kvroute_model_requests_total{model="b",status="429",result="refused"}', values: 0+47x30}
      - {series: 'kvroute_model_requests_total{model="b",status="502",result="engine_error"}', values: 0+3x30}
    alert_rule_test:
      - alertname: KvrouteRequestsFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: Over 5% of requests for a fail. GET /decisions lists them.

  - interval: 1m
    input_series:
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="a",le="10"}', values: 0+90x30}
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="a",le="20"}', values: 0+100x30}
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="a",le="+Inf"}', values: 0+100x30}
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="b",le="10"}', values: 0+99x30}
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="b",le="20"}', values: 0+100x30}
      - {series: 'kvroute_model_time_to_first_token_seconds_bucket{model="b",le="+Inf"}', values: 0+100x30}
    alert_rule_test:
      - alertname: KvrouteSlowFirstToken
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: One stream in twenty for a waits over 10 s for its first token.

  - interval: 1m
    input_series:
      - {series: 'kvroute_model_queued_requests{model="a"}', values: 4x30}
      - {series: 'kvroute_model_queued_requests{model="bursty"}', values: 90x14 0 90x14}
    alert_rule_test:
      - alertname: KvrouteQueueStanding
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: The queue for a never empties. Add workers, or shed load.

  - interval: 1m
    input_series:
      - {series: 'kvroute_worker_up{worker="a"}', values: 0x30}
      - {series: 'kvroute_worker_up{worker="restarting"}', values: 1x20 0x9}
    alert_rule_test:
      - alertname: KvrouteWorkerUnhealthy
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: a has been down or draining for 15 minutes.

  - interval: 1m
    input_series:
      - {series: 'kvroute_worker_connected{worker="a"}', values: 0x30}
      - {series: 'kvroute_worker_up{worker="a"}', values: 1x30}
      - {series: 'kvroute_worker_connected{worker="down"}', values: 0x30}
      - {series: 'kvroute_worker_up{worker="down"}', values: 0x30}
    alert_rule_test:
      - alertname: KvrouteEventsDisconnected
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: a takes requests, but its cache events do not arrive.

  - interval: 1m
    input_series:
      - {series: 'kvroute_proxy_overpredicting{worker="a"}', values: 1x30}
      - {series: 'kvroute_proxy_overpredicting{worker="b"}', values: 0x30}
    alert_rule_test:
      - alertname: KvrouteOverPredicting
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, worker: a}
            exp_annotations:
              summary: a has fewer cache hits than were predicted. GET /workers says what to check.

  - interval: 1m
    input_series:
      - {series: 'kvroute_policy_errors_total{instance="r",hook="score"}', values: 0+1x30}
      - {series: 'kvroute_policy_errors_total{instance="r",hook="pick"}', values: 5x30}
    alert_rule_test:
      - alertname: KvroutePolicyFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: r, hook: score}
            exp_annotations:
              summary: The policy's score hook keeps failing. GET /policy has the error.

  - interval: 1m
    input_series:
      - {series: 'kvroute_reload_failed{instance="r",subject="keys"}', values: 1x30}
      - {series: 'kvroute_reload_failed{instance="r",subject="policy"}', values: 0x30}
    alert_rule_test:
      - alertname: KvrouteReloadFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: r, subject: keys}
            exp_annotations:
              summary: An edit of the keys was refused, so the old version still runs.

  - interval: 1m
    input_series:
      - {series: 'kvroute_index_shed_blocks_total{instance="r"}', values: 0+5x30}
      - {series: 'kvroute_index_shed_blocks_total{instance="s"}', values: 5x30}
    alert_rule_test:
      - alertname: KvrouteIndexFull
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: r}
            exp_annotations:
              summary: The index is leaving blocks out. Raise --index-mb.

  - interval: 1m
    input_series:
      - {series: 'kvroute_output_dropped_lines_total{output="access_log"}', values: 0+5x30}
      - {series: 'kvroute_output_dropped_lines_total{output="trace"}', values: 5x30}
    alert_rule_test:
      - alertname: KvrouteLinesDropped
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, output: access_log}
            exp_annotations:
              summary: The access_log is losing lines. Check its reader or its disk.

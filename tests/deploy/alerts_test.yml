# For `promtool test rules`. Each alert has a series that fires it, and one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="dead"}', values: 1 1 0x10}
      - {series: 'kvkeeper_info{job="pods", instance="dead"}', values: 1 1 stale}
      - {series: 'up{job="pods", instance="not-kvkeeper"}', values: 1 1 0x10}
    alert_rule_test:
      - {alertname: KvkeeperDown, eval_time: 2m}
      - alertname: KvkeeperDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: pods, instance: dead}
            exp_annotations: {summary: dead does not answer. Its engine cannot run.}

  - interval: 1m
    input_series:
      - {series: 'kvkeeper_stalled{cache="stuck"}', values: 0 1 1 1}
      - {series: 'kvkeeper_stalled{cache="recovered"}', values: 0 1 0 1}
    alert_rule_test:
      - alertname: KvkeeperStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, cache: stuck}
            exp_annotations:
              summary: Steps of cache stuck have no worker. `kvkeeper status` says why.

  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{instance="new"}', values: 1 1 90x20}
      - {series: 'kvkeeper_info{instance="new"}', values: 1x22}
      - {series: 'process_start_time_seconds{instance="not-kvkeeper"}', values: 1 1 90x20}
    alert_rule_test:
      - {alertname: KvkeeperRestarted, eval_time: 20m}
      - alertname: KvkeeperRestarted
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: new}
            exp_annotations: {summary: new has restarted and lost its caches. Read its last log.}

  - interval: 1m
    input_series:
      - {series: 'kvkeeper_recoveries_total{cache="loop", cause="worker_failed"}', values: 0x5 2x10}
      - {series: 'kvkeeper_recoveries_total{cache="loop", cause="worker_hung"}', values: 0x5 2x10}
      - {series: 'kvkeeper_recoveries_total{cache="once", cause="worker_failed"}', values: 0x5 1x10}
    alert_rule_test:
      - alertname: KvkeeperRecoveringOften
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, cache: loop}
            exp_annotations:
              summary: The engine of cache loop keeps failing. Read the worker's log.

  - interval: 1m
    input_series:
      - {series: 'kvkeeper_refused_steps_total{cache="c", reason="invalid_argument"}', values: 0 1}
      - {series: 'kvkeeper_refused_steps_total{cache="c", reason="aborted"}', values: 0 9}
    alert_rule_test:
      - alertname: KvkeeperRefusingSteps
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, cache: c, reason: invalid_argument}
            exp_annotations:
              summary: Cache c refuses steps. The scheduler's error names the field.

  - interval: 1m
    input_series:
      - {series: 'kvkeeper_blocks{cache="full"}', values: 100x16}
      - {series: 'kvkeeper_blocks_in_use{cache="full"}', values: 97x16}
      - {series: 'kvkeeper_blocks{cache="burst"}', values: 100x16}
      - {series: 'kvkeeper_blocks_in_use{cache="burst"}', values: 50x8 100x8}
    alert_rule_test:
      - alertname: KvkeeperBlocksNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, cache: full}
            exp_annotations: {summary: Cache full has no room for prefixes. Add memory or replicas.}

  - interval: 1m
    input_series:
      - {series: 'kvkeeper_denials_total{instance="a", reason="token"}', values: 0+5x12}
      - {series: 'kvkeeper_denials_total{instance="a", reason="user"}', values: 0 1x11}
    alert_rule_test:
      - alertname: KvkeeperDenyingPeers
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: token}
            exp_annotations: {summary: Peers keep failing the token check of a.}

# kvkeeper_info tells kvkeeper's targets from others, so the rules work under any job name.
groups:
  - name: kvkeeper
    rules:
      - alert: KvkeeperDown
        expr: up == 0 and on (job, instance) last_over_time(kvkeeper_info[1d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its engine cannot run."

      - alert: KvkeeperStalled
        expr: kvkeeper_stalled == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Steps of cache {{ $labels.cache }} have no worker. `kvkeeper status` says why."

      - alert: KvkeeperRestarted
        expr: changes(process_start_time_seconds[15m]) > 0 and on (job, instance) kvkeeper_info
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted and lost its caches. Read its last log."

      - alert: KvkeeperRecoveringOften
        expr: sum without (cause) (increase(kvkeeper_recoveries_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The engine of cache {{ $labels.cache }} keeps failing. Read the worker's log."

      # A step is aborted because of another failure, which has its own alert.
      - alert: KvkeeperRefusingSteps
        expr: increase(kvkeeper_refused_steps_total{reason!="aborted"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Cache {{ $labels.cache }} refuses steps. The scheduler's error names the field."

      - alert: KvkeeperBlocksNearlyFull
        expr: kvkeeper_blocks_in_use / kvkeeper_blocks > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Cache {{ $labels.cache }} has no room for prefixes. Add memory or replicas."

      - alert: KvkeeperDenyingPeers
        expr: rate(kvkeeper_denials_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Peers keep failing the {{ $labels.reason }} check of {{ $labels.instance }}."

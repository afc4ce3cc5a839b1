# Each rule is a measure and then a threshold. `namespace` keeps clusters apart, and may be absent.
groups:
  - name: weft-service
    rules:
      - alert: WeftModelUnreachable
        expr: min by (namespace, gen_ai_request_model) (weft_router_workers) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A router reaches no worker for {{ $labels.gen_ai_request_model }}. See `weft status` and its log."
      - alert: WeftServerErrors
        expr: |
          sum by (namespace, gen_ai_request_model)
            (rate(gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", error_type=~"internal|unavailable"}[5m]))
          / sum by (namespace, gen_ai_request_model)
            (rate(gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.gen_ai_request_model }} fail."
      - alert: WeftOverloaded
        expr: |
          sum by (namespace, gen_ai_request_model)
            (rate(gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", error_type="resource_exhausted"}[5m]))
          / sum by (namespace, gen_ai_request_model)
            (rate(gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.gen_ai_request_model }} get 429. Add replicas."
      - alert: WeftSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, gen_ai_request_model, le)
            (rate(gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft"}[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 for {{ $labels.gen_ai_request_model }} waits over 10 seconds for its first token."

  - name: weft-workers
    rules:
      - alert: WeftCacheTooSmall
        expr: sum by (namespace, weft_worker_id) (rate(weft_worker_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.weft_worker_id }} keeps preempting. Raise --kv-cache or lower --max-sequences."
      # One crash does not last this long, however many streams it moves.
      - alert: WeftLosingWorkers
        expr: sum by (namespace, gen_ai_request_model) (rate(weft_router_failovers_total{weft_failover_reason="lost"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.gen_ai_request_model }} keep losing their workers."
      - alert: WeftModelLoadFailing
        expr: max by (namespace) (weft_controller_workers{weft_state="failed"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker cannot load its model. `weft status` gives the reason."

  - name: weft-control
    rules:
      - alert: WeftReplicasMissing
        expr: |
          max by (namespace, gen_ai_request_model) (weft_controller_replicas{weft_state="wanted"})
          - max by (namespace, gen_ai_request_model) (weft_controller_replicas{weft_state="ready"})
          > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} lacks {{ $value }} of its replicas. `weft status` gives the reason."
      # When every controller is gone, any other role supplies the zero.
      - alert: WeftNoLeader
        expr: (max by (namespace) (weft_controller_leader) or 0 * max by (namespace) (weft_store_connected)) < 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "No controller leads, so no model is placed or replaced."
      - alert: WeftEtcdUnreachable
        expr: min by (namespace, instance) (weft_store_connected) < 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, and goes on from its last view."
      - alert: WeftUnreadableRecords
        expr: max by (namespace) (weft_controller_unreadable_records) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "etcd has a record that the controller cannot read, so it places nothing. `weft status` names the key."

# promtool test rules alerts_test.yaml
# Beside each series that should fire is a near one that should not. Series have a sample a minute.
rule_files: [alerts.yaml]
tests:
  - name: a model that one router cannot reach, and one that is away only briefly
    interval: 1m
    input_series:
      - {series: 'weft_router_workers{instance="a", gen_ai_request_model="cut"}', values: 2x10}
      - {series: 'weft_router_workers{instance="b", gen_ai_request_model="cut"}', values: 0x10}
      - {series: 'weft_router_workers{instance="a", gen_ai_request_model="loading"}', values: 1x6 0x3}
    alert_rule_test:
      - alertname: WeftModelUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: cut}
            exp_annotations: {summary: "A router reaches no worker for cut. See `weft status` and its log."}

  - name: only the server's own failures are errors, and only 429s are overload
    interval: 1m
    input_series:
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="failing"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="failing", error_type="internal"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="busy", error_type="cancelled"}', values: 0+40x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="busy", error_type="invalid_argument"}', values: 0+39x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="busy", error_type="unavailable"}', values: 0+1x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="weft", gen_ai_request_model="busy", error_type="resource_exhausted"}', values: 0+20x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_provider_name="other", gen_ai_request_model="theirs", error_type="internal"}', values: 0+10x20}
    alert_rule_test:
      - alertname: WeftServerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: failing}
            exp_annotations: {summary: "10% of the requests for failing fail."}
      - alertname: WeftOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: busy}
            exp_annotations: {summary: "20% of the requests for busy get 429. Add replicas."}

  - name: one slow request in 10, and one in 100
    interval: 1m
    input_series:
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="slow", le="10"}', values: 0+90x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="slow", le="25"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="fast", le="10"}', values: 0+99x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="fast", le="25"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_provider_name="weft", gen_ai_request_model="fast", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: WeftSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: slow}
            exp_annotations: {summary: "One request in 20 for slow waits over 10 seconds for its first token."}

  - name: steady preemption, and the odd one
    interval: 1m
    input_series:
      - {series: 'weft_worker_preemptions_total{weft_worker_id="small"}', values: 0+30x20}
      - {series: 'weft_worker_preemptions_total{weft_worker_id="roomy"}', values: 0+1x20}
    alert_rule_test:
      - alertname: WeftCacheTooSmall
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, weft_worker_id: small}
            exp_annotations: {summary: "small keeps preempting. Raise --kv-cache or lower --max-sequences."}

  - name: repeated crashes, one crash, and a rollout
    interval: 1m
    input_series:
      - {series: 'weft_router_failovers_total{gen_ai_request_model="crashing", weft_failover_reason="lost"}', values: 0 4x6 8x6 12x6}
      - {series: 'weft_router_failovers_total{gen_ai_request_model="steady", weft_failover_reason="lost"}', values: 0x2 200x18}
      - {series: 'weft_router_failovers_total{gen_ai_request_model="steady", weft_failover_reason="drained"}', values: 0+50x20}
    alert_rule_test:
      - alertname: WeftLosingWorkers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: crashing}
            exp_annotations: {summary: "Streams of crashing keep losing their workers."}

  - name: a load that fails leaves a replica missing, and two controllers do not count it twice
    interval: 1m
    input_series:
      - {series: 'weft_controller_workers{instance="a", weft_state="failed"}', values: 0x4 1x15}
      - {series: 'weft_controller_workers{instance="a", weft_state="ready"}', values: 4x20}
      - {series: 'weft_controller_replicas{instance="a", gen_ai_request_model="short", weft_state="wanted"}', values: 3x20}
      - {series: 'weft_controller_replicas{instance="b", gen_ai_request_model="short", weft_state="wanted"}', values: 3x20}
      - {series: 'weft_controller_replicas{instance="a", gen_ai_request_model="short", weft_state="ready"}', values: 2x20}
      - {series: 'weft_controller_replicas{instance="b", gen_ai_request_model="short", weft_state="ready"}', values: 2x20}
      - {series: 'weft_controller_replicas{instance="a", gen_ai_request_model="whole", weft_state="wanted"}', values: 2x20}
      - {series: 'weft_controller_replicas{instance="a", gen_ai_request_model="whole", weft_state="ready"}', values: 0x9 2x10}
    alert_rule_test:
      - {alertname: WeftModelLoadFailing, eval_time: 8m, exp_alerts: []}
      - alertname: WeftModelLoadFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A worker cannot load its model. `weft status` gives the reason."}
      - alertname: WeftReplicasMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: short}
            exp_annotations: {summary: "short lacks 1 of its replicas. `weft status` gives the reason."}

  - name: a cluster with a leader, one with only a follower, and one with no controller
    interval: 1m
    input_series:
      - {series: 'weft_controller_leader{namespace="led", instance="a"}', values: 0x10}
      - {series: 'weft_controller_leader{namespace="led", instance="b"}', values: 1x10}
      - {series: 'weft_store_connected{namespace="led", instance="a"}', values: 1x10}
      - {series: 'weft_controller_unreadable_records{namespace="led"}', values: 0x10}
      - {series: 'weft_controller_leader{namespace="unled", instance="c"}', values: 0x10}
      - {series: 'weft_store_connected{namespace="unled", instance="c"}', values: 0x10}
      - {series: 'weft_controller_unreadable_records{namespace="unled"}', values: 1x10}
      - {series: 'weft_store_connected{namespace="empty", instance="router"}', values: 1x10}
    alert_rule_test:
      - alertname: WeftNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: unled}
            exp_annotations: &no_leader {summary: "No controller leads, so no model is placed or replaced."}
          - exp_labels: {severity: warning, namespace: empty}
            exp_annotations: *no_leader
      - alertname: WeftEtcdUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: unled, instance: c}
            exp_annotations: {summary: "c cannot reach etcd, and goes on from its last view."}
      - alertname: WeftUnreadableRecords
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: unled}
            exp_annotations:
              summary: "etcd has a record that the controller cannot read, so it places nothing. `weft status` names the key."

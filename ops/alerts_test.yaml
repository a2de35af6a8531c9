# promtool test rules alerts_test.yaml
# Each alert has half an hour that is fine, and one in which it fires.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series: [{series: 'kqbatch_healthy{messaging_consumer_group_name="g",instance="a"}', values: 1x27 0x2}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchUnhealthy}]
  - interval: 1m
    input_series: [{series: 'kqbatch_healthy{messaging_consumer_group_name="g",instance="a"}', values: 0x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchUnhealthy
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", instance: "a", severity: "critical"}
            exp_annotations: {summary: "A consumer of g is unhealthy. Its /healthz says why."}

  - interval: 1m
    input_series: [{series: 'kqbatch_healthy{messaging_consumer_group_name="g",instance="a"}', values: 1x30}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchGone}]
  - interval: 1m
    input_series: [{series: 'kqbatch_healthy{messaging_consumer_group_name="g",instance="a"}', values: 1x5 stale}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchGone
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "critical"}
            exp_annotations: {summary: "No process of g reports."}

  - interval: 1m
    input_series: [{series: 'kqbatch_partition_held_seconds{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3",kqbatch_reason="retrying"}', values: 3x30}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchPartitionHeld}]
  - interval: 1m
    input_series: [{series: 'kqbatch_partition_held_seconds{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3",kqbatch_reason="retrying"}', values: 1+60x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchPartitionHeld
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", messaging_destination_name: "t", messaging_destination_partition_id: "3", severity: "critical"}
            exp_annotations: {summary: "g cannot commit t/3. Its page has the reason."}

  - interval: 1m
    input_series: [{series: 'kqbatch_partition_lag_time_seconds{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3"}', values: 300x30}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchFallingBehind}]
  - interval: 1m
    input_series: [{series: 'kqbatch_partition_lag_time_seconds{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3"}', values: 0+60x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchFallingBehind
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", messaging_destination_name: "t", severity: "warning"}
            exp_annotations: {summary: "g is over 10 minutes behind on t."}

  - interval: 1m
    input_series: [{series: 'kqbatch_expired_messages_total{messaging_consumer_group_name="g",instance="a"}', values: 7x14 stale 7x14}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchMessagesExpired}]
  - interval: 1m
    input_series: [{series: 'kqbatch_expired_messages_total{messaging_consumer_group_name="g",instance="a"}', values: _x25 7x5}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchMessagesExpired
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "critical"}
            exp_annotations: {summary: "Retention has deleted messages that g had not read."}

  - interval: 1m
    input_series: [{series: 'kqbatch_failed_messages_total{messaging_consumer_group_name="g",instance="a"}', values: 7x14 stale 7x14}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchMessagesGivenUpOn}]
  - interval: 1m
    input_series: [{series: 'kqbatch_failed_messages_total{messaging_consumer_group_name="g",instance="a"}', values: 0x25 7x5}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchMessagesGivenUpOn
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "warning"}
            exp_annotations: {summary: "g has given up on messages. `kqbatch dead --summary` shows why."}

  - interval: 1m
    input_series: [{series: 'kqbatch_retries_total{messaging_consumer_group_name="g",instance="a"}', values: 0+20x30}, {series: 'messaging_process_duration_seconds_count{messaging_consumer_group_name="g"}', values: 0+1000x30}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchRetrying}]
  - interval: 1m
    input_series: [{series: 'kqbatch_retries_total{messaging_consumer_group_name="g",instance="a"}', values: 0+20x30}, {series: 'messaging_process_duration_seconds_count{messaging_consumer_group_name="g"}', values: 0+100x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchRetrying
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "warning"}
            exp_annotations: {summary: "The sink of g needs a retry for over one batch in ten."}

  - interval: 1m
    input_series: [{series: 'kqbatch_throttled_time_seconds_total{messaging_consumer_group_name="g",instance="a"}', values: 0+6x30}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchThrottled}]
  - interval: 1m
    input_series: [{series: 'kqbatch_throttled_time_seconds_total{messaging_consumer_group_name="g",instance="a"}', values: 0+50x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchThrottled
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "warning"}
            exp_annotations: {summary: "The sink of g asks for a pause most of the time."}

  - interval: 1m
    input_series: [{series: 'kqbatch_rebalances_total{messaging_consumer_group_name="g",instance="a"}', values: 3x20 3+3x10}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchRebalancing}]
  - interval: 1m
    input_series: [{series: 'kqbatch_rebalances_total{messaging_consumer_group_name="g",instance="a"}', values: 0+3x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchRebalancing
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", severity: "warning"}
            exp_annotations: {summary: "g keeps rebalancing: members crash, or miss their session."}

  - interval: 1m
    input_series: [{series: 'kqbatch_partition_paused{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3"}', values: _x20 1x10}]
    alert_rule_test: [{eval_time: 30m, alertname: KqbatchLeftPaused}]
  - interval: 1m
    input_series: [{series: 'kqbatch_partition_paused{messaging_consumer_group_name="g",instance="a",messaging_destination_name="t",messaging_destination_partition_id="3"}', values: 1x30}]
    alert_rule_test:
      - eval_time: 30m
        alertname: KqbatchLeftPaused
        exp_alerts:
          - exp_labels: {messaging_consumer_group_name: "g", messaging_destination_name: "t", severity: "warning"}
            exp_annotations: {summary: "g still has partitions of t paused."}

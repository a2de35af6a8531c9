# Prometheus alert rules for the metrics of kqotel. docs/operations.md says what to do about each.
# A counter that is above 0 at its first scrape shows no increase, so two rules also look for that.
groups:
  - name: kqbatch
    rules:
      - alert: KqbatchUnhealthy
        expr: kqbatch_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A consumer of {{ $labels.messaging_consumer_group_name }} is unhealthy. Its /healthz says why."}

      # A group with no process has no lag to report. Silence this for a job that ends.
      - alert: KqbatchGone
        expr: count by (messaging_consumer_group_name) (last_over_time(kqbatch_healthy[1d])) unless count by (messaging_consumer_group_name) (kqbatch_healthy)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No process of {{ $labels.messaging_consumer_group_name }} reports."}

      # A sink that fails now and then holds some batch at every scrape, so this goes by how long one has been held.
      - alert: KqbatchPartitionHeld
        expr: max by (messaging_consumer_group_name, messaging_destination_name, messaging_destination_partition_id) (kqbatch_partition_held_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.messaging_consumer_group_name }} cannot commit {{ $labels.messaging_destination_name }}/{{ $labels.messaging_destination_partition_id }}. Its page has the reason."}

      # Set this to the delay that your users accept. It goes by timestamps, so leave out a topic whose producers set old ones.
      - alert: KqbatchFallingBehind
        expr: max by (messaging_consumer_group_name, messaging_destination_name) (kqbatch_partition_lag_time_seconds) > 600
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.messaging_consumer_group_name }} is over 10 minutes behind on {{ $labels.messaging_destination_name }}."}

      - alert: KqbatchMessagesExpired
        expr: sum by (messaging_consumer_group_name) (increase(kqbatch_expired_messages_total[15m])) > 0 or sum by (messaging_consumer_group_name) (kqbatch_expired_messages_total > 0 unless last_over_time(kqbatch_expired_messages_total[1d] offset 15m))
        labels: {severity: critical}
        annotations: {summary: "Retention has deleted messages that {{ $labels.messaging_consumer_group_name }} had not read."}

      - alert: KqbatchMessagesGivenUpOn
        expr: sum by (messaging_consumer_group_name) (increase(kqbatch_failed_messages_total[15m])) > 0 or sum by (messaging_consumer_group_name) (kqbatch_failed_messages_total > 0 unless last_over_time(kqbatch_failed_messages_total[1d] offset 15m))
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.messaging_consumer_group_name }} has given up on messages. `kqbatch dead --summary` shows why."}

      - alert: KqbatchRetrying
        expr: sum by (messaging_consumer_group_name) (rate(kqbatch_retries_total[5m])) > 0.1 * sum by (messaging_consumer_group_name) (rate(messaging_process_duration_seconds_count[5m]))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The sink of {{ $labels.messaging_consumer_group_name }} needs a retry for over one batch in ten."}

      - alert: KqbatchThrottled
        expr: max by (messaging_consumer_group_name) (rate(kqbatch_throttled_time_seconds_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The sink of {{ $labels.messaging_consumer_group_name }} asks for a pause most of the time."}

      # A deploy is over sooner than this.
      - alert: KqbatchRebalancing
        expr: sum by (messaging_consumer_group_name) (increase(kqbatch_rebalances_total[5m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.messaging_consumer_group_name }} keeps rebalancing: members crash, or miss their session."}

      - alert: KqbatchLeftPaused
        expr: count by (messaging_consumer_group_name, messaging_destination_name) (kqbatch_partition_paused) > 0
        for: 25m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.messaging_consumer_group_name }} still has partitions of {{ $labels.messaging_destination_name }} paused."}

# promtool test rules traintrace.rules.test.yml
# Samples are a minute apart and the clock starts at zero, so a deadline of 1800 is minute 30.
rule_files:
  - traintrace.rules.yml
evaluation_interval: 1m

tests:
  - name: fires at the deadline and not before
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x60
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x60
    alert_rule_test:
      - {eval_time: 0m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - {eval_time: 29m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - eval_time: 30m
        alertname: TrainingJobStuckPending
        exp_alerts: &firing
          - exp_labels: {severity: warning, source: cs3, job_id: wsjob-a, user: alice}
            exp_annotations: &annotations
              summary: Job wsjob-a on cs3 is stuck in the queue
              description: >-
                The job is still pending. It passed its source's stuck_after limit at
                1970-01-01 00:30:00 +0000 UTC.
      - {eval_time: 60m, alertname: TrainingJobStuckPending, exp_alerts: *firing}

  - name: resolves when the job leaves the queue
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x39 Inf Inf Inf
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x42
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x42
    alert_rule_test:
      - {eval_time: 39m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 40m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - {eval_time: 42m, alertname: TrainingJobStuckPending, exp_alerts: []}

  - name: ignores the deadlines of other phases
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="preparing", instance="one"}
        values: 1800x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x60
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x60
    alert_rule_test:
      - {eval_time: 60m, alertname: TrainingJobStuckPending, exp_alerts: []}

  - name: does not fire while the platform cannot be polled
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x20 1200x39
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="files", instance="one"}
        values: 0+60x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="other", collector="jobs", instance="one"}
        values: 0+60x60
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x60
    alert_rule_test:
      - {eval_time: 31m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - {eval_time: 60m, alertname: TrainingJobStuckPending, exp_alerts: []}

  - name: does not resolve while the platform cannot be polled
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x120
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x35 2100x84
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x120
    alert_rule_test:
      - {eval_time: 36m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 120m, alertname: TrainingJobStuckPending, exp_alerts: *firing}

  - name: does not fire while the agent is down, nor when it finds that the job has started
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x20 stale _x28 Inf Inf
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x20 stale _x28 3000 3060
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x20 stale _x28 1 1
    alert_rule_test:
      - {eval_time: 31m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - {eval_time: 49m, alertname: TrainingJobStuckPending, exp_alerts: []}
      - {eval_time: 50m, alertname: TrainingJobStuckPending, exp_alerts: []}

  - name: keeps firing through a restart, before the first new poll too
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x35 stale _x13 1800x10
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x35 stale _x18 3300+60x5
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x35 stale _x13 1x10
    alert_rule_test:
      - {eval_time: 35m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 36m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 49m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 52m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 60m, alertname: TrainingJobStuckPending, exp_alerts: *firing}

  - name: two agents raise one alert, which the surviving one resolves
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x35 stale
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x35 stale
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: 1x35 stale
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="two"}
        values: 1800x39 Inf
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="two"}
        values: 0+60x40
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="two"}
        values: 1x40
    alert_rule_test:
      - {eval_time: 30m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 39m, alertname: TrainingJobStuckPending, exp_alerts: *firing}
      - {eval_time: 40m, alertname: TrainingJobStuckPending, exp_alerts: []}

  - name: names the user of a job that was first seen without one
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x60
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", instance="one"}
        values: 1x5 stale
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", user="alice", instance="one"}
        values: _x6 1x54
    alert_rule_test:
      - {eval_time: 30m, alertname: TrainingJobStuckPending, exp_alerts: *firing}

  - name: fires for a job whose user is not known
    interval: 1m
    input_series:
      - series: training_job_stuck_at_timestamp_seconds{source="cs3", job_id="wsjob-a", phase="pending", instance="one"}
        values: 1800x60
      - series: traintrace_collector_last_success_timestamp_seconds{source="cs3", collector="jobs", instance="one"}
        values: 0+60x60
      - series: training_job_info{source="cs3", job_id="wsjob-a", kind="execute", instance="one"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: TrainingJobStuckPending
        exp_alerts:
          - exp_labels: {severity: warning, source: cs3, job_id: wsjob-a}
            exp_annotations: *annotations

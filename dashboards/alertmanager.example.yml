# Routes traintrace's alerts. Merge it into your own configuration and replace the receivers.
# Try a route with: amtool config routes test --config.file=FILE severity=warning team=vision
route:
  receiver: platform # warnings that belong to no known user or team
  group_by: [alertname, source, user, team]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    # Only critical alerts page. `continue` lets the job's owner hear of them too.
    - matchers: ['severity="critical"']
      receiver: on-call
      group_by: [alertname, source]
      repeat_interval: 4h
      continue: true
    # The first match wins, so a user's own route goes before any team's.
    - matchers: ['user="alice"']
      receiver: alice
    - matchers: ['team="vision"']
      receiver: team-vision

inhibit_rules:
  # An alert that names the cause replaces the general one for the same job.
  - source_matchers: ['alertname=~"TrainingJobPendingWithIdleCapacity|TrainingJobUnschedulable"']
    target_matchers: ['alertname="TrainingJobStuckPending"']
    equal: [source, job_id]
  - source_matchers: ['alertname="TrainingJobFailed"']
    target_matchers: ['alertname=~"TrainingJobOperationErrors|TrainingJobLossNotFinite"']
    equal: [source, job_id]
  # While a source cannot be seen, its alerts only repeat old news, and one that outlives the
  # look-back would be announced as resolved. Failures and errors can still be read from files.
  - source_matchers: ['alertname="TraintraceSourceStale"', 'collector="jobs"']
    target_matchers:
      - alertname=~"Training(JobStuck.+|JobPending.+|JobUnschedulable|JobNoProgress|Queue.+|Node.+|Worker.+)"
    equal: [source]
  - source_matchers: ['alertname="TraintraceAgentAbsent"', 'source!=""']
    target_matchers: ['alertname=~"Training.+|TraintraceSourceStale"']
    equal: [source]

receivers:
  - name: on-call
    webhook_configs:
      - url: http://127.0.0.1:5001/on-call
  - name: platform
    webhook_configs:
      - url: http://127.0.0.1:5001/platform
  - name: alice
    webhook_configs:
      - url: http://127.0.0.1:5001/alice
  - name: team-vision
    webhook_configs:
      - url: http://127.0.0.1:5001/team-vision

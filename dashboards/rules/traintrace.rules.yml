groups:
  - name: traintrace
    rules:
      # The agent exports the time at which a waiting job counts as stuck, and +Inf once the job
      # has left the queue. Comparing that with the last successful poll instead of time(), over a
      # look-back, means that an outage or a restart of the agent neither fires nor resolves this.
      # The deadline already holds the wait, so there is no `for`.
      #
      # Of two agents, `max` believes the one that saw the job leave. The join prefers an info
      # series that names the user, because a job first read from a file has none.
      - alert: TrainingJobStuckPending
        expr: |
          (
            max by (source, job_id) (
              last_over_time(training_job_stuck_at_timestamp_seconds{phase="pending"}[1h])
            )
            <= on (source) group_left ()
            max by (source) (
              last_over_time(traintrace_collector_last_success_timestamp_seconds{collector="jobs"}[1h])
            )
          )
          * on (source, job_id) group_left (user)
          topk by (source, job_id) (
            1,
            last_over_time(training_job_info{user!=""}[1h])
            or on (source, job_id)
            last_over_time(training_job_info[1h])
          )
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} on {{ $labels.source }} is stuck in the queue
          description: >-
            The job is still pending. It passed its source's stuck_after limit at
            {{ $value | humanizeTimestamp }}.

groups:
  - name: lockstep
    rules:
      - alert: LockstepJobStalled
        expr: >-
          max by (namespace, training_job) (changes(lockstep_job_step[10m]))
          * on (namespace, training_job) group (lockstep_job_info{phase="Running"}) by (namespace, training_job)
          < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.training_job }} has finished no step in 10 minutes."
      - alert: LockstepJobStraggler
        expr: max by (namespace, training_job) (lockstep_job_straggler_rank) > -1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $value }} of {{ $labels.namespace }}/{{ $labels.training_job }} is a straggler."
      - alert: LockstepJobRecoversOften
        expr: max by (namespace, training_job) (increase(lockstep_recoveries_total[30m])) > 4
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.training_job }} keeps losing workers."
      - alert: LockstepJobDiverged
        expr: max by (namespace, training_job) (lockstep_job_diverged) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.training_job }} failed with a NaN or infinite loss."
      - alert: LockstepNamespaceNearlyFull
        expr: max by (namespace) (lockstep_service_stored_bytes) / scalar(max(lockstep_service_namespace_cap_bytes)) > 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }} is near its storage quota, at which its jobs fail. Purge old results."
      - alert: LockstepOperatorDown
        expr: (max(lockstep_service_ready) or vector(0)) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Running jobs keep training, but no job can start, finish, checkpoint or replace a worker.

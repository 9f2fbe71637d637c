rule_files: [../../helm/lockstep/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'lockstep_service_ready', values: 1x20 0x10}
      - {series: 'lockstep_service_namespace_cap_bytes', values: 100x30}
      - {series: 'lockstep_service_stored_bytes{namespace="a"}', values: 10x20 90x10}
      - {series: 'lockstep_job_info{namespace="a", training_job="stuck", phase="Running"}', values: 1x30}
      - {series: 'lockstep_job_step{namespace="a", training_job="stuck"}', values: 0+5x5 25x25}
      - {series: 'lockstep_job_info{namespace="a", training_job="done", phase="Succeeded"}', values: 1x30}
      - {series: 'lockstep_job_step{namespace="a", training_job="done"}', values: 9x30}
      - {series: 'lockstep_job_straggler_rank{namespace="a", training_job="slow"}', values: -1x10 0x20}
      - {series: 'lockstep_recoveries_total{namespace="a", training_job="shaky"}', values: 0x10 0+1x20}
      - {series: 'lockstep_job_diverged{namespace="a", training_job="wild"}', values: 0x10 1x20}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 9m, exp_samples: []}
      - expr: 'count by (alertname, training_job) (ALERTS{alertstate="firing"})'
        eval_time: 29m
        exp_samples:
          - {labels: '{alertname="LockstepJobStalled", training_job="stuck"}', value: 1}
          - {labels: '{alertname="LockstepJobStraggler", training_job="slow"}', value: 1}
          - {labels: '{alertname="LockstepJobRecoversOften", training_job="shaky"}', value: 1}
          - {labels: '{alertname="LockstepJobDiverged", training_job="wild"}', value: 1}
          - {labels: '{alertname="LockstepNamespaceNearlyFull"}', value: 1}
          - {labels: '{alertname="LockstepOperatorDown"}', value: 1}

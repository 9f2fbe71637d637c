# For a Prometheus without the Prometheus Operator. The rules are in helm/lockstep/files/alerts.yaml.
scrape_configs:
  - job_name: lockstep-workers
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/managed-by=lockstep}]
    relabel_configs: &metrics-port-with-labels
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
  - job_name: lockstep-operator
    honor_labels: true # A job's series keep the job's namespace.
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=lockstep}]
    relabel_configs: *metrics-port-with-labels

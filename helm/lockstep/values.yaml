# The image of the operator, and of each job that does not set spec.image.
image:
  repository: lockstep
  tag: "" # Defaults to the chart's appVersion.
  pullPolicy: IfNotPresent
  cuda: "" # The full image name for `device: cuda`. Defaults to the image above with a -cuda tag suffix.
imagePullSecrets: []

# TrainingJobs to create in the release's namespace, as a map from name to spec.
jobs: {}

# The PVC for checkpoints, results and uploads. `helm uninstall` does not delete it.
storage:
  size: 10Gi
  storageClass: null # null selects the cluster's default StorageClass.
  existingClaim: ""
  # The quota of each namespace. GPT-2 124M with AdamW needs 6 GB for its checkpoints.
  namespaceCap: 8GiB

tls:
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt, whose certificate is valid for RELEASE.NAMESPACE.svc.
  # If it is empty, the chart generates a CA and reuses it across upgrades.
  existingSecret: ""
  extraNames: []

service:
  type: ClusterIP
  annotations: {}

# Creates a NetworkPolicy for the operator, and one for each job that blocks other pods from its
# workers.
networkPolicies: true

monitoring:
  # Labels of the PodMonitor, ServiceMonitor and PrometheusRule, which are created if their CRDs
  # exist.
  labels: {}
  interval: 10s
  dashboards:
    enabled: true
    labels: {grafana_dashboard: "1"}

resources:
  requests: {cpu: 100m, memory: 128Mi}
nodeSelector: {}
tolerations: []
priorityClassName: ""

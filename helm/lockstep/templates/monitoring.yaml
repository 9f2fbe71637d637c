{{- define "lockstep.monitor" -}}
apiVersion: monitoring.coreos.com/v1
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
{{- end }}

{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
---
kind: PodMonitor
{{ include "lockstep.monitor" . }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {app.kubernetes.io/managed-by: lockstep}
  podMetricsEndpoints:
    - {port: metrics, interval: {{ .Values.monitoring.interval }}}
{{- end }}

{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor" }}
---
kind: ServiceMonitor
{{ include "lockstep.monitor" . }}
spec:
  selector:
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
  endpoints:
    # Keep the job's namespace label instead of the operator's.
    - {port: metrics, interval: {{ .Values.monitoring.interval }}, honorLabels: true}
{{- end }}

{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" }}
---
kind: PrometheusRule
{{ include "lockstep.monitor" . }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboards
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.dashboards.labels }}
data:
  {{- (.Files.Glob "files/*.json").AsConfig | nindent 2 }}
{{- end }}

{{- range $name, $spec := .Values.jobs }}
---
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: {{ $name | quote }}
  namespace: {{ $.Release.Namespace }}
spec: {{ toJson $spec }}
{{- end }}

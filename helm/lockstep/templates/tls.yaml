{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $name := include "lockstep.tlsSecret" . }}
{{- $host := include "lockstep.host" . }}
{{- $names := concat (list $host (printf "%s.cluster.local" $host) (trimSuffix ".svc" $host) "localhost") .Values.tls.extraNames }}
{{- /* Running pods trust the CA certificate that they started with, so upgrades reuse it. */}}
{{- $old := lookup "v1" "Secret" .Release.Namespace $name }}
{{- $ca := genCA "Lockstep" 3650 }}
{{- if $old }}
{{- $ca = buildCustomCert (get $old.data "ca.crt") (get $old.data "ca.key") }}
{{- end }}
{{- $leaf := genSignedCert $host (list "127.0.0.1") $names 3650 $ca }}
{{- if and $old (eq (dig "metadata" "annotations" "lockstep.dev/names" "" $old) (join "," $names)) }}
{{- $leaf = buildCustomCert (get $old.data "tls.crt") (get $old.data "tls.key") }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/resource-policy: keep
    lockstep.dev/names: {{ join "," $names | quote }}
data:
  ca.crt: {{ b64enc $ca.Cert }}
  ca.key: {{ b64enc $ca.Key }}
  tls.crt: {{ b64enc $leaf.Cert }}
  tls.key: {{ b64enc $leaf.Key }}
{{- end }}

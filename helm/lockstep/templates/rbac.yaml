apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
---
# The operator cannot read Secrets. REST requests are authorized with the caller's permissions.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-operator
rules:
  - {apiGroups: [lockstep.dev], resources: [trainingjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [lockstep.dev], resources: [trainingjobs/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets, events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims], verbs: [get]}
  {{- if .Values.networkPolicies }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Name }}-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Name }}-operator}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [lockstep], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}}
---
# These roles aggregate into the built-in roles that can create pods. `view` is excluded, because
# read access to a job allows downloading its model.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-user
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [lockstep.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]

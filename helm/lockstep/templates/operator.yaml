apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
spec:
  # The volume allows a single writer. Jobs keep training while the operator is replaced.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lockstep.selector" . | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      # The operator waits for pods that stop at the same time, as in a node shutdown, to save.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "lockstep.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --kubernetes
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:9464
            - --url={{ include "lockstep.scheme" . }}://{{ include "lockstep.host" . }}:7470
            - --state=/state
            - --namespace-cap={{ .Values.storage.namespaceCap }}
            - {{ printf "--image=%s" (include "lockstep.image" .) | quote }}
            {{- with .Values.image.cuda }}
            - {{ printf "--cuda-image=%s" . | quote }}
            {{- end }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --network-policies={{ .Values.networkPolicies }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-ca=/tls/ca.crt
            {{- else }}
            - --plain-http
            {{- end }}
          ports:
            - {name: rest, containerPort: 7470}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: rest, scheme: {{ include "lockstep.scheme" . | upper }}}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: rest, scheme: {{ include "lockstep.scheme" . | upper }}}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ .Values.storage.existingClaim | default .Release.Name }}
        {{- if .Values.tls.enabled }}
        - name: tls
          secret:
            secretName: {{ include "lockstep.tlsSecret" . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "lockstep.selector" . | nindent 4 }}
  ports:
    - {name: rest, port: 7470, targetPort: rest}
---
# Metrics have a separate Service, because they are unauthenticated and the API may be exposed.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lockstep.selector" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "lockstep.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
{{- if not .Values.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- if kindIs "string" .Values.storage.storageClass }}
  storageClassName: {{ .Values.storage.storageClass | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size }}
{{- end }}
{{- if .Values.networkPolicies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "lockstep.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lockstep.selector" . | nindent 6 }}
  ingress:
    - ports: [{port: rest}, {port: metrics}]
{{- end }}

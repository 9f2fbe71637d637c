# Made by scripts/generate from the chart. docs/kubernetes.md says how to install it.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lockstep
      app.kubernetes.io/instance: lockstep
  ingress:
    - ports: [{port: rest}, {port: metrics}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
# The operator cannot read Secrets. REST requests are authorized with the caller's permissions.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lockstep-operator
rules:
  - {apiGroups: [lockstep.dev], resources: [trainingjobs], verbs: [get, list, watch, delete]}
  - {apiGroups: [lockstep.dev], resources: [trainingjobs/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [""], resources: [secrets, events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
---
# These roles aggregate into the built-in roles that can create pods. `view` is excluded, because
# read access to a job allows downloading its model.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lockstep-user
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [lockstep.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lockstep-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lockstep-operator}
subjects:
  - {kind: ServiceAccount, name: lockstep, namespace: lockstep}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [lockstep], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lockstep}
subjects:
  - {kind: ServiceAccount, name: lockstep, namespace: lockstep}
---
apiVersion: v1
kind: Service
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
  ports:
    - {name: rest, port: 7470, targetPort: rest}
---
# Metrics have a separate Service, because they are unauthenticated and the API may be exposed.
apiVersion: v1
kind: Service
metadata:
  name: lockstep-metrics
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lockstep
  namespace: lockstep
  labels:
    app.kubernetes.io/name: lockstep
    app.kubernetes.io/instance: lockstep
spec:
  # The volume allows a single writer. Jobs keep training while the operator is replaced.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: lockstep
      app.kubernetes.io/instance: lockstep
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lockstep
        app.kubernetes.io/instance: lockstep
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      serviceAccountName: lockstep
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
      containers:
        - name: operator
          image: "lockstep:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --kubernetes
            - --listen=0.0.0.0:7470
            - --metrics-listen=0.0.0.0:9464
            - --url=https://lockstep.lockstep.svc:7470
            - --state=/state
            - --namespace-cap=8GiB
            - "--image=lockstep:0.1.0"
            - --image-pull-policy=IfNotPresent
            - --network-policies=true
            - --tls-cert=/tls/tls.crt
            - --tls-key=/tls/tls.key
            - --tls-ca=/tls/ca.crt
          ports:
            - {name: rest, containerPort: 7470}
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: rest, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 10
          livenessProbe:
            httpGet: {path: /healthz, port: rest, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {"requests":{"cpu":"100m","memory":"128Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: lockstep
        - name: tls
          secret:
            secretName: lockstep-tls

# An init container in each pod copies the dataset from S3 into /data. Create the Secret first:
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: from-s3
spec:
  replicas: 2
  model:
    layers: [{type: linear, units: 64}, {type: relu}, {type: linear, units: 10}]
  data:
    train: {inputs: /data/inputs.npy, labels: /data/labels.npy}
  training: {epochs: 10, globalBatchSize: 64}
  template:
    spec:
      initContainers:
        - name: copy
          image: amazon/aws-cli
          args: [s3, sync, "s3://my-bucket/my-data", /data]
          env: [{name: HOME, value: /tmp}]
          envFrom: [{secretRef: {name: s3}}]

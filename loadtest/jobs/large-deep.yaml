# A large shape: more layers than fashion-wide, with normalization.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: large-deep
spec:
  replicas: 2
  model:
    layers:
      - {type: flatten}
      - {type: linear, units: 1024}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 1024}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 1024}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 1024}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 10}
  data:
    train:
      inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
    scale: 0.00392156862745098
  optimizer: {type: adamw, learningRate: 0.001}
  training: {epochs: 3, globalBatchSize: 512, seed: 1}

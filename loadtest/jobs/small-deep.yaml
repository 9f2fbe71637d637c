# A small shape: many narrow layers, so per-call overhead dominates.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: small-deep
spec:
  replicas: 2
  model:
    layers:
      - {type: flatten}
      - {type: linear, units: 128}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 128}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 128}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 128}
      - {type: layerNorm}
      - {type: gelu}
      - {type: linear, units: 10}
  data:
    train:
      inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
    scale: 0.00392156862745098
  optimizer: {type: adamw, learningRate: 0.001}
  training: {epochs: 3, globalBatchSize: 128, seed: 1}

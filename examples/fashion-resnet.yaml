apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: fashion-resnet
spec:
  replicas: 2
  model:
    layers:
      - {type: conv2d, channels: 32, kernel: 3, stride: 2, padding: 1}
      - {type: batchNorm}
      - {type: relu}
      - type: residual
        layers:
          - {type: conv2d, channels: 32, kernel: 3, padding: 1}
          - {type: batchNorm}
          - {type: relu}
          - {type: conv2d, channels: 32, kernel: 3, padding: 1}
          - {type: batchNorm}
      - {type: relu}
      - {type: conv2d, channels: 64, kernel: 3, stride: 2, padding: 1}
      - {type: batchNorm}
      - {type: relu}
      - type: residual
        layers:
          - {type: conv2d, channels: 64, kernel: 3, padding: 1}
          - {type: batchNorm}
          - {type: relu}
          - {type: conv2d, channels: 64, kernel: 3, padding: 1}
          - {type: batchNorm}
      - {type: relu}
      - {type: avgPool2d, kernel: 7}
      - {type: flatten}
      - {type: dropout, rate: 0.1}
      - {type: linear, units: 10}
  data:
    train:
      inputs: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/train-labels-idx1-ubyte.gz
    validation:
      inputs: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
      labels: /usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz
    shape: [1, 28, 28]
    scale: 0.00392156862745098
  optimizer: {type: adamw, learningRate: 0.003}
  training: {epochs: 3, globalBatchSize: 128, schedule: {type: cosine}, seed: 1}

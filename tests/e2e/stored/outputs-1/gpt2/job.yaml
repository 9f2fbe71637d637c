apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata: {name: stored-gpt2}
spec:
  replicas: 2
  model:
    gpt2: {layers: 2, heads: 2, width: 8, context: 6, vocabulary: 13}
  data:
    train: {tokens: tokens.npy}
  # The large epsilon keeps AdamW from amplifying the rounding noise in the key bias's gradient.
  optimizer: {type: adamw, learningRate: 0.003, epsilon: 0.001}
  training: {steps: 10, globalBatchSize: 5, logEvery: 1, seed: 3}

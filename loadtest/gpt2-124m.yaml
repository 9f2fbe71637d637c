# For `python -m loadtest gpu`, which generates random tokens if the token file does not exist.
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata: {name: gpt2-124m}
spec:
  model:
    gpt2: {layers: 12, heads: 12, width: 768, context: 1024, vocabulary: 50257}
  data:
    train: {tokens: ../build/tokens.npy}
  optimizer: {type: adamw, learningRate: 1e-4}
  training: {steps: 1000, globalBatchSize: 16, precision: bf16, logEvery: 1}

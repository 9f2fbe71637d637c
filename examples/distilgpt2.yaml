# Fine-tunes Hugging Face's distilbert/distilgpt2. First download its weights and tokenize a text
# file:
#
#   scripts/python scripts/tokenize_text.py distilbert/distilgpt2 /usr/share/games/fortunes/cookie \
#     examples/distilgpt2
apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata:
  name: distilgpt2
spec:
  replicas: 2
  model:
    gpt2: {layers: 6, heads: 12, width: 768, context: 128, vocabulary: 50257}
    weights: distilgpt2/model.safetensors
  data:
    train: {tokens: distilgpt2/tokens.npy}
    validation: {fraction: 0.05}
  optimizer: {type: adamw, learningRate: 5e-5}
  training: {epochs: 1, globalBatchSize: 8, clipNorm: 1.0, schedule: {type: linear}, logEvery: 1}

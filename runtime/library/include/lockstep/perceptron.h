#pragma once

#include "lockstep/data_parallel.h"

// A classifier and an optimizer that use the same kernels as a TrainingJob. They are not
// thread-safe. Mismatched sizes throw std::invalid_argument.
namespace lockstep {

// A multilayer perceptron with ReLU activations and a cross-entropy loss.
class Perceptron {
 public:
  // widths[0] is the input size, and each later element is the output size of one linear layer.
  // `maxSampleCount` is the maximum batch size.
  Perceptron(const std::vector<size_t>& widths, size_t maxSampleCount, uint64_t seed = 0);
  ~Perceptron();

  std::vector<ParameterView> parameters();

  // Takes one row of inputs per sample, and returns one row of logits per sample. The result is
  // valid until the next call.
  std::span<const float> forward(std::span<const float> inputs);
  // Computes the gradient of the mean loss of the last forward(), and returns that loss.
  float backward(std::span<const float> labels);

 private:
  friend class AdamW;
  struct State;

  std::unique_ptr<State> state_;
};

// AdamW with PyTorch's defaults. The model stores the optimizer's moments and must outlive it.
class AdamW {
 public:
  explicit AdamW(Perceptron& model, double learningRate = 1e-3);

  void step();
  void zeroGradients();
  double learningRate() const;
  void setLearningRate(double rate);

  // If load() fails, it throws std::runtime_error and leaves the state unchanged.
  void save(std::ostream& to) const;
  void load(std::istream& from);

 private:
  Perceptron::State* model_;
  int64_t steps_ = 0;
};

}  // namespace lockstep

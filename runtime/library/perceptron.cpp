#include "lockstep/perceptron.h"

#include <algorithm>
#include <cmath>

#include "nn/executor.h"
#include "optim/optimizer.h"

namespace lockstep {
namespace {

constexpr std::string_view kAdamFormat = "lockstep-adamw-1";

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Network makePerceptronNetwork(const std::vector<size_t>& widths) {
  require(widths.size() >= 2 && !std::ranges::contains(widths, 0),
          "widths must have at least two elements, all positive");
  Network network({widths.front()});
  for (const size_t width : std::span(widths).subspan(1)) {
    const auto add = [&](const char* type, LayerPointer layer) {
      network.add(std::to_string(network.nodes().size()), type, std::move(layer));
    };
    if (!network.nodes().empty())
      add("relu", makeActivation(network.outputShape(), Activation::Relu));
    add("linear", makeLinear(network.outputShape(), width));
  }
  return network;
}

}  // namespace

struct Perceptron::State {
  State(const std::vector<size_t>& widths, size_t maxSampleCount)
      : network(makePerceptronNetwork(widths)),
        optimizer(*device, {.weightDecay = 0.01}, {network.flatSize()}),
        gradient(*device, network.flatSize()),
        executor(network, *device,
                 {network.allNodes(), maxSampleCount, optimizer.weights().data()}) {}

  Bytes getMoments() const {
    return std::as_writable_bytes(optimizer.state().subspan(network.flatSize()));
  }

  std::unique_ptr<Device> device = openCpuDevice();
  Network network;
  Optimizer optimizer;
  DeviceArray<float> gradient;
  Executor executor;
  size_t samples = 0;
};

Perceptron::Perceptron(const std::vector<size_t>& widths, size_t maxSampleCount, uint64_t seed)
    : state_(std::make_unique<State>(widths, maxSampleCount)) {
  state_->device->setThreadCount(1);
  state_->network.initializeWeights(seed, state_->optimizer.weights());
}

Perceptron::~Perceptron() = default;

std::vector<ParameterView> Perceptron::parameters() {
  return {{state_->optimizer.weights(), state_->gradient.span()}};
}

std::span<const float> Perceptron::forward(std::span<const float> inputs) {
  Executor& executor = state_->executor;
  const size_t samples = inputs.size() / executor.getInput(1).columns;
  require(executor.getInput(samples).size() == inputs.size(),
          "inputs.size() must be a multiple of widths[0]");
  require(samples <= executor.capacity(), "inputs has more samples than maxSampleCount");
  std::ranges::copy(inputs, executor.getInput(samples).getRow<float>(0));
  executor.forward({state_->samples = samples});
  return {executor.getOutput(samples).getRow<float>(0), executor.getOutput(samples).size()};
}

float Perceptron::backward(std::span<const float> labels) {
  const TensorView outputs = state_->executor.getOutput(state_->samples);
  const auto isClass = [&](float label) {
    return label >= 0 && label < static_cast<float>(outputs.columns) && label == std::floor(label);
  };
  require(labels.size() == outputs.rows && std::ranges::all_of(labels, isClass),
          "labels must have one class index per sample, each an integer less than the last width");
  LossSums sums;
  if (labels.empty()) {
    std::ranges::fill(state_->gradient.span(), 0);
    return 0;
  }
  std::vector<int32_t> classes(labels.begin(), labels.end());
  const LossArgs loss{.kind = LossKind::CrossEntropy,
                      .targets = {classes.data(), DType::I32, classes.size(), 1},
                      .weight = 1 / static_cast<float>(labels.size()),
                      .sums = &sums};
  state_->executor.backward(&loss, state_->gradient.data(), WriteMode::Overwrite);
  return sums.loss;
}

AdamW::AdamW(Perceptron& model, double learningRate) : model_(model.state_.get()) {
  std::ranges::fill(model_->getMoments(), std::byte{});
  setLearningRate(learningRate);
}

void AdamW::step() {
  model_->optimizer.prepare(0, steps_++);
  model_->optimizer.step(0, std::array{GradientSegment{.first = model_->gradient.span()}});
}

void AdamW::zeroGradients() {
  std::ranges::fill(model_->gradient.span(), 0);
}

double AdamW::learningRate() const {
  return model_->optimizer.config().learningRate;
}

void AdamW::setLearningRate(double rate) {
  model_->optimizer.config().learningRate = rate;
}

void AdamW::save(std::ostream& to) const {
  const Bytes moments = model_->getMoments();
  to << fmt::format("{} {} {} {}\n", kAdamFormat, steps_, learningRate(), moments.size());
  to.write(reinterpret_cast<const char*>(moments.data()), std::ssize(moments));
}

void AdamW::load(std::istream& from) {
  std::string format;
  int64_t steps = 0;
  double rate = 0;
  size_t bytes = 0;
  std::string moments(model_->getMoments().size(), '\0');
  from >> format >> steps >> rate >> bytes;
  if (format != kAdamFormat || bytes != moments.size() ||
      !from.ignore().read(moments.data(), std::ssize(moments))) {
    throw std::runtime_error("the stream does not hold a complete AdamW state for this model");
  }
  std::ranges::copy(std::as_bytes(std::span(moments)), model_->getMoments().begin());
  steps_ = steps;
  setLearningRate(rate);
}

}  // namespace lockstep

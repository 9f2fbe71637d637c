#include "nn/network.h"

#include <cmath>
#include <numbers>

#include "base/bfloat16.h"
#include "models/gpt2.h"
#include "nn/executor.h"
#include "ops/portable/kernel_call.h"
#include "support/instruction_sets.h"
#include "support/values.h"

namespace lockstep {
namespace {

using MakeLayer = std::function<std::unique_ptr<Layer>(const Shape&)>;

MakeLayer makeLinearFactory(size_t units) {
  return [units](const Shape& input) { return makeLinear(input, units); };
}

MakeLayer makeActivationFactory(Activation kind) {
  return [kind](const Shape& input) { return makeActivation(input, kind); };
}

Network buildNetwork(const Shape& input, const std::vector<MakeLayer>& layers) {
  Network network(input);
  for (const MakeLayer& make : layers) {
    network.add(std::to_string(network.nodes().size()), "", make(network.outputShape()));
  }
  network.requireMemoryFormat(MemoryFormat::Contiguous);
  return network;
}

// A network on one fixed batch, with weights that may be changed between calls.
class FixedBatchRunner {
 public:
  FixedBatchRunner(Device& device, const Network& network, LossKind loss, size_t sampleCount)
      : weights(makeRandomFloats(1, network.flatSize())),
        loss_(loss),
        sampleCount_(sampleCount),
        executor_(network, device, {network.allNodes(), sampleCount, weights.data()}),
        targets_(makeRandomFloats(2, executor_.getOutput(sampleCount).size())) {
    const TensorView input = executor_.getInput(sampleCount);
    std::ranges::copy(makeRandomFloats(3, input.size()), input.getRow<float>(0));
    const auto classCount = static_cast<float>(executor_.getOutput(sampleCount).columns);
    for (float& target : targets_) {
      target = std::abs(target);
      classes_.push_back(static_cast<int32_t>(target * classCount));
    }
  }

  float computeLoss() {
    LossSums sums;
    executor_.forward({sampleCount_});
    executor_.evaluateLoss(makeLossArgs(sums));
    return sums.loss;
  }

  // Returns the offsets that the backward pass reported as ready.
  std::vector<size_t> backward(std::vector<float>& gradient, WriteMode mode) {
    std::vector<size_t> offsets;
    LossSums sums;
    const LossArgs loss = makeLossArgs(sums);
    executor_.forward({sampleCount_});
    executor_.backward(&loss, gradient.data(), mode,
                       [&](size_t offset) { offsets.push_back(offset); });
    return offsets;
  }

  float estimateDerivative(size_t index) {
    constexpr float kStep = 0x1p-8F;
    const float original = std::exchange(weights[index], weights[index] + kStep);
    const float above = computeLoss();
    weights[index] = original - kStep;
    const float below = computeLoss();
    weights[index] = original;
    return (above - below) / (2 * kStep);
  }

  std::vector<float> weights;

 private:
  LossArgs makeLossArgs(LossSums& sums) {
    const TensorView targets = loss_ == LossKind::CrossEntropy
                                   ? TensorView{classes_.data(), DType::I32, sampleCount_, 1}
                                   : executor_.getOutput(sampleCount_).withData(targets_.data());
    return {loss_, targets, 1 / static_cast<float>(sampleCount_), &sums};
  }

  LossKind loss_;
  size_t sampleCount_;
  Executor executor_;
  std::vector<float> targets_;
  std::vector<int32_t> classes_;
};

TensorView viewFloats(std::vector<float>& values, size_t rows = 1) {
  return {values.data(), DType::F32, rows, values.size() / rows};
}

size_t getBytesPerSample(const Network& network) {
  return Executor::getMemoryBytes(network, {network.allNodes(), 1}, /*isOnGpu=*/false);
}

class Kernels : public InstructionSetTest {
 protected:
  void expectFiniteDifferencesToAgree(const Network& network,
                                      LossKind loss = LossKind::MeanSquaredError) {
    FixedBatchRunner batch(*device_, network, loss, /*sampleCount=*/3);
    std::vector<float> gradient(network.flatSize(), 99);
    batch.backward(gradient, WriteMode::Overwrite);
    for (const TensorDescriptor& descriptor : network.parameterDescriptors()) {
      const auto derivatives = tabulate(countElements(descriptor.shape), [&](size_t i) {
        return batch.estimateDerivative(descriptor.offset + i);
      });
      const float largest =
          std::abs(std::ranges::max(derivatives, {}, [](float s) { return s * s; }));
      EXPECT_GT(largest, 0.01) << descriptor.name;
      EXPECT_TRUE(areClose(descriptor.slice(std::span(gradient)), derivatives, largest * 0.005F))
          << descriptor.name;
    }
  }

  // Treats `outputs` as two rows.
  template <typename Target>
  LossSums computeLoss(LossKind kind, std::vector<float> outputs, std::vector<Target> targets) {
    std::vector<float> gradient(outputs.size());
    LossSums sums;
    device_->ops().computeLoss(
        {kind, {targets.data(), getDType<Target>(), 2, targets.size() / 2}, 0.5F, &sums},
        viewFloats(outputs, 2), viewFloats(gradient, 2));
    EXPECT_TRUE(std::ranges::all_of(gradient, [](float value) { return std::isfinite(value); }));
    return sums;
  }
};

// The layer under test follows a linear layer, whose weight gradient depends on, and so checks, the
// input gradient of the layer under test.

TEST_P(Kernels, LinearAndFlattenMatchNumericalGradients) {
  expectFiniteDifferencesToAgree(buildNetwork(
      {2, 5}, {makeLinearFactory(3), makeLinearFactory(4), makeFlatten, makeLinearFactory(2)}));
  expectFiniteDifferencesToAgree(
      buildNetwork({2, 5}, {makeFlatten, makeLinearFactory(3), makeFlatten}));
}

TEST_P(Kernels, ActivationsMatchNumericalGradients) {
  using enum Activation;
  for (const Activation kind : {Relu, Gelu, Tanh, Sigmoid, GeluTanh}) {
    SCOPED_TRACE(static_cast<int>(kind));
    expectFiniteDifferencesToAgree(buildNetwork(
        {4}, {makeActivationFactory(kind), makeLinearFactory(7), makeActivationFactory(kind)}));
  }
}

TEST_P(Kernels, AReluBetweenLinearLayersIsFusedIntoThem) {
  const MakeLayer relu = makeActivationFactory(Activation::Relu);
  const Network fused = buildNetwork(
      {4}, {makeLinearFactory(7), relu, makeLinearFactory(6), relu, makeLinearFactory(2)});
  const Network unfused =
      buildNetwork({4}, {makeLinearFactory(7), relu, makeFlatten, makeLinearFactory(6), makeFlatten,
                         relu, makeLinearFactory(2)});
  EXPECT_LT(getBytesPerSample(fused), getBytesPerSample(unfused));
  const auto computeGradient = [&](const Network& network) {
    std::vector<float> gradient(network.flatSize());
    FixedBatchRunner(*device_, network, LossKind::CrossEntropy, 5)
        .backward(gradient, WriteMode::Overwrite);
    return gradient;
  };
  EXPECT_TRUE(haveSameBits(computeGradient(fused), computeGradient(unfused)));
}

TEST_P(Kernels, LayerNormMatchesNumericalGradients) {
  expectFiniteDifferencesToAgree(
      buildNetwork({2, 5}, {makeLayerNorm, makeLinearFactory(19), makeLayerNorm}));
}

// Covers each fusion of a residual connection, a layer norm and a bias gradient, in nested blocks
// and at both ends of the network.
TEST_P(Kernels, ResidualConnectionsMatchNumericalGradients) {
  Network network({6});
  const auto add = [&](const MakeLayer& make) {
    network.add(std::to_string(network.nodes().size()), "", make(network.outputShape()));
  };
  const auto addBlock = [&] {
    add(makeLayerNorm);
    add(makeLinearFactory(9));
    add(makeActivationFactory(Activation::Tanh));
    add(makeLinearFactory(6));
  };
  network.addResidual(addBlock);
  network.addResidual([&] {
    network.addResidual(addBlock);
    network.addResidual(addBlock);
    add(makeLayerNorm);
    add(makeActivationFactory(Activation::Gelu));
  });
  add(makeLayerNorm);
  expectFiniteDifferencesToAgree(network);
}

TEST_P(Kernels, LossesMatchNumericalGradients) {
  using enum LossKind;
  for (const LossKind loss : {CrossEntropy, BinaryCrossEntropy, MeanSquaredError}) {
    SCOPED_TRACE(static_cast<int>(loss));
    expectFiniteDifferencesToAgree(buildNetwork({4}, {makeLinearFactory(7)}), loss);
  }
}

TEST_P(Kernels, BackwardAccumulatesAndReportsLayersInReverseOrder) {
  const Network network =
      buildNetwork({5}, {makeLinearFactory(3), makeLayerNorm, makeLinearFactory(2)});
  FixedBatchRunner batch(*device_, network, LossKind::CrossEntropy, /*sampleCount=*/4);
  std::vector<float> gradient(network.flatSize());
  EXPECT_EQ(batch.backward(gradient, WriteMode::Overwrite), (std::vector<size_t>{64, 32, 0}));
  const auto doubled = tabulate(gradient.size(), [&](size_t i) { return 2 * gradient[i]; });
  batch.backward(gradient, WriteMode::Accumulate);
  EXPECT_TRUE(areClose(gradient, doubled, 1e-5F));
}

TEST_P(Kernels, ActivationsFollowTheirFormulasAndKeepNaN) {
  const std::vector<std::pair<Activation, float (*)(float)>> formulas{
      {Activation::Relu, [](float x) { return std::max(x, 0.0F); }},
      {Activation::Gelu,
       [](float x) { return x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2; }},
      {Activation::Tanh, [](float x) { return std::tanh(x); }},
      {Activation::Sigmoid, [](float x) { return 1 / (1 + std::exp(-x)); }}};
  auto x = tabulate(101, [](size_t i) { return std::pow(static_cast<float>(i) / 10 - 5, 3.0F); });
  std::vector<float> nans(x.size(), std::nanf(""));
  for (const auto& formula : formulas) {
    SCOPED_TRACE(static_cast<int>(formula.first));
    std::vector<float> y(x.size());
    device_->ops().launch(
        kernels::ActivationForward{{viewFloats(x), viewFloats(y)}, formula.first});
    EXPECT_TRUE(
        areClose(y, tabulate(x.size(), [&](size_t i) { return formula.second(x[i]); }), 3e-5F));
    device_->ops().launch(
        kernels::ActivationForward{{viewFloats(nans), viewFloats(y)}, formula.first});
    EXPECT_TRUE(std::ranges::all_of(y, [](float value) { return std::isnan(value); }));
  }
}

TEST_P(Kernels, LossesFollowTheirFormulasEvenForHugeLogits) {
  constexpr float kLogTwo = std::numbers::ln2_v<float>;
  const LossSums classes =
      computeLoss<int32_t>(LossKind::CrossEntropy, {5000, 5000, 300, -300}, {0, 1});
  EXPECT_FLOAT_EQ(classes.loss, (kLogTwo + 600) / 2);
  EXPECT_EQ(classes.accuracy, 0.5);
  const LossSums binary =
      computeLoss<float>(LossKind::BinaryCrossEntropy, {0, 500, -500, -500}, {0, 1, 0, 1});
  EXPECT_FLOAT_EQ(binary.loss, (kLogTwo + 500) / 4);
  EXPECT_EQ(binary.accuracy, 0.75);
  EXPECT_EQ(computeLoss<float>(LossKind::MeanSquaredError, {1, 2, 3, 4}, {0, 2, 3, 7}).loss, 2.5);
}

TEST_P(Kernels, LinearIsCorrectWithAndWithoutATransposedBatch) {
  constexpr size_t kInputs = 150;
  constexpr size_t kUnits = 170;
  auto weight = makeSmallIntegers<float>(1, kUnits * kInputs);
  auto bias = makeSmallIntegers<float>(2, kUnits);
  for (const size_t rows : {1, 15, 16, 35, 17, 200}) {
    auto input = makeSmallIntegers<float>(3, rows * kInputs);
    std::vector<float> output(rows * kUnits, 99);
    device_->ops().linearForward(
        {viewFloats(input, rows), viewFloats(weight, kUnits), viewFloats(bias)},
        viewFloats(output, rows));
    const auto expected = tabulate(output.size(), [&](size_t at) {
      float sum = bias[at % kUnits];
      for (size_t i = 0; i < kInputs; ++i) {
        sum += input[at / kUnits * kInputs + i] * weight[at % kUnits * kInputs + i];
      }
      return sum;
    });
    EXPECT_TRUE(haveSameBits(output, expected)) << rows << " rows";
  }
}

INSTANTIATE_TEST_SUITE_P(, Kernels, InstructionSetTest::getValues(), InstructionSetTest::getName);

TEST(Network, NamesAndShapesItsParametersAsPyTorchDoes) {
  const Network network = buildNetwork(
      {3, 4},
      {makeFlatten, makeLinearFactory(5), makeActivationFactory(Activation::Relu), makeLayerNorm});
  std::vector<std::pair<std::string, Shape>> found;
  for (const TensorDescriptor& descriptor : network.parameterDescriptors()) {
    found.emplace_back(descriptor.name, descriptor.shape);
    EXPECT_EQ(descriptor.offset % kAlignmentFloats, 0);
  }
  const std::vector<std::pair<std::string, Shape>> expected{
      {"1.weight", {5, 12}}, {"1.bias", {5}}, {"3.weight", {5}}, {"3.bias", {5}}};
  EXPECT_EQ(found, expected);
  EXPECT_EQ(network.countParameters(), 75);
}

TEST(Network, SplitsItsLayersIntoStagesOfEvenCost) {
  const MakeLayer relu = makeActivationFactory(Activation::Relu);
  const Network network = buildNetwork(
      {300}, {relu, makeLinearFactory(100), relu, makeLinearFactory(100), makeLinearFactory(100),
              relu, makeLinearFactory(100), makeLinearFactory(2)});
  EXPECT_EQ(network.getMaxStageCount(), 5);
  EXPECT_EQ(network.partitionIntoStages(1), (std::vector<IndexRange>{{0, 8}}));
  EXPECT_EQ(network.partitionIntoStages(2), (std::vector<IndexRange>{{0, 3}, {3, 8}}));
  EXPECT_EQ(network.partitionIntoStages(5),
            (std::vector<IndexRange>{{0, 3}, {3, 4}, {4, 6}, {6, 7}, {7, 8}}));
}

TEST(Network, TheMemoryOfGpt2GrowsLinearlyWithItsContext) {
  const auto getBytes = [](size_t context) {
    const Network network = Gpt2{2, 4, 32, context, 256, context}.makeNetwork();
    return getBytesPerSample(network);
  };
  EXPECT_EQ(getBytes(8192), 8 * getBytes(1024));
}

TEST(BFloat16, RoundsToNearestEven) {
  const auto rounded = [](float value) { return fromBFloat16Bits(toBFloat16Bits(value)); };
  EXPECT_EQ(rounded(1 + 0x1p-8F), 1);
  EXPECT_EQ(rounded(1 + 0x3p-8F), 1 + 0x1p-6F);
  EXPECT_EQ(rounded(-1 - 0x1.01p-8F), -1 - 0x1p-7F);
  EXPECT_EQ(rounded(std::numeric_limits<float>::max()), INFINITY);
  EXPECT_TRUE(std::isnan(rounded(std::bit_cast<float>(0x7F800001))));
  EXPECT_TRUE(std::isnan(rounded(std::bit_cast<float>(0xFFFFFFFF))));
  for (const float value : makeRandomFloats(1, 1000)) {
    EXPECT_LE(std::abs(rounded(value) - value), std::abs(value) * 0x1p-8F);
  }
}

TEST(Network, InitializesItsWeightsFromTheSeedWithinPyTorchsBounds) {
  const Network network = buildNetwork({100}, {makeLinearFactory(50), makeLayerNorm});
  const auto initialize = [&](uint64_t seed) {
    std::vector<float> flat(network.flatSize());
    network.initializeWeights(seed, flat);
    return flat;
  };
  const std::vector<float> flat = initialize(1);
  EXPECT_EQ(flat, initialize(1));
  EXPECT_NE(flat, initialize(2));
  const auto [lowest, highest] =
      std::ranges::minmax(network.parameterDescriptors()[0].slice(std::span(flat)));
  EXPECT_NEAR(lowest, -0.1, 1e-3);
  EXPECT_NEAR(highest, 0.1, 1e-3);
  EXPECT_TRUE(haveSameBits(network.parameterDescriptors()[2].slice(std::span(flat)),
                           std::vector<float>(50, 1)));
  EXPECT_TRUE(haveSameBits(network.parameterDescriptors()[3].slice(std::span(flat)),
                           std::vector<float>(50, 0)));
}

}  // namespace
}  // namespace lockstep

#include "optim/optimizer.h"

#include <limits>
#include <thread>

#include "support/instruction_sets.h"
#include "support/values.h"

namespace lockstep {
namespace {

// The size is large enough to be split among three threads.
constexpr size_t kWeightCount = 3201 * kAlignmentFloats;
constexpr int64_t kStepCount = 6;

std::vector<OptimizerConfig> makeAllConfigs() {
  using enum OptimizerKind;
  return {{.kind = Sgd, .learningRate = 0.1},
          {.kind = Sgd, .learningRate = 0.1, .weightDecay = 0.1, .momentum = 0.9, .clipNorm = 50},
          {.kind = Sgd, .learningRate = 0.1, .momentum = 0.8, .nesterov = true},
          {.kind = Adam, .learningRate = 0.01, .weightDecay = 0.1, .epsilon = 1e-2},
          {.kind = AdamW, .learningRate = 0.01, .weightDecay = 0.1, .clipNorm = 1e6},
          {.kind = AdamW,
           .learningRate = 0.01,
           .beta1 = 0.5,
           .beta2 = 0.9,
           .clipNorm = 1,
           .schedule = {LearningRateScheduleKind::Cosine, 2, kStepCount}}};
}

// Returns the `first` and `second` arrays of a GradientSegment, whose sum is the step's gradient.
std::array<std::vector<float>, 2> makeAddends(int64_t step) {
  return {makeRandomFloats(2 * step + 1, kWeightCount),
          makeRandomFloats(2 * step + 2, kWeightCount)};
}

// Returns whether the weights are still finite.
bool stepOnce(Optimizer& optimizer, std::span<const GradientSegment> gradient,
              int64_t stepsDone = 0) {
  optimizer.prepare(0, stepsDone);
  optimizer.step(0, gradient);
  return optimizer.areWeightsFinite(0);
}

// Returns the weights and moments after training on a gradient that is split into `segmentCount`
// segments.
std::vector<float> train(Device& device, const OptimizerConfig& config, int segmentCount = 1) {
  Optimizer optimizer(device, config, {kWeightCount});
  std::ranges::copy(makeRandomFloats(0, kWeightCount), optimizer.weights().begin());
  for (int64_t step = 0; step < kStepCount; ++step) {
    auto [first, second] = makeAddends(step);
    const GradientSegment full{0, std::span(first), std::as_bytes(std::span(second)).data()};
    std::vector<GradientSegment> gradient;
    for (int index = 0; index < segmentCount; ++index) {
      const IndexRange groups = getEvenRange(kWeightCount / kAlignmentFloats, index, segmentCount);
      gradient.push_back(full[{groups.begin * kAlignmentFloats, groups.end * kAlignmentFloats}]);
    }
    EXPECT_TRUE(stepOnce(optimizer, gradient, step));
  }
  return {optimizer.state().begin(), optimizer.state().end()};
}

// Implements the algorithms in PyTorch's documentation, in double precision.
struct ReferenceWeight {
  double value = 0;
  double mean = 0;
  double meanSquare = 0;

  void update(const OptimizerConfig& config, int64_t stepsDone, double gradient) {
    const double rate = config.learningRate * config.schedule.getFactor(stepsDone);
    if (config.kind == OptimizerKind::AdamW) {
      value -= rate * config.weightDecay * value;
    } else {
      gradient += config.weightDecay * value;
    }
    if (config.kind == OptimizerKind::Sgd) {
      mean = config.momentum * mean + gradient;
      value -= rate * (config.nesterov ? gradient + config.momentum * mean : mean);
      return;
    }
    mean = config.beta1 * mean + (1 - config.beta1) * gradient;
    meanSquare = config.beta2 * meanSquare + (1 - config.beta2) * gradient * gradient;
    value -= rate * mean / (1 - std::pow(config.beta1, stepsDone + 1)) /
             (std::sqrt(meanSquare / (1 - std::pow(config.beta2, stepsDone + 1))) + config.epsilon);
  }
};

std::vector<float> trainReference(const OptimizerConfig& config) {
  std::vector<ReferenceWeight> weights;
  for (const float value : makeRandomFloats(0, kWeightCount)) weights.push_back({value});
  for (int64_t step = 0; step < kStepCount; ++step) {
    const auto addends = makeAddends(step);
    const auto gradient =
        tabulate(kWeightCount, [&](size_t i) -> double { return addends[0][i] + addends[1][i]; });
    double squares = 0;
    for (const double gradientValue : gradient) squares += gradientValue * gradientValue;
    const double scale =
        config.clipNorm > 0 ? std::min(1.0, config.clipNorm / std::sqrt(squares)) : 1;
    for (size_t i = 0; i < kWeightCount; ++i) weights[i].update(config, step, scale * gradient[i]);
  }
  return tabulate(kWeightCount, [&](size_t i) { return static_cast<float>(weights[i].value); });
}

using Update = InstructionSetTest;

TEST_P(Update, MatchesTheReferenceImplementation) {
  for (const OptimizerConfig& config : makeAllConfigs()) {
    const std::vector<float> state = train(*device_, config);
    EXPECT_TRUE(areClose(std::span(state).first(kWeightCount), trainReference(config), 2e-6F));
  }
}

TEST_P(Update, IsBitIdenticalForAnySegmentAndThreadCount) {
  // A separate thread keeps setThreadCount's OpenMP and flush-to-zero settings out of other tests.
  std::jthread([&] {
    for (const OptimizerConfig& config : makeAllConfigs()) {
      device_->setThreadCount(1);
      const std::vector<float> plain = train(*device_, config);
      EXPECT_TRUE(haveSameBits(train(*device_, config, /*segmentCount=*/7), plain));
      device_->setThreadCount(3);
      EXPECT_TRUE(haveSameBits(train(*device_, config), plain));
    }
  }).join();
}

TEST_P(Update, DecodesAGradientInFixedPoint) {
  Optimizer optimizer(*device_, {.kind = OptimizerKind::Sgd, .learningRate = 1},
                      {kAlignmentFloats});
  std::vector<int64_t> first(kAlignmentFloats, int64_t{3} << 38);
  const std::vector<int64_t> second(kAlignmentFloats, -(int64_t{1} << 40));
  EXPECT_TRUE(stepOnce(
      optimizer,
      std::array{GradientSegment{0, std::span(first), std::as_bytes(std::span(second)).data()}}));
  EXPECT_TRUE(haveSameBits(optimizer.weights(), std::vector(kAlignmentFloats, 0.25F)));
}

TEST_P(Update, ReportsAGradientThatIsNotFinite) {
  using Limits = std::numeric_limits<float>;
  for (const OptimizerConfig& config : makeAllConfigs()) {
    for (const float value : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
      Optimizer optimizer(*device_, config, {5 * kAlignmentFloats});
      std::vector<float> gradient(5 * kAlignmentFloats, 1);
      gradient[77] = value;
      EXPECT_FALSE(stepOnce(optimizer, std::array{GradientSegment{0, std::span(gradient)}}))
          << value;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Update, InstructionSetTest::getValues(), InstructionSetTest::getName);

TEST(MixedInstructionSets, ComputeBitIdenticalUpdates) {
  if (detectInstructionSet() != InstructionSet::Avx512) {
    GTEST_SKIP() << "this processor lacks AVX-512";
  }
  for (const OptimizerConfig& config : makeAllConfigs()) {
    EXPECT_TRUE(haveSameBits(train(*openCpuDevice(InstructionSet::Avx2), config),
                             train(*openCpuDevice(InstructionSet::Avx512), config)));
  }
}

TEST(LearningRateSchedule, WarmsUpAndThenDecaysTowardsZero) {
  const auto factors = [](LearningRateScheduleKind kind) {
    return tabulate(5, [kind](size_t step) {
      return static_cast<float>(
          LearningRateSchedule{kind, 2, 5}.getFactor(static_cast<int64_t>(step)));
    });
  };
  using Factors = std::vector<float>;
  EXPECT_TRUE(areClose(factors(LearningRateScheduleKind::Constant), Factors{0.5, 1, 1, 1, 1}, 0));
  EXPECT_TRUE(areClose(factors(LearningRateScheduleKind::Linear),
                       Factors{0.5, 1, 1, 2 / 3.0F, 1 / 3.0F}, 1e-7F));
  EXPECT_TRUE(
      areClose(factors(LearningRateScheduleKind::Cosine), Factors{0.5, 1, 1, 0.75, 0.25}, 1e-7F));
}

TEST(Optimizer, NamesItsMomentsAsPyTorchDoes) {
  const auto getOffsets = [](const OptimizerConfig& config) {
    std::map<std::string, size_t> offsets;
    for (const TensorDescriptor& descriptor :
         StateLayout{32}.getMomentDescriptors(config, {{"w", {3}, 16}})) {
      offsets[descriptor.name] = descriptor.offset;
    }
    return offsets;
  };
  using Offsets = std::map<std::string, size_t>;
  EXPECT_EQ(getOffsets({.kind = OptimizerKind::Sgd}), (Offsets{}));
  EXPECT_EQ(getOffsets({.kind = OptimizerKind::Sgd, .momentum = 0.9}),
            (Offsets{{"w.momentum_buffer", 48}}));
  EXPECT_EQ(getOffsets({}), (Offsets{{"w.exp_avg", 48}, {"w.exp_avg_sq", 80}}));
}

}  // namespace
}  // namespace lockstep

#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "base/host_device.h"
#include "tensor/tensor_view.h"

// The optimizers' update rules, as functors that the kernels of every device call. They use only
// operations whose results IEEE 754 specifies, so the results are bitwise identical on every
// processor.

namespace lockstep {

enum class OptimizerKind : uint8_t { Sgd, Adam, AdamW };
enum class LearningRateScheduleKind : uint8_t { Constant, Linear, Cosine };

struct LearningRateSchedule {
  LearningRateScheduleKind kind = LearningRateScheduleKind::Constant;
  int64_t warmupSteps = 0;
  int64_t totalSteps = 1;

  // Returns the multiplier of the learning rate after `stepsDone` steps.
  double getFactor(int64_t stepsDone) const {
    if (stepsDone < warmupSteps) {
      return static_cast<double>(stepsDone + 1) / static_cast<double>(warmupSteps);
    }
    const double progress = static_cast<double>(stepsDone - warmupSteps) /
                            static_cast<double>(totalSteps - warmupSteps);
    if (kind == LearningRateScheduleKind::Linear) return 1 - progress;
    if (kind == LearningRateScheduleKind::Cosine)
      return (1 + std::cos(std::numbers::pi * progress)) / 2;
    return 1;
  }
};

struct OptimizerConfig {
  OptimizerKind kind = OptimizerKind::AdamW;
  double learningRate = 1e-3;
  double weightDecay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double clipNorm = 0;  // Zero disables gradient clipping.
  LearningRateSchedule schedule;

  // Returns the number of floats of optimizer state per parameter.
  size_t momentCount() const {
    if (kind == OptimizerKind::Sgd) return momentum == 0 ? 0 : 1;
    return 2;
  }
};

// The optimizer's values that change with each step. They are in device memory, so that one CUDA
// graph serves every step.
struct StepScalars {
  // Partial sums of the gradient's squared L2 norm, for clipping. They are grouped by element index
  // modulo kAlignmentFloats, so the summation order depends neither on the vector width nor on how
  // the gradient is split.
  std::array<double, kAlignmentFloats> sumsOfSquares{};
  float learningRate = 0;
  float adamStepSize = 0;
  float adamInverseSqrtBiasCorrection = 0;  // 1 / sqrt(1 - beta2^step).

  static StepScalars compute(int64_t stepsDone, const OptimizerConfig& config) {
    const double rate = config.learningRate * config.schedule.getFactor(stepsDone);
    const auto step = static_cast<double>(stepsDone + 1);
    return {.learningRate = static_cast<float>(rate),
            .adamStepSize = static_cast<float>(rate / (1 - std::pow(config.beta1, step))),
            .adamInverseSqrtBiasCorrection =
                static_cast<float>(1 / std::sqrt(1 - std::pow(config.beta2, step)))};
  }

  LOCKSTEP_HOST_DEVICE float getClipScale(const OptimizerConfig& config) const {
    if (config.clipNorm == 0) return 1;
    double sum = 0;
    for (const double lane : sumsOfSquares) sum += lane;
    return static_cast<float>(std::fmin(1.0, config.clipNorm / (std::sqrt(sum) + 1e-6)));
  }
};

// Each functor below takes a weight and its gradient, updates the moments, and returns the new
// weight.

class SgdStep {
 public:
  LOCKSTEP_HOST_DEVICE SgdStep(const OptimizerConfig& config, const StepScalars& scalars)
      : rate_(scalars.learningRate),
        clipScale_(scalars.getClipScale(config)),
        weightDecay_(static_cast<float>(config.weightDecay)),
        momentum_(static_cast<float>(config.momentum)),
        gradientFactor_(config.nesterov ? 1 : 0),
        velocityFactor_(config.nesterov ? momentum_ : 1) {}

  LOCKSTEP_HOST_DEVICE float operator()(float weight, float gradient) const {
    return weight - rate_ * regularize(weight, gradient);
  }

  LOCKSTEP_HOST_DEVICE float operator()(float weight, float gradient, float& velocity) const {
    gradient = regularize(weight, gradient);
    velocity = momentum_ * velocity + gradient;
    return weight - rate_ * (gradientFactor_ * gradient + velocityFactor_ * velocity);
  }

 private:
  LOCKSTEP_HOST_DEVICE float regularize(float weight, float gradient) const {
    return clipScale_ * gradient + weightDecay_ * weight;
  }

  float rate_;
  float clipScale_;
  float weightDecay_;
  float momentum_;
  float gradientFactor_;
  float velocityFactor_;
};

class AdamStep {
 public:
  LOCKSTEP_HOST_DEVICE AdamStep(const OptimizerConfig& config, const StepScalars& scalars)
      : clipScale_(scalars.getClipScale(config)),
        coupledDecay_(config.kind == OptimizerKind::Adam ? static_cast<float>(config.weightDecay)
                                                         : 0),
        decayFactor_(config.kind == OptimizerKind::Adam
                         ? 1
                         : static_cast<float>(1 - scalars.learningRate * config.weightDecay)),
        oneMinusBeta1_(static_cast<float>(1 - config.beta1)),
        beta2_(static_cast<float>(config.beta2)),
        oneMinusBeta2_(static_cast<float>(1 - config.beta2)),
        epsilon_(static_cast<float>(config.epsilon)),
        stepSize_(scalars.adamStepSize),
        inverseSqrtBiasCorrection_(scalars.adamInverseSqrtBiasCorrection) {}

  LOCKSTEP_HOST_DEVICE float operator()(float weight, float gradient, float& expAvg,
                                        float& expAvgSq) const {
    gradient = clipScale_ * gradient + coupledDecay_ * weight;
    const float newExpAvg = expAvg + oneMinusBeta1_ * (gradient - expAvg);
    const float newExpAvgSq = beta2_ * expAvgSq + oneMinusBeta2_ * gradient * gradient;
    expAvg = newExpAvg;
    expAvgSq = newExpAvgSq;
    return decayFactor_ * weight -
           stepSize_ * newExpAvg / (std::sqrt(newExpAvgSq) * inverseSqrtBiasCorrection_ + epsilon_);
  }

 private:
  float clipScale_;
  float coupledDecay_;
  float decayFactor_;
  float oneMinusBeta1_;
  float beta2_;
  float oneMinusBeta2_;
  float epsilon_;
  float stepSize_;
  float inverseSqrtBiasCorrection_;
};

}  // namespace lockstep

#pragma once

#include <cmath>
#include <numbers>

#include "base/host_device.h"
#include "ops/arguments.h"

// The scalar formulas of activations and losses. `Math` supplies the device's fastest exp, tanh,
// erf and reciprocal.
namespace lockstep::formulas {

constexpr float kInverseSqrtTwo = std::numbers::sqrt2_v<float> / 2;
constexpr float kInverseSqrtTwoPi = std::numbers::inv_sqrtpi_v<float> * kInverseSqrtTwo;
// The tanh approximation of GELU equals x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear = 4 * kInverseSqrtTwoPi;
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// This ReLU propagates NaN.
constexpr float relu(float x) {
  return x < 0 ? 0 : x;
}

constexpr float reluBackward(float output, float gradOutput) {
  return output > 0 ? gradOutput : 0;
}

template <typename Math>
LOCKSTEP_DEVICE float sigmoid(float x) {
  return Math::reciprocal(1 + Math::exp(-x));
}

template <typename Math>
LOCKSTEP_DEVICE float normalCdf(float x) {
  return 0.5F + 0.5F * Math::erf(x * kInverseSqrtTwo);
}

template <typename Math>
LOCKSTEP_DEVICE float geluTanhGate(float x) {
  return sigmoid<Math>(x * (kGeluLinear + kGeluCubic * x * x));
}

template <Activation kKind, typename Math>
LOCKSTEP_DEVICE float activationForward(float x) {
  if (kKind == Activation::Relu) return relu(x);
  if (kKind == Activation::Gelu) return x * normalCdf<Math>(x);
  if (kKind == Activation::Tanh) return Math::tanh(x);
  if (kKind == Activation::Sigmoid) return sigmoid<Math>(x);
  return x * geluTanhGate<Math>(x);
}

// Returns true if activationBackward needs the input of the forward pass instead of its output.
constexpr bool savesInput(Activation kind) {
  return kind == Activation::Gelu || kind == Activation::GeluTanh;
}

// Returns the gradient with respect to the input. savesInput(kKind) says what `saved` is.
template <Activation kKind, typename Math>
LOCKSTEP_DEVICE float activationBackward(float saved, float gradOutput) {
  const float square = saved * saved;
  if (kKind == Activation::Relu) return reluBackward(saved, gradOutput);
  if (kKind == Activation::Tanh) return gradOutput * (1 - square);
  if (kKind == Activation::Sigmoid) return gradOutput * saved * (1 - saved);
  if (kKind == Activation::Gelu) {
    const float density = Math::exp(-0.5F * square) * kInverseSqrtTwoPi;
    return gradOutput * (normalCdf<Math>(saved) + saved * density);
  }
  const float gate = geluTanhGate<Math>(saved);
  return gradOutput * gate * (1 + (1 - gate) * saved * (kGeluLinear + 3 * kGeluCubic * square));
}

// Calls `visit` with `kind` as a std::integral_constant.
template <typename Visit>
constexpr void visitActivation(Activation kind, const Visit& visit) {
  using enum Activation;
  if (kind == Relu) return visit(std::integral_constant<Activation, Relu>());
  if (kind == Gelu) return visit(std::integral_constant<Activation, Gelu>());
  if (kind == Tanh) return visit(std::integral_constant<Activation, Tanh>());
  if (kind == Sigmoid) return visit(std::integral_constant<Activation, Sigmoid>());
  visit(std::integral_constant<Activation, GeluTanh>());
}

// Returns the reciprocal of the standard deviation, with PyTorch's default epsilon.
LOCKSTEP_HOST_DEVICE inline float computeRstd(float variance) {
  return 1 / std::sqrt(variance + 1e-5F);
}

// Returns the binary cross-entropy of a logit, in a form that does not overflow.
template <typename Math>
LOCKSTEP_DEVICE float binaryCrossEntropy(float logit, float target) {
  return relu(logit) - logit * target + log1pf(Math::exp(-std::fabs(logit)));
}

}  // namespace lockstep::formulas

#pragma once

#include <limits>

#include "ops/arguments.h"
#include "tensor/gradient_segment.h"
#include "tensor/lanes.h"

// Helpers with which the optimizer kernels of every device read an all-reduced gradient and select
// their update functor (SgdStep or AdamStep).
namespace lockstep {

// A fixed-point gradient is a 64-bit integer multiple of 2^-40.
constexpr float kFixedPointScale = 0x1p40F;

LOCKSTEP_HOST_DEVICE inline int64_t roundToFixedPoint(float value) {
  return static_cast<int64_t>(std::rint(value * kFixedPointScale));
}

constexpr float toFloat(int64_t sum) {
  return static_cast<float>(sum) / kFixedPointScale;
}

constexpr float toFloat(float sum) {
  return sum;
}

// Unlike std::isfinite, this function vectorizes.
LOCKSTEP_HOST_DEVICE inline bool isFinite(float value) {
  return std::fabs(value) <= std::numeric_limits<float>::max();
}

// Reads the elements of a GradientSegment as floats. With kHasSecond, `first` and `second` are the
// gradients of two ranks, and the reader returns their sum.
template <typename T, bool kHasSecond>
struct GradientReader {
  const T* first;
  const T* second;

  constexpr float operator()(size_t index) const {
    return toFloat(kHasSecond ? first[index] + second[index] : first[index]);
  }

  template <typename Lanes>
  LOCKSTEP_DEVICE auto load(Lanes lanes) const {
    return lanes.map([](T a, T b) { return toFloat(kHasSecond ? a + b : a); }, lanes.loadRaw(first),
                     lanes.loadRaw(kHasSecond ? second : first));
  }
};

// Calls `visit` with the GradientReader for `gradient`.
template <typename Visit>
void visitGradientReader(const GradientSegment& gradient, const Visit& visit) {
  const auto visitAs = [&]<typename T>(T) {
    const auto* first = reinterpret_cast<const T*>(gradient.first.data);
    const auto* second = reinterpret_cast<const T*>(gradient.second);
    if (second == nullptr) return visit(GradientReader<T, false>{first, nullptr});
    visit(GradientReader<T, true>{first, second});
  };
  if (gradient.first.type == DType::I64) return visitAs(int64_t{});
  visitAs(float{});
}

// Calls `visit` with the type of the optimizer's update functor, then the weights, then each
// moment. The pointers are advanced by `offset`.
template <typename Visit>
void visitOptimizerStep(const UpdateArgs& args, size_t offset, const Visit& visit) {
  float* weights = args.weights + offset;
  const auto getMoment = [&](size_t index) { return args.moments[index] + offset; };
  if (args.config.kind != OptimizerKind::Sgd) {
    visit(std::type_identity<AdamStep>(), weights, getMoment(0), getMoment(1));
  } else if (args.config.momentCount() == 1) {
    visit(std::type_identity<SgdStep>(), weights, getMoment(0));
  } else {
    visit(std::type_identity<SgdStep>(), weights);
  }
}

}  // namespace lockstep

#pragma once

#include "ops/portable/formulas.h"
#include "ops/portable/shapes.h"

namespace lockstep::kernels {

// Sums of the per-row loss and accuracy, before they are weighted.
struct LossTotals {
  double loss;
  double accuracy;

  constexpr LossTotals operator+(LossTotals other) const {
    return {loss + other.loss, accuracy + other.accuracy};
  }
};

// See Ops::computeLoss.
struct Loss : InputShape {
  Loss(const LossArgs& lossArgs, TensorView outputs, TensorView gradOutputs)
      : InputShape{outputs}, args(lossArgs), gradient(gradOutputs) {}

  LossArgs args;
  TensorView gradient;

  size_t byteCount() const { return 2 * input.byteCount() + args.targets.byteCount(); }

  constexpr void finish(LossTotals totals) const {
    args.sums->loss += static_cast<float>(totals.loss * args.weight);
    args.sums->accuracy += static_cast<float>(totals.accuracy * args.weight);
  }
};

// Only the first pass over a row reads device memory; the later ones find it in the cache.
struct CrossEntropy : Loss {
  static constexpr const char* kName = "crossEntropy";

  template <typename T, typename Group>
  LOCKSTEP_DEVICE LossTotals run(const Group& group, size_t row) const {
    const T* logits = input.getRow<T>(row);
    const auto label = static_cast<uint32_t>(args.targets.getRow<int32_t>(0)[row]);
    const auto labelLogit = static_cast<float>(logits[label]);
    const auto load = [&](auto lanes) { return lanes.load(logits); };
    const float largest = group.max(columns(), load);
    // Of several equal largest logits, the first is the prediction, so every logit before `label`
    // must be smaller.
    const bool isCorrect = labelLogit == largest && group.max(label, load) < largest;
    const auto exponentiate = [largest](float logit) { return Group::exp(logit - largest); };
    const float total =
        group.sum(columns(), [&](auto lanes) { return lanes.map(exponentiate, logits); });

    const float weight = args.weight * args.gradientScale;
    const auto backward = [&, scale = weight / total](float logit, uint32_t index) {
      return exponentiate(logit) * scale - (index == label ? weight : 0);
    };
    T* output = gradient.getRow<T>(row);
    group.forEach(0, columns(),
                  [&](auto lanes) { lanes.transform(output, backward, logits, ElementIndex{}); });
    group.forEachIndex(columns(), gradient.stride, [&](size_t i) { output[i] = T{}; });
    return {largest - labelLogit + std::log(total), isCorrect ? 1.0 : 0.0};
  }
};

// Binary cross-entropy or mean squared error, averaged over the columns.
struct ElementwiseLoss : Loss {
  static constexpr const char* kName = "elementwiseLoss";

  template <typename T, typename Group>
  LOCKSTEP_DEVICE LossTotals run(const Group& group, size_t row) const {
    const T* outputs = input.getRow<T>(row);
    const float* targets = args.targets.getRow<float>(0) + row * columns();
    const auto count = static_cast<float>(columns());
    const float weight = args.weight * args.gradientScale / count;
    const bool isBinary = args.kind == LossKind::BinaryCrossEntropy;
    const auto getLoss = [&](float z, float y) {
      return isBinary ? formulas::binaryCrossEntropy<Group>(z, y) : (z - y) * (z - y);
    };
    const auto getAccuracy = [&](float z, float y) {
      return isBinary && (z > 0) == (y > 0.5F) ? 1.0F : 0.0F;
    };
    const auto backward = [&](float z, float y) {
      return (isBinary ? formulas::sigmoid<Group>(z) - y : 2 * (z - y)) * weight;
    };
    const auto sums = group.sumPair(columns(), [&](auto lanes) {
      return std::pair(lanes.map(getLoss, outputs, targets),
                       lanes.map(getAccuracy, outputs, targets));
    });
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(gradient.getRow<T>(row), backward, outputs, targets);
    });
    return {sums.first / count, sums.second / count};
  }
};

}  // namespace lockstep::kernels

#include "ops/ops.h"

#include "ops/portable/kernel_call.h"

namespace lockstep {

void Ops::computeLoss(const LossArgs& args, TensorView outputs, TensorView gradient) {
  const kernels::Loss loss{args, outputs, gradient};
  if (args.kind == LossKind::CrossEntropy) return launch(kernels::CrossEntropy{loss});
  launch(kernels::ElementwiseLoss{loss});
}

void Ops::toFixedPoint(std::span<const float> values, float limit, int64_t* output, WriteMode mode,
                       int64_t* isOutOfRange) {
  launch(kernels::ToFixedPoint{{values.size()}, values.data(), limit, output, mode, isOutOfRange});
}

}  // namespace lockstep

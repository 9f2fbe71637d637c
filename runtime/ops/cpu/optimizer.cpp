#include <atomic>

#include "ops/cpu/cpu_ops.h"
#include "ops/gradient_reader.h"

namespace lockstep {
namespace {

// Reads the gradient, updates the weights with the functor `step` and checks them, in one pass.
// Returns false if an updated weight is not finite. With every optimizer, that check also detects a
// non-finite gradient. `step` is a copy that no store can alias, so it stays in registers.
template <typename Step, typename Reader, typename... Moment>
bool applyStep(const Step step, const Reader reader, size_t count, BFloat16* bf16Weights,
               float* weights, Moment*... moments) {
  uint32_t isNonFinite = 0;
  const auto run = [&](auto storeCopy) {
#pragma omp simd reduction(| : isNonFinite)
    for (size_t i = 0; i < count; ++i) {
      const float weight = step(weights[i], reader(i), moments[i]...);
      weights[i] = weight;
      storeCopy(i, weight);
      isNonFinite |= isFinite(weight) ? 0U : 1U;
    }
  };
  if (bf16Weights == nullptr) {
    run([](size_t, float) {});
  } else {
    run([=](size_t i, float weight) { bf16Weights[i].bits = toBFloat16Bits(weight); });
  }
  return isNonFinite == 0;
}

}  // namespace

void CpuOps::accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) {
  visitGradientReader(gradient, [&](const auto reader) {
    auto sumsOfSquares = scalars->sumsOfSquares;
    for (size_t first = 0; first < gradient.first.count; first += kAlignmentFloats) {
#pragma omp simd
      for (size_t lane = 0; lane < kAlignmentFloats; ++lane) {
        const double value = reader(first + lane);
        sumsOfSquares[lane] += value * value;
      }
    }
    scalars->sumsOfSquares = sumsOfSquares;
  });
}

void CpuOps::updateWeights(const UpdateArgs& args, const GradientSegment& gradient) {
  if (args.isCorrupt != nullptr && *args.isCorrupt != 0) return;
  parallelFor(gradient.first.count, 1, [&](IndexRange range, int /*task*/) {
    const GradientSegment part = gradient[range];
    BFloat16* bf16Weights = args.bf16Weights == nullptr ? nullptr : args.bf16Weights + part.offset;
    visitOptimizerStep(args, part.offset,
                       [&]<typename Step>(std::type_identity<Step>, auto*... state) {
                         visitGradientReader(part, [&](const auto reader) {
                           const Step step(args.config, *args.scalars);
                           if (applyStep(step, reader, range.size(), bf16Weights, state...)) return;
                           std::atomic_ref(*args.isNonFinite) = 1;
                         });
                       });
  });
}

}  // namespace lockstep

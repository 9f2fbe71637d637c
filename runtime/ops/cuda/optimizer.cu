// The gradient norm and the optimizer step.

#include "ops/cuda/thread_group.cuh"
#include "ops/gradient_reader.h"

namespace lockstep::cuda {
namespace {

// A thread handles one pack at a time: 4 consecutive elements (16 bytes) of each fp32 array.
constexpr size_t kOptimizerLaneCount = 4;
using OptimizerLanes = Lanes<kOptimizerLaneCount, /*kIsAligned=*/true>;

template <typename Reader>
void launchSumOfSquares(LaunchContext context, Reader reader, size_t count, double* total,
                        GridSums* gridSums) {
  const size_t packCount = count / kOptimizerLaneCount;
  const size_t blockCount =
      std::min(ceilDiv<size_t>(packCount, kBlockSize), GridSums::kMaxBlockCount);
  launchGrid(context, blockCount, [=] __device__() {
    gridDependencySync();
    double sum = 0;
    gridStrideLoop(packCount, [&](size_t pack) {
      for (const double value : reader.load(OptimizerLanes{pack * kOptimizerLaneCount})) {
        sum += value * value;
      }
    });
    sumOverGrid({sum, 0}, gridSums, [&](const std::array<double, 2>& sums) { *total += sums[0]; });
  });
}

// Clips the gradient, updates the weights and moments, and writes the bf16 weights, in one pass.
template <typename Step, typename Reader, size_t kArrayCount>
struct UpdateKernel {
  using Values = std::array<Pack<float, kOptimizerLaneCount>, kArrayCount>;

  UpdateArgs args;
  Reader reader;
  size_t packCount;
  std::array<float*, kArrayCount> arrays;  // The weights, and then each moment.
  BFloat16* bf16Weights;

  template <size_t... kMoment>
  __device__ static void apply(const Step& step, float gradient, Values& values, size_t lane,
                               std::index_sequence<kMoment...>) {
    values[0][lane] = step(values[0][lane], gradient, values[1 + kMoment][lane]...);
  }

  __device__ void operator()() const {
    gridDependencySync();
    if (args.isCorrupt != nullptr && *args.isCorrupt != 0) return;
    const Step step(args.config, *args.scalars);
    gridStrideLoop(packCount, [&](size_t pack) {
      const OptimizerLanes lanes{pack * kOptimizerLaneCount};
      const auto gradient = reader.load(lanes);
      Values values;
      for (size_t i = 0; i < kArrayCount; ++i) values[i] = lanes.loadRaw(arrays[i]);
      bool areFinite = true;
      OptimizerLanes::forEach([&](size_t lane) {
        apply(step, gradient[lane], values, lane, std::make_index_sequence<kArrayCount - 1>());
        areFinite &= isFinite(values[0][lane]);
      });
      for (size_t i = 0; i < kArrayCount; ++i) lanes.storeRaw(arrays[i], values[i]);
      if (bf16Weights != nullptr) lanes.store(bf16Weights, values[0]);
      if (!areFinite) *args.isNonFinite = 1;
    });
  }
};

}  // namespace

void CudaOps::accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) {
  visitGradientReader(gradient, [&](auto reader) {
    launchSumOfSquares(getContext(), reader, gradient.first.count, scalars->sumsOfSquares.data(),
                       gridSums_.data());
  });
}

void CudaOps::updateWeights(const UpdateArgs& args, const GradientSegment& gradient) {
  const LaunchContext context = getContext();
  const size_t packCount = gradient.first.count / kOptimizerLaneCount;
  BFloat16* bf16Weights =
      args.bf16Weights == nullptr ? nullptr : args.bf16Weights + gradient.offset;
  visitOptimizerStep(args, gradient.offset,
                     [&]<typename Step>(std::type_identity<Step>, auto*... state) {
                       const std::array arrays{state...};
                       visitGradientReader(gradient, [&]<typename Reader>(Reader reader) {
                         launchGrid(context, getBlockCount(context, packCount),
                                    UpdateKernel<Step, Reader, sizeof...(state)>{
                                        args, reader, packCount, arrays, bf16Weights});
                       });
                     });
}

}  // namespace lockstep::cuda

#include "ops/profiling_ops.h"

#include "base/error.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

ComputeUnit getGemmUnit(TensorView operand) {
  return operand.dtype == DType::BF16 ? ComputeUnit::TensorCores : ComputeUnit::Fp32;
}

void addGemmCost(CallCost& cost, const GemmArgs& gemm) {
  cost.shape +=
      fmt::format("{}{}x{}x{} {}{}", cost.shape.empty() ? "" : ", ", gemm.c.rows, gemm.c.columns,
                  gemm.k(), gemm.a.isTransposed ? 'T' : 'N', gemm.b.isTransposed ? 'T' : 'N');
  cost.byteCount += gemm.a.tensor.byteCount() + gemm.b.tensor.byteCount() +
                    (gemm.mode == WriteMode::Accumulate ? 2 : 1) * gemm.c.byteCount();
  cost.flopCount += 2 * gemm.c.size() * gemm.k();
  cost.unit = getGemmUnit(gemm.a.tensor);
}

// The causal mask halves the FLOPs of each of the `gemmCount` GEMMs. Each of `passCount` passes
// over memory reads or writes QKV and the output, or their gradients.
CallCost getAttentionCost(std::string name, const AttentionArgs& args, size_t gemmCount,
                          size_t passCount, ComputeUnit unit) {
  return {std::move(name),
          fmt::format("{}x{}x{}x{}", args.sampleCount(), args.headCount, args.sequenceLength,
                      args.headDim()),
          /*isLibraryCall=*/true,
          passCount * (args.qkv.byteCount() + args.output.byteCount()),
          gemmCount * args.output.size() * args.sequenceLength,
          unit};
}

}  // namespace

ProfilingOps::ProfilingOps(Device& device, Accelerator* gpu)
    : GpuOps(device),
      gpu_(gpu),
      gpuOps_(gpu == nullptr ? nullptr : dynamic_cast<GpuOps*>(&gpu->ops())) {
  if (gpu != nullptr && gpuOps_ == nullptr) {
    throw InputError("cannot profile on this GPU: its module does not implement GpuOps");
  }
}

void ProfilingOps::reset(size_t timedCallCount) {
  calls_.clear();
  timestamps_.reset();
  if (timedCallCount == 0) return;
  timestamps_ = std::make_unique<PinnedArray<std::array<int64_t, 2>>>(*gpu_, timedCallCount);
}

double ProfilingOps::getSeconds(size_t callIndex) const {
  const auto [begin, end] = (*timestamps_)[callIndex];
  return 1e-9 * static_cast<double>(end - begin);
}

void ProfilingOps::record(CallCost cost, const std::function<void(GpuOps&)>& run) {
  const size_t index = calls_.size();
  calls_.push_back(std::move(cost));
  if (gpu_ == nullptr) return;
  const bool isTimed = timestamps_ != nullptr && index < timestamps_->span().size();
  if (isTimed) gpu_->writeTimestamp(Stream::Compute, (*timestamps_)[index].data());
  run(*gpuOps_);
  if (isTimed) gpu_->writeTimestamp(Stream::Compute, &(*timestamps_)[index][1]);
}

void ProfilingOps::launch(const KernelCall& call) {
  const auto getCost = []<typename Kernel>(const Kernel& kernel) {
    return CallCost{.name = Kernel::kName,
                    .shape = fmt::format("{}x{}", kernel.rows(), kernel.columns()),
                    .byteCount = kernel.byteCount()};
  };
  record(std::visit(getCost, call.kernel), [&](GpuOps& ops) { ops.launch(call); });
}

void ProfilingOps::gatherRows(std::span<const size_t> rowIndices,
                              const std::array<GatherArgs, 2>& gathers) {
  CallCost cost{"gatherRows", fmt::format("{}x{}", rowIndices.size(), gathers[0].output.columns)};
  for (const GatherArgs& gather : gathers) {
    cost.byteCount +=
        gather.output.byteCount() + gather.output.size() * getElementSize(gather.table.type);
  }
  record(cost, [&](GpuOps& ops) { ops.gatherRows(rowIndices, gathers); });
}

void ProfilingOps::accumulateSquaredNorm(const GradientSegment& gradient, StepScalars* scalars) {
  record({.name = "gradientNorm",
          .shape = std::to_string(gradient.first.count),
          .byteCount = gradient.first.bytes().size()},
         [&](GpuOps& ops) { ops.accumulateSquaredNorm(gradient, scalars); });
}

void ProfilingOps::updateWeights(const UpdateArgs& args, const GradientSegment& gradient) {
  const size_t stateBytes = 2 * (1 + args.config.momentCount()) * sizeof(float) +
                            (args.bf16Weights == nullptr ? 0 : sizeof(BFloat16));
  record({.name = "optimizer",
          .shape = std::to_string(gradient.first.count),
          .byteCount = gradient.first.bytes().size() + gradient.first.count * stateBytes},
         [&](GpuOps& ops) { ops.updateWeights(args, gradient); });
}

void ProfilingOps::smallGemms(std::span<const GemmArgs> gemms) {
  CallCost cost{"smallGemms"};
  for (const GemmArgs& gemm : gemms) addGemmCost(cost, gemm);
  record(cost, [&](GpuOps& ops) { ops.smallGemms(gemms); });
}

bool ProfilingOps::tryGemm(const GemmArgs& gemm) {
  CallCost cost{.name = "cuBLASLt gemm", .isLibraryCall = true};
  addGemmCost(cost, gemm);
  bool isSupported = true;
  record(cost, [&](GpuOps& ops) { isSupported = ops.tryGemm(gemm); });
  if (!isSupported) calls_.pop_back();
  return isSupported;
}

void ProfilingOps::batchedGemm(const BatchedGemmArgs& gemm) {
  const size_t count = gemm.outerCount * gemm.innerCount;
  record({"cuBLASLt batchedGemm", fmt::format("{} of {}x{}x{}", count, gemm.m, gemm.n, gemm.k),
          /*isLibraryCall=*/true,
          count * (gemm.m * gemm.k + gemm.k * gemm.n + gemm.m * gemm.n) * sizeof(float),
          2 * count * gemm.m * gemm.n * gemm.k},
         [&](GpuOps& ops) { ops.batchedGemm(gemm); });
}

void ProfilingOps::convolve(const ConvolutionCall& call) {
  constexpr std::array kNames{"cuDNN convForward", "cuDNN convDgrad", "cuDNN convWgrad"};
  const ImageShape input = call.shape.input;
  record({kNames.at(std::to_underlying(call.pass)),
          fmt::format("{}x{}x{}x{} to {}", input.samples, input.height, input.width, input.channels,
                      call.shape.output.channels),
          /*isLibraryCall=*/true, call.x.byteCount() + call.filter.byteCount() + call.y.byteCount(),
          2 * call.y.rows * call.filter.size(), getGemmUnit(call.x)},
         [&](GpuOps& ops) { ops.convolve(call); });
}

bool ProfilingOps::planFusedAttention(const AttentionArgs& args) {
  return gpuOps_ == nullptr || gpuOps_->planFusedAttention(args);
}

void ProfilingOps::fusedAttentionForward(const AttentionArgs& args) {
  record(getAttentionCost("cuDNN attentionForward", args, 2, 1, ComputeUnit::AttentionForward),
         [&](GpuOps& ops) { ops.fusedAttentionForward(args); });
}

void ProfilingOps::fusedAttentionBackward(const AttentionArgs& args,
                                          const AttentionGradients& gradients) {
  record(getAttentionCost("cuDNN attentionBackward", args, 5, 2, ComputeUnit::AttentionBackward),
         [&](GpuOps& ops) { ops.fusedAttentionBackward(args, gradients); });
}

SortedTokens ProfilingOps::sortTokens(TensorView tokens, size_t vocabularySize) {
  SortedTokens sorted{};
  record({"CUB radixSort", std::to_string(tokens.size()), /*isLibraryCall=*/true,
          4 * tokens.byteCount()},
         [&](GpuOps& ops) { sorted = ops.sortTokens(tokens, vocabularySize); });
  return sorted;
}

void ProfilingOps::runConcurrently(const std::function<void()>& first,
                                   const std::function<void()>& second) {
  first();
  second();
}

}  // namespace lockstep

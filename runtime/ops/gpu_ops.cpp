#include "ops/gpu_ops.h"

#include "base/error.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

bool isSmallGemm(const GemmArgs& gemm) {
  constexpr size_t kMaxMacs = size_t{1} << 26;
  constexpr size_t kMaxK = 4096;
  return gemm.a.tensor.dtype == DType::F32 && gemm.k() <= kMaxK &&
         gemm.c.size() * gemm.k() <= kMaxMacs;
}

bool canFuseAttention(const AttentionArgs& args) {
  constexpr size_t kMaxHeadDim = 128;
  // cuDNN needs 16-byte alignment of each head, and of each sample's fp32 softmax statistics.
  const bool isAligned = args.headDim() % 8 == 0 && args.sequenceLength * args.headCount % 4 == 0;
  return args.qkv.dtype == DType::BF16 && isAligned && args.headDim() <= kMaxHeadDim;
}

// cuDNN's deterministic backward pass stores the bf16 gradient of all attention scores.
size_t getFusedWorkspaceBytesPerSample(const AttentionArgs& args) {
  const auto paddedLength = roundUp<size_t>(args.sequenceLength, 128);
  return args.headCount * paddedLength * paddedLength * sizeof(BFloat16);
}

// Splits the batch evenly into the fewest calls whose workspace stays under a limit.
size_t getSamplesPerAttentionCall(const AttentionArgs& args) {
  constexpr size_t kMaxWorkspaceBytes = size_t{512} << 20;
  if (!canFuseAttention(args)) return args.sampleCount();
  const size_t maxCount =
      std::max<size_t>(kMaxWorkspaceBytes / getFusedWorkspaceBytesPerSample(args), 1);
  return ceilDiv(args.sampleCount(), ceilDiv(args.sampleCount(), maxCount));
}

// Calls `visit` with the arguments and the token rows of each attention call of the batch.
void forEachAttentionCall(const AttentionArgs& args,
                          const std::function<void(const AttentionArgs&, IndexRange)>& visit) {
  forEachSampleGroup(args, getSamplesPerAttentionCall(args), [&](IndexRange rows) {
    visit({args.qkv.sliceRows(rows), args.output.sliceRows(rows),
           args.logSumExp + rows.begin * args.headCount, args.sequenceLength, args.headCount},
          rows);
  });
}

}  // namespace

size_t GpuOps::getAttentionWorkspaceBytes(const AttentionArgs& args) {
  return canFuseAttention(args)
             ? getSamplesPerAttentionCall(args) * getFusedWorkspaceBytesPerSample(args)
             : BlockwiseAttention::getWorkspaceBytes(args, BlockwiseAttention::kGpuBlockSize);
}

GpuOps::GpuOps(Device& device)
    : blockwiseAttention_(
          device, *this, [this](const BatchedGemmArgs& gemm) { batchedGemm(gemm); },
          BlockwiseAttention::kGpuBlockSize),
      filter_(device),
      gradFilter_(device),
      segmentSums_(device) {}

void GpuOps::runGemm(const GemmArgs& gemm) {
  if (tryGemm(gemm)) return;
  // cuBLASLt lacks epilogues for some sizes that are not multiples of 16 bytes, so retry without
  // the epilogue, and apply the bias and the ReLU in a separate kernel.
  if (!gemm.bias || !tryGemm({gemm.a, gemm.b, gemm.c})) {
    throw InputError("cuBLASLt has no algorithm for a GEMM with m={}, n={}, k={}", gemm.c.rows,
                     gemm.c.columns, gemm.k());
  }
  launch(kernels::AddBias{{gemm.c}, gemm.bias, gemm.c, gemm.appliesRelu});
}

void GpuOps::linearForward(const LinearArgs& args, TensorView output) {
  const GemmArgs gemm{.a = {args.input},
                      .b = {args.weight, args.layout == WeightLayout::OutIn},
                      .c = output,
                      .bias = args.bias,
                      .appliesRelu = args.relu.forwardOnOutput};
  if (isSmallGemm(gemm)) return smallGemms({&gemm, 1});
  runGemm(gemm);
}

void GpuOps::linearBackward(const LinearArgs& args, const LayerGradients& gradients) {
  const bool isInOut = args.layout == WeightLayout::InOut;
  GemmArgs wgrad{.a = {isInOut ? args.input : gradients.output, /*isTransposed=*/true},
                 .b = {isInOut ? gradients.output : args.input},
                 .c = args.weight.withFloats(gradients.weight),
                 .mode = gradients.mode};
  GemmArgs dgrad{.a = {gradients.output}, .b = {args.weight, isInOut}, .c = gradients.input};
  const auto computeBiasGradient = [&] {
    if (gradients.bias == nullptr) return;
    launch(kernels::BiasGradient{{{gradients.output}}, {gradients.bias, gradients.mode}});
  };

  if (isSmallGemm(wgrad) && (!gradients.input || isSmallGemm(dgrad))) {
    if (isInOut) computeBiasGradient();
    wgrad.rowSums = isInOut ? nullptr : gradients.bias;
    if (args.relu.backwardOnInput) dgrad.reluOutput = args.input.getRow<float>(0);
    const std::array gemms{wgrad, dgrad};
    return smallGemms(std::span(gemms).first(gradients.input ? 2 : 1));
  }

  // Run dgrad and wgrad on separate streams, so that each uses the SMs that the other leaves idle.
  runConcurrently(
      [&] {
        computeBiasGradient();
        if (!gradients.input) return;
        runGemm(dgrad);
        if (args.relu.backwardOnInput) {
          launch(kernels::ReluBackward{{gradients.input, gradients.input}, args.input});
        }
      },
      [&] { runGemm(wgrad); });
}

TensorView GpuOps::convertFilter(const ConvolutionArgs& args) {
  const size_t channels = args.shape.input.channels;
  if (channels == 1 || args.shape.kernelSize == 1) return args.weight;
  const TensorView filter =
      args.weight.withData(filter_.reserve<std::byte>(args.weight.byteCount()));
  launch(kernels::Transpose{{args.weight}, channels, filter});
  return filter;
}

void GpuOps::convolutionForward(const ConvolutionArgs& args, TensorView output) {
  convolve({ConvolutionPass::Forward, args.shape, args.input, convertFilter(args), output});
  launch(kernels::AddBias{{output}, args.bias, output, args.relu.forwardOnOutput});
}

void GpuOps::convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) {
  const ConvolutionShape& shape = args.shape;
  const TensorView gradFilter =
      args.weight.withData(gradFilter_.reserve<std::byte>(args.weight.byteCount()));
  runConcurrently(
      [&] {
        launch(kernels::BiasGradient{{{gradients.output}}, {gradients.bias, gradients.mode}});
        if (!gradients.input) return;
        convolve({ConvolutionPass::Dgrad, shape, gradients.input, convertFilter(args),
                  gradients.output});
        if (args.relu.backwardOnInput) {
          launch(kernels::ReluBackward{{gradients.input, gradients.input}, args.input});
        }
      },
      [&] {
        convolve({ConvolutionPass::Wgrad, shape, args.input, gradFilter, gradients.output});
        launch(kernels::Transpose{{gradFilter},
                                  shape.kernelSize * shape.kernelSize,
                                  args.weight.withFloats(gradients.weight),
                                  gradients.mode});
      });
}

void GpuOps::attentionForward(const AttentionArgs& args) {
  forEachAttentionCall(args, [&](const AttentionArgs& part, IndexRange /*rows*/) {
    if (canFuseAttention(part) && planFusedAttention(part)) return fusedAttentionForward(part);
    blockwiseAttention_.forward(part);
  });
}

void GpuOps::attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) {
  forEachAttentionCall(args, [&](const AttentionArgs& part, IndexRange rows) {
    const AttentionGradients partGradients{gradients.output.sliceRows(rows),
                                           gradients.qkv.sliceRows(rows)};
    if (canFuseAttention(part) && planFusedAttention(part)) {
      return fusedAttentionBackward(part, partGradients);
    }
    blockwiseAttention_.backward(part, partGradients);
  });
}

void GpuOps::embeddingBackward(TensorView tokens, TensorView gradOutput, TensorView gradTable) {
  const SortedTokens sorted = sortTokens(tokens, gradTable.rows);
  kernels::TokenSegmentSums segments{{gradOutput}, sorted, nullptr};
  if (segments.rows() > 0) {
    segments.segmentSums = segmentSums_.reserve<float>(segments.rows() * segments.columns());
    launch(segments);
  }
  launch(kernels::TokenEmbeddingBackward{{gradOutput}, sorted, gradTable, segments.segmentSums});
}

}  // namespace lockstep

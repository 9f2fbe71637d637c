// Linear layers and convolutions, on oneDNN or, without AVX-512, on Avx2Gemm.

#include <omp.h>

#include "ops/cpu/cpu_ops.h"
#include "ops/cpu/transpose.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {

OneDnn& CpuOps::getOneDnn() {
  // The cached oneDNN primitives are specific to a thread count, so discard them when it changes.
  if (std::exchange(oneDnnThreadCount_, device_.threadCount()) != device_.threadCount()) {
    oneDnn_.emplace(device_);
  }
  return *oneDnn_;
}

TensorView CpuOps::getFloatBuffer(TensorView tensor, Buffer buffer) {
  if (tensor.dtype == DType::F32 || !tensor) return tensor;
  return tensor.withFloats(buffers_[buffer].reserve<float>(tensor.size()));
}

TensorView CpuOps::convertToFloat(TensorView tensor, Buffer buffer) {
  const TensorView converted = getFloatBuffer(tensor, buffer);
  if (converted.data != tensor.data) launch(kernels::Copy{{tensor, converted}});
  return converted;
}

TensorView CpuOps::prepareOperand(TensorView tensor, Buffer buffer) {
  return !kUsesAvx2Gemm && __builtin_cpu_supports("avx512bf16") ? tensor
                                                                : convertToFloat(tensor, buffer);
}

void CpuOps::finishGradInput(TensorView computed, TensorView gradInput, TensorView input,
                             bool appliesMask) {
  if (computed.data != gradInput.data) launch(kernels::Copy{{computed, gradInput}});
  if (appliesMask) launch(kernels::ReluBackward{{gradInput, gradInput}, input});
}

void CpuOps::transpose(TensorView source, TensorView destination) const {
  parallelFor(source.rows, source.columns,
              [&](IndexRange rows, int /*task*/) { transposeRows(source, rows, destination); });
}

void CpuOps::gemm(bool usesAvx2, GemmOperand a, GemmOperand b, TensorView c,
                  const GemmEpilogue& epilogue) {
  if (!usesAvx2) return getOneDnn().gemm(a, b, c, epilogue.mode);
  // Each task computes a range of the longer side of the result.
  constexpr size_t kMacsPerElement = 32;  // 32 multiply-adds cost about one elementwise operation.
  const size_t lengthK = a.isTransposed ? a.tensor.rows : a.tensor.columns;
  const bool splitsRows = c.rows >= c.columns;
  const auto [shortSide, longSide] = std::minmax(c.rows, c.columns);
  createAvx2Gemms();
  parallelFor(longSide, shortSide * lengthK / kMacsPerElement, [&](IndexRange range, size_t task) {
    if (range.size() == 0) return;
    const IndexRange rows = splitsRows ? range : IndexRange{0, c.rows};
    const IndexRange columns = splitsRows ? IndexRange{0, c.columns} : range;
    avx2Gemms_[task].multiply(
        sliceOperand(a, rows, {0, lengthK}), sliceOperand(b, {0, lengthK}, columns),
        sliceOperand({c}, rows, columns).tensor,
        epilogue.advance(rows.begin * c.stride + columns.begin, columns.begin));
  });
}

void CpuOps::createAvx2Gemms() {
  while (std::ssize(avx2Gemms_) < device_.threadCount()) avx2Gemms_.emplace_back(device_);
}

void CpuOps::batchedGemm(const BatchedGemmArgs& batch) {
  if (kUsesAvx2Gemm) createAvx2Gemms();
  const auto runEntry = [&](size_t index, size_t thread) {
    const size_t outer = index / batch.innerCount;
    const size_t inner = index % batch.innerCount;
    if (!kUsesAvx2Gemm) return OneDnn::runBatchEntry(batch, outer, inner);
    const auto select = [&](StridedBatch matrices, size_t rows, size_t columns) {
      if (matrices.isTransposed) std::swap(rows, columns);
      return GemmOperand{
          {matrices.select(outer, inner).data, DType::F32, rows, columns, matrices.rowStride},
          matrices.isTransposed};
    };
    avx2Gemms_[thread].multiply(
        select(batch.a, batch.m, batch.k), select(batch.b, batch.k, batch.n),
        select(batch.c, batch.m, batch.n).tensor, {batch.mode, batch.scale});
  };
#pragma omp parallel for num_threads(device_.threadCount())
  for (size_t i = 0; i < batch.outerCount * batch.innerCount; ++i) {
    runEntry(i, static_cast<size_t>(omp_get_thread_num()));
  }
}

void CpuOps::linearForward(const LinearArgs& args, TensorView output) {
  const TensorView input = prepareOperand(args.input, Input);
  const TensorView weight = prepareOperand(args.weight, Weight);
  const TensorView result = getFloatBuffer(output, Result);
  const bool isOutIn = args.layout == WeightLayout::OutIn;
  const bool usesAvx2 = usesAvx2Gemm(args);

  // Avx2Gemm and oneDNN both repack their second operand on each call. If the weight is much larger
  // than the batch, it is cheaper to transpose the batch and pass the weight as the first operand.
  const size_t batchFloats = input.size() + output.size();
  const bool suitsTransposition = usesAvx2 ? input.rows <= 64 : input.rows >= kAlignmentFloats;
  if (isOutIn && input.dtype == DType::F32 && suitsTransposition &&
      2 * batchFloats < weight.size()) {
    auto* memory = buffers_[Transposed].reserve<float>(batchFloats);
    const TensorView transposedInput{memory, DType::F32, input.columns, input.rows};
    const TensorView transposedResult{memory + input.size(), DType::F32, output.columns,
                                      input.rows};
    if (!usesAvx2) transpose(input, transposedInput);
    gemm(usesAvx2, {weight}, usesAvx2 ? GemmOperand{input, true} : GemmOperand{transposedInput},
         transposedResult, {});
    transpose(transposedResult, result);
  } else if (usesAvx2 && output.dtype == DType::F32) {
    return gemm(usesAvx2, {input}, {weight, isOutIn}, output,
                {.bias = args.bias.getRow<float>(0), .appliesRelu = args.relu.forwardOnOutput});
  } else {
    gemm(usesAvx2, {input}, {weight, isOutIn}, result, {});
  }
  if (args.bias || result.data != output.data) {
    launch(kernels::AddBias{{result}, args.bias, output, args.relu.forwardOnOutput});
  }
}

void CpuOps::linearBackward(const LinearArgs& args, const LayerGradients& gradients) {
  const bool isInOut = args.layout == WeightLayout::InOut;
  const bool usesAvx2 = usesAvx2Gemm(args);
  const TensorView gradOutput = prepareOperand(gradients.output, GradOutput);
  const TensorView input = prepareOperand(args.input, Input);
  if (gradients.input) {
    const TensorView result = getFloatBuffer(gradients.input, Result);
    const bool fusesMask = usesAvx2 && args.relu.backwardOnInput;
    gemm(usesAvx2, {gradOutput}, {prepareOperand(args.weight, Weight), isInOut}, result,
         {.reluOutput = fusesMask ? input.getRow<float>(0) : nullptr});
    finishGradInput(result, gradients.input, args.input, args.relu.backwardOnInput && !fusesMask);
  }
  if (gradients.bias != nullptr) {
    launch(kernels::BiasGradient{{{gradients.output}}, {gradients.bias, gradients.mode}});
  }
  gemm(usesAvx2, {isInOut ? input : gradOutput, /*isTransposed=*/true},
       {isInOut ? gradOutput : input}, args.weight.withFloats(gradients.weight), {gradients.mode});
}

void CpuOps::convolutionForward(const ConvolutionArgs& args, TensorView output) {
  const TensorView result = getFloatBuffer(output, Result);
  const ConvolutionArgs prepared{args.shape, prepareOperand(args.input, Input),
                                 convertToFloat(args.weight, Weight),
                                 convertToFloat(args.bias, Bias), args.relu};
  if (usesAvx2Convolution()) {
    avx2Convolution_.forward(prepared, result);
  } else {
    getOneDnn().convolutionForward(prepared, result);
  }
  if (result.data != output.data) launch(kernels::Copy{{result, output}});
}

void CpuOps::convolutionBackward(const ConvolutionArgs& args, const LayerGradients& gradients) {
  const TensorView result = getFloatBuffer(gradients.input, Result);
  const ConvolutionArgs prepared{args.shape, prepareOperand(args.input, Input),
                                 convertToFloat(args.weight, Weight), args.bias, args.relu};
  const LayerGradients preparedGradients{prepareOperand(gradients.output, GradOutput), result,
                                         gradients.weight, gradients.bias, gradients.mode};
  if (usesAvx2Convolution()) {
    avx2Convolution_.backward(prepared, preparedGradients);
  } else {
    getOneDnn().convolutionBackward(prepared, preparedGradients);
  }
  if (!gradients.input) return;
  finishGradInput(result, gradients.input, args.input,
                  args.relu.backwardOnInput && !usesAvx2Convolution());
}

}  // namespace lockstep

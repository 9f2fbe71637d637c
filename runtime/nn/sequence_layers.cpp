// Layers whose samples are sequences of tokens.

#include <bit>

#include "nn/layers.h"
#include "ops/gpu_ops.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

// A GEMM dimension that is not a multiple of 8 cannot use the fast tensor-core kernels, and a
// multiple of 128 avoids partial tiles. The padding rows of the token embedding get a zero
// gradient, so they stay 0.
size_t padVocabulary(size_t vocabularySize) {
  return roundUp<size_t>(vocabularySize, 128);
}

// [sequence length] -> [sequence length, width].
class EmbeddingLayer final : public Layer {
 public:
  using Layer::Layer;

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().launch(kernels::EmbeddingForward{viewTokens(context), context.parameters[0].master,
                                                  context.parameters[1].master,
                                                  viewEmbeddings(context.output, context)});
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    for (size_t i = 0; i < gradients.parameters.size(); ++i) {
      if (gradients.parameters[i].mode == WriteMode::Accumulate) continue;
      device.fillZero(gradients.parameters[i].data,
                      countElements(info().parameters[i].shape) * sizeof(float));
    }
    const TensorView gradOutput = viewEmbeddings(gradients.output, context);
    const Shape& tableShape = info().parameters[0].shape;
    device.ops().embeddingBackward(
        viewTokens(context), gradOutput,
        {gradients.parameters[0].data, DType::F32, tableShape[0], tableShape[1]});
    // The position embedding acts as a bias that is added to each sequence.
    device.ops().launch(
        kernels::BiasGradient{{{gradOutput.reshape(countElements(info().output))}},
                              {gradients.parameters[1].data, WriteMode::Accumulate}});
  }

 private:
  TensorView viewTokens(const LayerContext& context) const {
    return {context.input, DType::I32, context.sampleCount, info().input.front()};
  }
  TensorView viewEmbeddings(void* data, const LayerContext& context) const {
    return {data, context.dtype, context.sampleCount * info().output[0], info().output[1]};
  }
};

// [sequence length, 3 * width] -> [sequence length, width].
class AttentionLayer final : public Layer {
 public:
  AttentionLayer(LayerInfo info, size_t headCount)
      : Layer(std::move(info)), headCount_(headCount) {}

  size_t getSavedBytes(size_t sampleCount, DType /*dtype*/) const override {
    return sampleCount * headCount_ * rowsPerSample() * sizeof(float);
  }

  size_t getWorkspaceBytes(size_t sampleCount, DType dtype, bool isOnGpu) const override {
    const AttentionArgs args = makeArgs({{sampleCount}, dtype});
    return isOnGpu ? GpuOps::getAttentionWorkspaceBytes(args)
                   : BlockwiseAttention::getWorkspaceBytes(args, BlockwiseAttention::kCpuBlockSize);
  }

  void forward(Device& device, const LayerContext& context) const override {
    device.ops().attentionForward(makeArgs(context));
  }

  void backward(Device& device, const LayerContext& context,
                const GradientContext& gradients) const override {
    device.ops().attentionBackward(makeArgs(context), {viewOutput(gradients.output, context),
                                                       viewInput(gradients.input, context)});
  }

 private:
  AttentionArgs makeArgs(const LayerContext& context) const {
    return {viewInput(context.input, context), viewOutput(context.output, context),
            static_cast<float*>(context.saved), rowsPerSample(), headCount_};
  }

  size_t headCount_;
};

// [sequence length, width] -> [sequence length, vocabulary]. The logits are materialized for one
// chunk of rows at a time. The loss kernel overwrites them with their gradient, which is
// backpropagated before the next chunk.
class TiedHeadLayer final : public Layer {
 public:
  using Layer::Layer;

  size_t getSavedBytes(size_t sampleCount, DType dtype) const override {
    return std::min(sampleCount * rowsPerSample(), getChunkRowCount(dtype)) * getRowBytes(dtype);
  }

  void computeLoss(Device& device, const LayerContext& context, const LossArgs& loss,
                   const GradientContext* gradients) const override {
    Ops& ops = device.ops();
    const size_t vocabularySize = info().output.back();
    const TensorView input = viewInput(context.input, context);
    const TensorView weight{context.parameters[0].compute, context.dtype,
                            padVocabulary(vocabularySize), input.columns};
    const size_t chunkRowCount = getChunkRowCount(context.dtype);
    for (size_t row = 0; row < input.rows; row += chunkRowCount) {
      const IndexRange rows{row, std::min(row + chunkRowCount, input.rows)};
      const LinearArgs linear{input.sliceRows(rows), weight};
      const TensorView padded{context.saved, context.dtype, rows.size(), weight.rows};
      const TensorView logits{padded.data, padded.dtype, padded.rows, vocabularySize,
                              padded.stride};
      LossArgs chunkLoss = loss;
      chunkLoss.targets = loss.targets.reshape(1).sliceRows(rows);

      ops.linearForward(linear, padded);
      ops.computeLoss(chunkLoss, logits, logits);
      if (gradients == nullptr) continue;
      const ParameterGradient gradWeight = gradients->parameters[0];
      ops.linearBackward(
          linear, {padded, viewInput(gradients->input, context).sliceRows(rows), gradWeight.data,
                   nullptr, row == 0 ? gradWeight.mode : WriteMode::Accumulate});
    }
  }

 private:
  size_t getRowBytes(DType dtype) const {
    return padVocabulary(info().output.back()) * getElementSize(dtype);
  }

  size_t getChunkRowCount(DType dtype) const {
    constexpr size_t kMaxChunkBytes = size_t{1} << 30;
    constexpr size_t kMaxRowCount = 8192;  // More rows do not make the GEMMs faster.
    return std::bit_floor(std::clamp<size_t>(kMaxChunkBytes / getRowBytes(dtype), 1, kMaxRowCount));
  }
};

}  // namespace

LayerPointer makeEmbedding(size_t sequenceLength, Parameter tokenTable, Parameter positionTable) {
  const size_t vocabularySize = tokenTable.shape[0];
  const size_t width = tokenTable.shape[1];
  tokenTable.paddingCount = (padVocabulary(vocabularySize) - vocabularySize) * width;
  return std::make_unique<EmbeddingLayer>(
      LayerInfo{.input = {sequenceLength},
                .output = {sequenceLength, width},
                .parameters = {std::move(tokenTable), std::move(positionTable)},
                .takesTokens = true});
}

LayerPointer makeCausalAttention(const Shape& input, size_t headCount) {
  const size_t sequenceLength = input.front();
  const size_t width = input.back() / 3;
  return std::make_unique<AttentionLayer>(
      LayerInfo{.input = input,
                .output = {sequenceLength, width},
                .macsPerSample = countElements({sequenceLength, sequenceLength, width})},
      headCount);
}

LayerPointer makeTiedHead(const Shape& input, size_t vocabularySize, const std::string& tableName) {
  return std::make_unique<TiedHeadLayer>(
      LayerInfo{.input = input,
                .output = {input.front(), vocabularySize},
                .kind = LayerKind::LossHead,
                .parameters = {{.name = "weight",
                                .shape = {vocabularySize, input.back()},
                                .aliasOf = tableName}},
                .macsPerSample = countElements({countElements(input), vocabularySize})});
}

}  // namespace lockstep

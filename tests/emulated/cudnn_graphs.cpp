// A CPU implementation of CudnnGraphs: reference convolution and attention in place of cuDNN.

#include "ops/cuda/cudnn_graphs.h"

#include <cmath>

#include "emulated/elements.h"
#include "emulated/stream.h"

namespace lockstep::cuda {
namespace {

using emulated::loadElement;
using emulated::storeElement;

// Forward, dgrad and wgrad iterate over the same index triples of y, x and the filter. Each pass
// accumulates the product of its two input tensors' elements into the third tensor.
void runReferenceConvolution(const ConvolutionCall& call) {
  const auto& [x, y, kernelSize, stride, padding] = call.shape;
  const std::array tensors{call.y, call.x, call.filter};  // The result of each ConvolutionPass.
  const size_t resultIndex = std::to_underlying(call.pass);
  const size_t tapCount = kernelSize * kernelSize;
  std::vector<double> sums(tensors.at(resultIndex).size());
  for (size_t output = 0; output < y.size(); ++output) {
    const size_t pixel = output / y.channels;
    for (size_t tap = 0; tap < tapCount; ++tap) {
      const size_t row = pixel / y.width % y.height * stride + tap / kernelSize - padding;
      const size_t column = pixel % y.width * stride + tap % kernelSize - padding;
      if (row >= x.height || column >= x.width) continue;
      const size_t inputPixel = (pixel / y.width / y.height * x.height + row) * x.width + column;
      for (size_t channel = 0; channel < x.channels; ++channel) {
        const std::array indices{output, inputPixel * x.channels + channel,
                                 (output % y.channels * tapCount + tap) * x.channels + channel};
        const auto load = [&](size_t i) {
          return loadElement(tensors.at(i % 3), indices.at(i % 3));
        };
        sums[indices.at(resultIndex)] += load(resultIndex + 1) * load(resultIndex + 2);
      }
    }
  }
  for (size_t i = 0; i < sums.size(); ++i) storeElement(tensors.at(resultIndex), i, sums[i]);
}

// One query of one head.
struct AttentionQuery {
  const AttentionArgs& args;
  size_t row;
  size_t head;

  size_t getFirstKey() const { return row - row % args.sequenceLength; }
  double getScale() const { return 1 / std::sqrt(static_cast<double>(args.headDim())); }
  size_t getOutputIndex(size_t i) const {
    return row * args.output.stride + head * args.headDim() + i;
  }
  // `part` is 0, 1 or 2 for Q, K or V.
  size_t getQkvIndex(size_t token, size_t part, size_t i) const {
    return token * args.qkv.stride + part * args.output.columns + head * args.headDim() + i;
  }
  double load(size_t token, size_t part, size_t i) const {
    return loadElement(args.qkv, getQkvIndex(token, part, i));
  }
  float& getLogSumExp() const {
    return args.logSumExp[getFirstKey() * args.headCount + head * args.sequenceLength +
                          row % args.sequenceLength];
  }
  double getScore(size_t key) const {
    double sum = 0;
    for (size_t i = 0; i < args.headDim(); ++i) sum += load(row, 0, i) * load(key, 1, i);
    return sum * getScale();
  }
  double getProbability(size_t key) const { return std::exp(getScore(key) - getLogSumExp()); }
};

void forEachQuery(const AttentionArgs& args,
                  const std::function<void(const AttentionQuery&)>& visit) {
  for (size_t i = 0; i < args.qkv.rows * args.headCount; ++i) {
    visit({args, i / args.headCount, i % args.headCount});
  }
}

void runReferenceAttentionForward(const AttentionArgs& args) {
  forEachQuery(args, [&](const AttentionQuery& query) {
    double total = 0;
    for (size_t key = query.getFirstKey(); key <= query.row; ++key) {
      total += std::exp(query.getScore(key));
    }
    query.getLogSumExp() = static_cast<float>(std::log(total));
    std::vector<double> output(args.headDim());
    for (size_t key = query.getFirstKey(); key <= query.row; ++key) {
      const double probability = query.getProbability(key);
      for (size_t i = 0; i < output.size(); ++i) output[i] += probability * query.load(key, 2, i);
    }
    for (size_t i = 0; i < output.size(); ++i) {
      storeElement(args.output, query.getOutputIndex(i), output[i]);
    }
  });
}

// Like cuDNN, this backward pass reads the output and the log-sum-exp of the forward pass.
void runReferenceAttentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) {
  std::vector<double> sums(args.qkv.size());
  forEachQuery(args, [&](const AttentionQuery& query) {
    const auto loadGradient = [&](size_t i) {
      return loadElement(gradients.output, query.getOutputIndex(i));
    };
    for (size_t key = query.getFirstKey(); key <= query.row; ++key) {
      const double probability = query.getProbability(key);
      double gradScore = 0;
      for (size_t i = 0; i < args.headDim(); ++i) {
        const double output = loadElement(args.output, query.getOutputIndex(i));
        gradScore += loadGradient(i) * (query.load(key, 2, i) - output);
      }
      gradScore *= probability * query.getScale();
      for (size_t i = 0; i < args.headDim(); ++i) {
        sums[query.getQkvIndex(query.row, 0, i)] += gradScore * query.load(key, 1, i);
        sums[query.getQkvIndex(key, 1, i)] += gradScore * query.load(query.row, 0, i);
        sums[query.getQkvIndex(key, 2, i)] += probability * loadGradient(i);
      }
    }
  });
  for (size_t i = 0; i < sums.size(); ++i) storeElement(gradients.qkv, i, sums[i]);
}

class ReferenceGraphs final : public CudnnGraphs {
 public:
  void convolve(const ConvolutionCall& call) override {
    emulated::enqueue([=] { runReferenceConvolution(call); });
  }
  // cuDNN's fused attention has no backward pass for a sequence length of 1.
  bool planAttention(const AttentionArgs& args) override { return args.sequenceLength > 1; }
  void attentionForward(const AttentionArgs& args) override {
    emulated::enqueue([=] { runReferenceAttentionForward(args); });
  }
  void attentionBackward(const AttentionArgs& args, const AttentionGradients& gradients) override {
    emulated::enqueue([=] { runReferenceAttentionBackward(args, gradients); });
  }
};

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the real function moves its allocator.
std::unique_ptr<CudnnGraphs> makeCudnnGraphs(cudaStream_t /*stream*/,
                                             CudnnGraphs::WorkspaceAllocator /*reserveWorkspace*/) {
  return std::make_unique<ReferenceGraphs>();
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace lockstep::cuda

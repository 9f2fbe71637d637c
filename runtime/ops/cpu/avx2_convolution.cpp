#include "ops/cpu/avx2_convolution.h"

#include "ops/cpu/transpose.h"
#include "ops/ops.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

// Fills `offsets` with the element offsets of a three-dimensional array of shape `counts` and
// `strides`, in row-major order, and returns them.
std::span<const size_t> fillGridOffsets(std::vector<size_t>& offsets, std::array<size_t, 3> counts,
                                        std::array<size_t, 3> strides) {
  offsets.resize(counts[0] * counts[1] * counts[2]);
  size_t index = 0;
  for (size_t i = 0; i < counts[0]; ++i) {
    for (size_t j = 0; j < counts[1]; ++j) {
      for (size_t k = 0; k < counts[2]; ++k) {
        offsets[index++] = i * strides[0] + j * strides[1] + k * strides[2];
      }
    }
  }
  return offsets;
}

// Holds a group of images that fits the L2 cache, each with `border` pixels of zeros on each side.
class PaddedImages {
 public:
  PaddedImages(Workspace& workspace, ImageShape shape, size_t border)
      // With a stride of a multiple of 512 bytes, the pixels of a patch would cause cache conflict
      // misses.
      : pixelStride(shape.channels + (shape.channels % 128 == 0 ? kAlignmentFloats : 0)),
        imageRowStride((shape.width + 2 * border) * pixelStride),
        sampleStride((shape.height + 2 * border) * imageRowStride),
        shape_(shape),
        border_(border),
        groupSize_(std::min(shape.samples, ceilDiv(kMinGroupPixels, shape.height * shape.width))),
        data_(workspace.reserve<float>(groupSize_ * sampleStride)) {
    std::fill_n(data_, groupSize_ * sampleStride, 0.0F);
  }

  // Copies each group of `images`, and calls visit(samples, data) for it.
  template <typename Visit>
  void forEachGroup(TensorView images, const Visit& visit) const {
    for (size_t first = 0; first < shape_.samples; first += groupSize_) {
      const IndexRange samples{first, std::min(first + groupSize_, shape_.samples)};
      for (size_t line = 0; line < samples.size() * shape_.height; ++line) {
        copyImageRow(images.getRow<float>((first * shape_.height + line) * shape_.width),
                     data_ + line / shape_.height * sampleStride +
                         (line % shape_.height + border_) * imageRowStride + border_ * pixelStride);
      }
      visit(samples, data_);
    }
  }

  const size_t pixelStride;
  const size_t imageRowStride;
  const size_t sampleStride;

 private:
  // The GEMM packs the weight again for each group. This many pixels amortize that cost.
  static constexpr size_t kMinGroupPixels = 768;

  void copyImageRow(const float* source, float* destination) const {
    const size_t runLength = shape_.channels * (pixelStride == shape_.channels ? shape_.width : 1);
    for (size_t i = 0; i < shape_.width * shape_.channels; i += runLength) {
      std::copy_n(source + i, runLength, destination);
      destination += pixelStride;
    }
  }

  ImageShape shape_;
  size_t border_;
  size_t groupSize_;
  float* data_;
};

// Along one axis, the input pixels that are `stride` apart and so are multiplied by the same kernel
// taps (filter elements). Their gradient is a convolution of the output's gradient, with a stride
// of 1 and those taps reversed.
struct StridePhase {
  StridePhase(const ConvolutionShape& shape, size_t inputSize, size_t firstPixel, size_t border)
      : pixelCount(ceilDiv(inputSize - firstPixel, shape.stride)) {
    const size_t firstTap = (firstPixel + shape.padding) % shape.stride;
    if (firstTap >= shape.kernelSize) return;
    tapCount = ceilDiv(shape.kernelSize - firstTap, shape.stride);
    lastTap = firstTap + (tapCount - 1) * shape.stride;
    firstOutput = (firstPixel + shape.padding + border * shape.stride - lastTap) / shape.stride;
  }

  size_t pixelCount;
  size_t tapCount = 0;
  size_t lastTap = 0;
  size_t firstOutput = 0;  // The padded output index that `firstPixel` contributes to at `lastTap`.
};

// Writes the reversed taps of a vertical and a horizontal StridePhase as a matrix of shape [output
// channels * taps, input channels].
TensorView gatherReversedTaps(const ConvolutionArgs& args, StridePhase vertical,
                              StridePhase horizontal, float* destination) {
  const auto& [input, output, kernelSize, stride, padding] = args.shape;
  size_t index = 0;
  for (size_t channel = 0; channel < output.channels; ++channel) {
    for (size_t y = 0; y < vertical.tapCount; ++y) {
      for (size_t x = 0; x < horizontal.tapCount; ++x) {
        const float* tap = args.weight.getRow<float>(channel) +
                           (vertical.lastTap - y * stride) * kernelSize + horizontal.lastTap -
                           x * stride;
        for (size_t i = 0; i < input.channels; ++i) {
          destination[index++] = tap[i * kernelSize * kernelSize];
        }
      }
    }
  }
  return {destination, DType::F32, output.channels * vertical.tapCount * horizontal.tapCount,
          input.channels};
}

}  // namespace

template <typename Visit>
void Avx2Convolution::forEachPatchGroup(const ConvolutionArgs& args, const Visit& visit) {
  const ConvolutionShape& shape = args.shape;
  const PaddedImages images(paddedImages_, shape.input, shape.padding);
  fillGridOffsets(tapOffsets_, {shape.input.channels, shape.kernelSize, shape.kernelSize},
                  {1, images.imageRowStride, images.pixelStride});
  images.forEachGroup(args.input, [&](IndexRange samples, const float* data) {
    fillGridOffsets(pixelOffsets_, {samples.size(), shape.output.height, shape.output.width},
                    {images.sampleStride, shape.stride * images.imageRowStride,
                     shape.stride * images.pixelStride});
    visit(samples.begin * shape.output.height * shape.output.width,
          IndexedMatrix{data, pixelOffsets_, tapOffsets_});
  });
}

void Avx2Convolution::forward(const ConvolutionArgs& args, TensorView output) {
  forEachPatchGroup(args, [&](size_t firstPixel, IndexedMatrix patches) {
    gemm_.multiply(patches, {args.weight, /*isTransposed=*/true},
                   {output.getRow<float>(firstPixel),
                    fillOffsets(resultOffsets_, patches.rowOffsets.size(), output.stride)},
                   {.bias = args.bias.getRow<float>(0), .appliesRelu = args.relu.forwardOnOutput});
  });
}

void Avx2Convolution::backward(const ConvolutionArgs& args, const LayerGradients& gradients) {
  computeParameterGradients(args, gradients);
  if (gradients.input) computeInputGradient(args, gradients);
}

void Avx2Convolution::computeParameterGradients(const ConvolutionArgs& args,
                                                const LayerGradients& gradients) {
  const TensorView gradWeight = args.weight.withFloats(gradients.weight);
  const TensorView transposed{filter_.reserve<float>(gradWeight.size()), DType::F32,
                              gradWeight.columns, gradWeight.rows};
  WriteMode mode = gradients.mode;
  if (mode == WriteMode::Accumulate) transposeRows(gradWeight, {0, gradWeight.rows}, transposed);
  fillOffsets(resultOffsets_, transposed.rows, transposed.stride);
  forEachPatchGroup(args, [&](size_t firstPixel, IndexedMatrix patches) {
    const TensorView gradOutput =
        gradients.output.sliceRows({firstPixel, firstPixel + patches.rowOffsets.size()});
    if (gradients.bias != nullptr) {
      ops_.launch(kernels::BiasGradient{{{gradOutput}}, {gradients.bias, mode}});
    }
    gemm_.multiply(patches.transpose(), {gradOutput}, {transposed.getRow<float>(0), resultOffsets_},
                   {mode});
    mode = WriteMode::Accumulate;
  });
  transposeRows(transposed, {0, transposed.rows}, gradWeight);
}

void Avx2Convolution::computeInputGradient(const ConvolutionArgs& args,
                                           const LayerGradients& gradients) {
  const ConvolutionShape& shape = args.shape;
  const ImageShape input = shape.input;
  const size_t border = ceilDiv(shape.kernelSize - 1 - shape.padding, shape.stride);
  const PaddedImages images(paddedImages_, shape.output, border);
  // If the stride exceeds the kernel size, some input pixels contribute to no output, so their
  // gradient is 0.
  if (shape.stride > shape.kernelSize) {
    std::fill_n(gradients.input.getRow<float>(0), input.size(), 0.0F);
  }

  struct Phase {
    size_t firstPixel;
    StridePhase vertical;
    StridePhase horizontal;
    TensorView filter;
  };
  std::vector<Phase> phases;
  auto* nextFilter = filter_.reserve<float>(args.weight.size());
  for (size_t y = 0; y < std::min(shape.stride, input.height); ++y) {
    for (size_t x = 0; x < std::min(shape.stride, input.width); ++x) {
      const StridePhase vertical(shape, input.height, y, border);
      const StridePhase horizontal(shape, input.width, x, border);
      const TensorView filter = gatherReversedTaps(args, vertical, horizontal, nextFilter);
      nextFilter += filter.size();
      if (filter.rows > 0) phases.push_back({y * input.width + x, vertical, horizontal, filter});
    }
  }

  const GemmEpilogue epilogue{.reluOutput = args.relu.backwardOnInput ? args.input.getRow<float>(0)
                                                                      : nullptr};
  const size_t imageRowSize = input.width * input.channels;
  images.forEachGroup(gradients.output, [&](IndexRange samples, const float* data) {
    for (const auto& [firstPixel, vertical, horizontal, filter] : phases) {
      const std::array counts{samples.size(), vertical.pixelCount, horizontal.pixelCount};
      fillGridOffsets(pixelOffsets_, counts,
                      {images.sampleStride, images.imageRowStride, images.pixelStride});
      fillGridOffsets(tapOffsets_, {shape.output.channels, vertical.tapCount, horizontal.tapCount},
                      {1, images.imageRowStride, images.pixelStride});
      fillGridOffsets(resultOffsets_, counts,
                      {input.height * imageRowSize, shape.stride * imageRowSize,
                       shape.stride * input.channels});
      const size_t offset =
          samples.begin * input.height * imageRowSize + firstPixel * input.channels;
      gemm_.multiply({data + vertical.firstOutput * images.imageRowStride +
                          horizontal.firstOutput * images.pixelStride,
                      pixelOffsets_, tapOffsets_},
                     {filter}, {gradients.input.getRow<float>(0) + offset, resultOffsets_},
                     epilogue.advance(offset, 0));
    }
  });
}

}  // namespace lockstep

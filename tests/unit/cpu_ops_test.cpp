// Compares the CPU's GEMMs, convolutions and row reductions with plain loops.

#include <cmath>
#include <thread>

#include "ops/ops.h"
#include "ops/portable/kernel_call.h"
#include "support/instruction_sets.h"
#include "support/values.h"

namespace lockstep {
namespace {

// Holds small integers, so that every sum of products is exact in any order.
struct IntegerMatrix {
  IntegerMatrix(uint64_t seed, size_t rowCount, size_t columnCount)
      : values(
            tabulate(rowCount * columnCount,
                     [&](size_t i) { return static_cast<float>(makeSmallInteger(seed, i) - 11); })),
        columns(columnCount) {}

  TensorView view() { return {values.data(), DType::F32, values.size() / columns, columns}; }

  std::vector<float> values;
  size_t columns;
};

// The tensors of a linear layer or a convolution. The outputs and gradients start with nonzero
// values, to expose a missing write.
struct LayerTensors {
  LayerTensors(IntegerMatrix x, IntegerMatrix w, IntegerMatrix y)
      : input(std::move(x)), weight(std::move(w)), output(std::move(y)) {}

  // Computes the output and the gradients. forEachTerm(add) must call add(inputIndex, weightIndex,
  // outputIndex) for each multiply-accumulate of the layer.
  void computeReference(const auto& forEachTerm, bool fusesRelu, WriteMode mode) {
    if (mode == WriteMode::Overwrite) {
      std::ranges::fill(gradWeight.values, 0.0F);
      std::ranges::fill(gradBias.values, 0.0F);
    }
    std::ranges::fill(gradInput.values, 0.0F);
    for (size_t i = 0; i < output.values.size(); ++i) {
      output.values[i] = bias.values[i % output.columns];
      gradBias.values[i % output.columns] += gradOutput.values[i];
    }
    forEachTerm([&](size_t x, size_t w, size_t y) {
      output.values[y] += input.values[x] * weight.values[w];
      gradWeight.values[w] += input.values[x] * gradOutput.values[y];
      if (fusesRelu && input.values[x] <= 0) return;
      gradInput.values[x] += weight.values[w] * gradOutput.values[y];
    });
    if (!fusesRelu) return;
    for (float& value : output.values) value = std::max(value, 0.0F);
  }

  LayerGradients getGradients(WriteMode mode) {
    return {gradOutput.view(), gradInput.view(), gradWeight.values.data(), gradBias.values.data(),
            mode};
  }

  void expectEqual(const LayerTensors& expected) const {
    EXPECT_TRUE(areClose(output.values, expected.output.values, 0));
    EXPECT_TRUE(areClose(gradInput.values, expected.gradInput.values, 0));
    EXPECT_TRUE(areClose(gradWeight.values, expected.gradWeight.values, 0));
    EXPECT_TRUE(areClose(gradBias.values, expected.gradBias.values, 0));
  }

  IntegerMatrix input;
  IntegerMatrix weight;
  IntegerMatrix output;
  IntegerMatrix bias{4, 1, output.columns};
  IntegerMatrix gradInput = input;
  IntegerMatrix gradWeight = weight;
  IntegerMatrix gradOutput = output;
  IntegerMatrix gradBias = bias;
};

class CpuOpsTest : public InstructionSetTest {
 protected:
  // Checks run(tensors, relu, mode) with and without fusion and accumulation, on 1 and 3 threads.
  void checkLayer(const LayerTensors& initial, const auto& forEachTerm, const auto& run) {
    for (const bool isFused : {false, true}) {
      const WriteMode mode = isFused ? WriteMode::Accumulate : WriteMode::Overwrite;
      LayerTensors expected = initial;
      expected.computeReference(forEachTerm, isFused, mode);
      for (const int threadCount : {1, 3}) {
        SCOPED_TRACE(testing::Message() << threadCount << " threads, fused: " << isFused);
        LayerTensors actual = initial;
        // Use a separate thread, because setThreadCount enables flush-to-zero on its caller.
        std::jthread([&] {
          device_->setThreadCount(threadCount);
          run(actual, ReluFusion{isFused, isFused}, mode);
        }).join();
        actual.expectEqual(expected);
      }
    }
  }

  void checkLinear(size_t rowCount, size_t inputCount, size_t unitCount, WeightLayout layout) {
    SCOPED_TRACE(testing::Message() << rowCount << " x " << inputCount << " -> " << unitCount);
    const bool isOutIn = layout == WeightLayout::OutIn;
    const auto forEachTerm = [&](const auto& add) {
      for (size_t row = 0; row < rowCount; ++row) {
        for (size_t unit = 0; unit < unitCount; ++unit) {
          for (size_t i = 0; i < inputCount; ++i) {
            add(row * inputCount + i, isOutIn ? unit * inputCount + i : i * unitCount + unit,
                row * unitCount + unit);
          }
        }
      }
    };
    checkLayer({{1, rowCount, inputCount},
                {2, isOutIn ? unitCount : inputCount, isOutIn ? inputCount : unitCount},
                {3, rowCount, unitCount}},
               forEachTerm, [&](LayerTensors& tensors, ReluFusion relu, WriteMode mode) {
                 const LinearArgs args{tensors.input.view(), tensors.weight.view(),
                                       tensors.bias.view(), relu, layout};
                 device_->ops().linearForward(args, tensors.output.view());
                 device_->ops().linearBackward(args, tensors.getGradients(mode));
               });
  }

  void checkConvolution(ImageShape input, size_t channels, size_t kernelSize, size_t stride,
                        size_t padding) {
    SCOPED_TRACE(testing::Message() << input.channels << " channels, kernel " << kernelSize
                                    << ", stride " << stride << ", padding " << padding);
    const auto getSize = [&](size_t size) {
      return (size + 2 * padding - kernelSize) / stride + 1;
    };
    const ImageShape output{input.samples, getSize(input.height), getSize(input.width), channels};
    const size_t tapCount = kernelSize * kernelSize;
    const size_t pixelCount = output.size() / channels;
    const auto forEachTerm = [&](const auto& add) {
      for (size_t pixel = 0; pixel < pixelCount; ++pixel) {
        for (size_t tap = 0; tap < tapCount; ++tap) {
          // A coordinate in the padding before the image wraps around to a large number.
          const size_t y =
              pixel / output.width % output.height * stride + tap / kernelSize - padding;
          const size_t x = pixel % output.width * stride + tap % kernelSize - padding;
          if (y >= input.height || x >= input.width) continue;
          const size_t sample = pixel / output.width / output.height;
          const size_t source = (sample * input.height + y) * input.width + x;
          for (size_t i = 0; i < channels * input.channels; ++i) {
            add(source * input.channels + i % input.channels, i * tapCount + tap,
                pixel * channels + i / input.channels);
          }
        }
      }
    };
    checkLayer({{1, input.size() / input.channels, input.channels},
                {2, channels, input.channels * tapCount},
                {3, pixelCount, channels}},
               forEachTerm, [&](LayerTensors& tensors, ReluFusion relu, WriteMode mode) {
                 const ConvolutionArgs args{{input, output, kernelSize, stride, padding},
                                            tensors.input.view(),
                                            tensors.weight.view(),
                                            tensors.bias.view(),
                                            relu};
                 device_->ops().convolutionForward(args, tensors.output.view());
                 device_->ops().convolutionBackward(args, tensors.getGradients(mode));
               });
  }
};

TEST_P(CpuOpsTest, LinearIsExactForEveryPartialTile) {
  for (size_t size = 1; size <= 19; ++size) {
    checkLinear(size, 2 * size + 1, 20 - size, WeightLayout::OutIn);
    checkLinear(size, 20 - size, size + 7, WeightLayout::InOut);
  }
}

TEST_P(CpuOpsTest, LinearIsExactAcrossCacheBlocks) {
  for (const WeightLayout layout : {WeightLayout::OutIn, WeightLayout::InOut}) {
    checkLinear(9, 651, 333, layout);   // Several blocks of the weight in both directions.
    checkLinear(17, 1601, 75, layout);  // A weight that is much larger than the batch.
    checkLinear(9, 512, 515, layout);   // A power-of-two stride.
    checkLinear(701, 9, 21, layout);    // Several K blocks in the weight gradient's GEMM.
    checkLinear(9, 3, 1201, layout);    // Several packed blocks of the first operand.
  }
}

TEST_P(CpuOpsTest, FusedReluPropagatesNan) {
  LayerTensors tensors({1, 9, 3}, {2, 17, 3}, {3, 9, 17});
  std::ranges::fill(tensors.input.values, NAN);
  device_->ops().linearForward(
      {tensors.input.view(), tensors.weight.view(), tensors.bias.view(), {.forwardOnOutput = true}},
      tensors.output.view());
  for (const float value : tensors.output.values) EXPECT_TRUE(std::isnan(value));
}

TEST_P(CpuOpsTest, ConvolutionIsExactForEveryWindow) {
  for (size_t kernelSize = 1; kernelSize <= 5; ++kernelSize) {
    for (size_t stride = 1; stride <= 3; ++stride) {
      for (size_t padding = 0; padding < kernelSize; ++padding) {
        checkConvolution({2, 7, 6, 3}, 5, kernelSize, stride, padding);
      }
    }
  }
}

TEST_P(CpuOpsTest, ConvolutionIsExactAcrossCacheBlocks) {
  checkConvolution({5, 19, 21, 1}, 17, 3, 1, 1);  // Several groups of images.
  checkConvolution({7, 29, 23, 2}, 3, 3, 2, 1);
  // With a multiple of 128 channels, PaddedImages adds padding after each pixel's channels.
  checkConvolution({2, 3, 5, 128}, 7, 3, 1, 1);
  checkConvolution({2, 5, 3, 7}, 128, 3, 2, 1);
  checkConvolution({3, 1, 2, 2}, 3, 3, 3, 1);  // An image smaller than the stride.
}

TEST_P(CpuOpsTest, TransposeMovesEveryElement) {
  constexpr size_t kHeight = 19;
  constexpr size_t kWidth = 35;
  IntegerMatrix input(1, 3, kHeight * kWidth);
  IntegerMatrix output(2, 3, kHeight * kWidth);
  device_->ops().launch(kernels::Transpose{{input.view()}, kHeight, output.view()});
  const auto expected = tabulate(input.values.size(), [&](size_t i) {
    const size_t index = i % input.columns;
    return input.values[i - index + index % kHeight * kWidth + index / kHeight];
  });
  EXPECT_TRUE(haveSameBits(output.values, expected));
}

TEST_P(CpuOpsTest, SigmoidHasASmallRelativeError) {
  auto inputs = tabulate(16001, [](size_t i) { return static_cast<float>(i) / 100 - 80; });
  inputs.push_back(NAN);
  std::vector<float> outputs(inputs.size());
  const TensorView input{inputs.data(), DType::F32, 1, inputs.size()};
  device_->ops().launch(
      kernels::ActivationForward{{input, input.withData(outputs.data())}, Activation::Sigmoid});
  for (size_t i = 0; i + 1 < inputs.size(); ++i) {
    ASSERT_NEAR(outputs[i] * (1 + std::exp(-double{inputs[i]})), 1, 2.5e-7) << inputs[i];
  }
  EXPECT_TRUE(std::isnan(outputs.back()));
}

TEST_P(CpuOpsTest, CausalSoftmaxIgnoresMaskedScoresAtEveryRowLength) {
  for (size_t size = 1; size <= 35; ++size) {
    std::vector<float> scores = makeRandomFloats(size, size * size);
    std::vector<float> expected(scores.size());
    for (size_t row = 0; row < size; ++row) {
      float total = 0;
      for (size_t i = row * size; i <= row * size + row; ++i) total += std::exp(scores[i]);
      for (size_t key = 0; key < size; ++key) {
        float& score = scores[row * size + key];
        if (key > row) score = INFINITY;
        expected[row * size + key] = key > row ? 0 : std::exp(score) / total;
      }
    }
    device_->ops().launch(kernels::CausalSoftmax{{{scores.data(), DType::F32, size, size}}, size});
    EXPECT_TRUE(areClose(scores, expected, 1e-6F)) << size;
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuOpsTest, InstructionSetTest::getValues(),
                         InstructionSetTest::getName);

}  // namespace
}  // namespace lockstep

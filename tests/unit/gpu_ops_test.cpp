// Compares each op of the accelerator under test with the CPU's, in both precisions.

#include <cmath>
#include <limits>

#include "models/gpt2.h"
#include "nn/executor.h"
#include "ops/portable/kernel_call.h"
#include "optim/optimizer.h"
#include "support/accelerators.h"
#include "support/values.h"
#include "train/model_metadata.h"

namespace lockstep {
namespace {

// Allocates tensors on a device, and reads all of them back at the end.
class TestTensors {
 public:
  TestTensors(Device& target, DType activationType)
      : device(target), ops(target.ops()), dtype(activationType) {}

  TensorView make(const std::vector<float>& values, size_t rows, DType type) {
    memory_.push_back(device.allocate(values.size() * getElementSize(type)));
    tensors_.push_back({memory_.back().get(), type, rows, values.size() / rows});
    fill(tensors_.back(), values);
    return tensors_.back();
  }

  // Outputs start with random values too, which exposes a missing write or a stray accumulation.
  TensorView makeRandom(size_t rows, size_t columns, float scale = 1) {
    std::vector<float> values = makeRandomFloats(tensors_.size(), rows * columns);
    for (float& value : values) value *= scale;
    return make(values, rows, dtype);
  }
  float* makeFloats(size_t count) {
    return make(makeRandomFloats(tensors_.size(), count), 1, DType::F32).getRow<float>(0);
  }

  void fill(TensorView tensor, const std::vector<float>& values) const {
    visitElementType(tensor, [&]<typename T>(T) {
      const auto converted = tabulate(values.size(), [&](size_t i) { return T(values[i]); });
      device.copyToDevice(std::as_bytes(std::span(converted)), tensor.data);
    });
  }

  std::vector<float> read(TensorView tensor) const {
    std::vector<float> floats;
    visitElementType(tensor, [&]<typename T>(T) {
      const auto values = copyToVector(device, std::span(tensor.getRow<T>(0), tensor.size()));
      floats = tabulate(values.size(), [&](size_t i) { return static_cast<float>(values[i]); });
    });
    return floats;
  }

  // Appends a copy of the current values of `tensor` to all(), so that they are compared too.
  void snapshotTensor(TensorView tensor) { make(read(tensor), 1, tensor.dtype); }
  const std::vector<TensorView>& all() const { return tensors_; }

  Device& device;
  Ops& ops;
  DType dtype;

 private:
  static void visitElementType(TensorView tensor, const auto& visit) {
    tensor.dtype == DType::I32 ? visit(int32_t{}) : visitFloatType(tensor.dtype, visit);
  }

  std::vector<Device::Memory> memory_;
  std::vector<TensorView> tensors_;
};

// The parameter is the type of the activations.
class GpuOpsTest : public testing::TestWithParam<DType> {
 protected:
  // Each tolerance is relative to the largest magnitude in a tensor. Two runs must give equal bits.
  void expectSameAsCpu(float fp32Tolerance, const std::function<void(TestTensors&)>& calls,
                       float bf16Tolerance = 0x1p-7F) {
    const auto run = [&](Device& device) {
      TestTensors tensors(device, GetParam());
      calls(tensors);
      return tabulate(tensors.all().size(),
                      [&](size_t i) { return tensors.read(tensors.all()[i]); });
    };
    const auto expected = run(*cpu_);
    const auto first = run(*gpu_);
    const auto second = run(*gpu_);
    const float tolerance = GetParam() == DType::F32 ? fp32Tolerance : bf16Tolerance;
    for (size_t i = 0; i < expected.size(); ++i) {
      const float largest =
          std::abs(std::ranges::max(expected[i], {}, [](float x) { return x * x; }));
      EXPECT_TRUE(areClose(first[i], expected[i], tolerance * largest)) << "tensor " << i;
      EXPECT_TRUE(haveSameBits(first[i], second[i])) << "tensor " << i;
    }
  }

  std::unique_ptr<Device> cpu_ = openCpuDevice();
  std::unique_ptr<Accelerator> gpu_ = openAcceleratorUnderTest();
};

// {rows, columns} pairs: aligned and unaligned, near the warp and block sizes, and large.
constexpr std::array<std::array<size_t, 2>, 10> kMatrixSizes{{{1, 1},
                                                              {3, 2},
                                                              {64, 10},
                                                              {65, 32},
                                                              {7, 33},
                                                              {37, 768},
                                                              {100, 1001},
                                                              {5, 2056},
                                                              {3, 8200},
                                                              {9001, 5}}};

// The fp32 tolerance detects the use of TF32, whose error is about 100 times larger.
TEST_P(GpuOpsTest, LinearAtEverySize) {
  const std::vector<std::array<size_t, 3>> sizes{
      {1, 1, 1},   {23, 20, 33},  {64, 784, 256}, {64, 128, 10}, {5, 129, 1},
      {33, 1, 31}, {17, 4097, 3}, {5000, 16, 32}, {9, 4104, 40}, {512, 16, 4100}};
  for (const auto& [rows, inputs, units] : sizes) {
    // `variant` selects both ReLU fusion and the OutIn weight layout.
    for (const bool variant : {false, true}) {
      SCOPED_TRACE(fmt::format("{} x {} x {}, {}", rows, inputs, units, variant));
      expectSameAsCpu(5e-6F, [&](TestTensors& tensors) {
        const LinearArgs layer{.input = tensors.makeRandom(rows, inputs),
                               .weight = variant ? tensors.makeRandom(units, inputs)
                                                 : tensors.makeRandom(inputs, units),
                               .bias = tensors.makeRandom(1, units),
                               .relu = {variant, variant},
                               .layout = variant ? WeightLayout::OutIn : WeightLayout::InOut};
        tensors.ops.linearForward(layer, tensors.makeRandom(rows, units));
        for (const WriteMode mode : {WriteMode::Overwrite, WriteMode::Accumulate}) {
          const bool hasGradInput = (mode == WriteMode::Accumulate) == variant;
          tensors.ops.linearBackward(
              layer, {tensors.makeRandom(rows, units),
                      hasGradInput ? tensors.makeRandom(rows, inputs) : TensorView(),
                      tensors.makeFloats(units * inputs), tensors.makeFloats(units), mode});
        }
      });
    }
  }
}

TEST_P(GpuOpsTest, Activations) {
  using enum Activation;
  for (const Activation kind : {Relu, Gelu, Tanh, Sigmoid, GeluTanh}) {
    SCOPED_TRACE(static_cast<int>(kind));
    expectSameAsCpu(1e-5F, [&](TestTensors& tensors) {
      for (const auto& [baseRowCount, columns] : kMatrixSizes) {
        const size_t rows = baseRowCount + 9;
        const TensorView x = tensors.makeRandom(rows, columns, 6);
        tensors.ops.launch(
            kernels::ActivationForward{{x, tensors.makeRandom(rows, columns)}, kind});
        tensors.ops.launch(
            kernels::ActivationBackward{{{tensors.makeRandom(rows, columns)}},
                                        kind,
                                        x,
                                        tensors.makeRandom(rows, columns),
                                        {tensors.makeFloats(columns), WriteMode::Accumulate}});
      }
    });
  }
}

TEST_P(GpuOpsTest, LayerNormWithAndWithoutResidual) {
  for (const WriteMode mode : {WriteMode::Overwrite, WriteMode::Accumulate}) {
    expectSameAsCpu(5e-5F, [&](TestTensors& tensors) {
      for (const auto& [rows, baseColumnCount] : kMatrixSizes) {
        const size_t columns = baseColumnCount + 8;
        const auto makeMatrix = [&] {
          return tensors.makeRandom(std::min<size_t>(rows, 500), columns);
        };
        const auto makeGradient = [&] {
          return kernels::ColumnGradient{tensors.makeFloats(columns), mode};
        };
        const bool hasResidual = mode == WriteMode::Accumulate;
        const kernels::LayerNormForward forward{
            {makeMatrix()},
            tensors.makeFloats(columns),
            tensors.makeFloats(columns),
            reinterpret_cast<Standardization*>(tensors.makeFloats(2 * rows)),
            makeMatrix(),
            hasResidual ? makeMatrix() : TensorView(),
            makeMatrix()};
        tensors.ops.launch(forward);
        tensors.ops.launch(kernels::LayerNormBackward{{{hasResidual ? forward.sum : forward.input}},
                                                      forward.weight,
                                                      forward.statistics,
                                                      makeMatrix(),
                                                      forward.residual,
                                                      makeMatrix(),
                                                      makeGradient(),
                                                      makeGradient(),
                                                      makeGradient()});
      }
    });
  }
}

// cuDNN handles head sizes 8 and 64 in bf16. The longest sequence spans two blocks of queries.
TEST_P(GpuOpsTest, Attention) {
  const std::vector<std::array<size_t, 4>> sizes{
      {1, 259, 2, 5}, {3, 5, 2, 4}, {2, 1, 1, 8}, {3, 38, 2, 8}, {2, 128, 2, 64}};
  for (const auto& [samples, length, heads, headDim] : sizes) {
    SCOPED_TRACE(fmt::format("{} x {} x {} x {}", samples, length, heads, headDim));
    const auto run = [&](TestTensors& tensors) {
      const size_t rows = samples * length;
      const size_t width = heads * headDim;
      const DeviceArray<float> logSumExp(tensors.device, rows * heads);
      const AttentionArgs args{tensors.makeRandom(rows, 3 * width), tensors.makeRandom(rows, width),
                               logSumExp.data(), length, heads};
      tensors.ops.attentionForward(args);
      tensors.ops.attentionBackward(
          args, {tensors.makeRandom(rows, width), tensors.makeRandom(rows, 3 * width)});
    };
    expectSameAsCpu(1e-5F, run, 0x1p-6F);
  }
}

TEST_P(GpuOpsTest, EmbeddingBackwardWithFrequentTokens) {
  constexpr size_t kTokenCount = 700;
  constexpr size_t kVocabularySize = 23;
  // Three ids make up about 13%, 52% and 22% of the tokens, so each spans several of the 64-token
  // segments that kernels::TokenSegmentSums reduces.
  const auto ids = tabulate(kTokenCount, [](size_t i) {
    const int value = makeSmallInteger(1, i);
    if (value < 3) return 0.0F;
    if (value < 6) return static_cast<float>(value);
    return value < 18 ? 7.0F : 22.0F;
  });
  for (const size_t width : {5, 40}) {
    expectSameAsCpu(1e-5F, [&](TestTensors& tensors) {
      const auto table = makeRandomFloats(2, kVocabularySize * width);
      tensors.ops.embeddingBackward(tensors.make(ids, 7, DType::I32),
                                    tensors.makeRandom(kTokenCount, width),
                                    tensors.make(table, kVocabularySize, DType::F32));
    });
  }
}

// Runs three steps, whose backward passes accumulate, overwrite and accumulate.
void computeGradients(TestTensors& tensors, const Network& network, size_t sampleCount) {
  std::vector<float> initial(network.flatSize() + network.runningStatsSize());
  network.initializeWeights(1, initial);
  auto* weights = tensors.make(initial, 1, DType::F32).getRow<float>(0);
  Executor executor(network, tensors.device,
                    {.nodes = network.allNodes(),
                     .capacity = sampleCount,
                     .weights = weights,
                     .runningStats = weights + network.flatSize(),
                     .dtype = tensors.dtype,
                     .bf16Weights = tensors.make(initial, 1, DType::BF16).getRow<BFloat16>(0)});
  const TensorView input = executor.getInput(sampleCount);
  const bool takesTokens = input.dtype == DType::I32;
  tensors.fill(input, takesTokens ? makeSmallIntegers<float>(2, input.size())
                                  : makeRandomFloats(2, input.size()));
  const size_t targetCount = takesTokens ? input.size() : sampleCount;
  const LossArgs loss{
      LossKind::CrossEntropy,
      tensors.make(makeSmallIntegers<float>(3, targetCount), sampleCount, DType::I32), 1,
      reinterpret_cast<LossSums*>(tensors.makeFloats(2))};

  const DeviceArray<uint64_t> rngSeed(tensors.device, 1);
  const std::function<void(std::span<double>)> noAllReduce = [](std::span<double> /*sums*/) {};
  auto* gradient =
      tensors.make(std::vector<float>(network.flatSize()), 1, DType::F32).getRow<float>(0);
  using enum WriteMode;
  for (const WriteMode mode : {Accumulate, Overwrite, Accumulate}) {
    executor.forward({sampleCount, sampleCount, 0, rngSeed.data(), &noAllReduce});
    executor.backward(&loss, gradient, mode);
  }
  if (!takesTokens) tensors.snapshotTensor(executor.getOutput(sampleCount));
}

TEST_P(GpuOpsTest, ImageLayers) {
  for (const auto& [inputChannels, channels] : {std::array<size_t, 2>{3, 5}, {1, 16}}) {
    const LayerSpec norm{.type = "batchNorm"};
    const LayerSpec relu{.type = "relu"};
    const LayerSpec conv{
        .type = "conv2d", .channels = channels, .kernel = 3, .stride = 1, .padding = 1};
    const Network network =
        makeNetwork({inputChannels, 17, 15},
                    {{.type = "conv2d", .channels = channels, .kernel = 2, .stride = 2},
                     relu,
                     {.type = "maxPool2d", .kernel = 2},
                     {.type = "residual", .layers = {conv, norm, relu, conv}},
                     {.type = "avgPool2d", .kernel = 3},
                     {.type = "dropout", .rate = 0.3},
                     {.type = "flatten"},
                     {.type = "linear", .units = 40},
                     norm});
    expectSameAsCpu(
        5e-5F, [&](TestTensors& tensors) { computeGradients(tensors, network, 7); }, 0.05F);
  }
}

TEST_P(GpuOpsTest, Gpt2) {
  const auto run = [&](TestTensors& tensors) {
    computeGradients(tensors, Gpt2{1, 2, 10, 59, 23, 70}.makeNetwork(), 1);
    computeGradients(tensors, Gpt2{2, 2, 16, 5, 131, 5}.makeNetwork(), 3);
  };
  expectSameAsCpu(5e-5F, run, 0.03F);
}

TEST_P(GpuOpsTest, InPlaceLossesWithHugeAndTiedLogits) {
  using enum LossKind;
  for (const LossKind kind : {CrossEntropy, BinaryCrossEntropy, MeanSquaredError}) {
    for (const float scale : {0.0F, 3.0F, 500.0F}) {
      SCOPED_TRACE(fmt::format("loss {}, scale {}", static_cast<int>(kind), scale));
      expectSameAsCpu(1e-4F, [&](TestTensors& tensors) {
        for (const auto& [uncappedRowCount, stride] : kMatrixSizes) {
          const size_t rows = std::min<size_t>(uncappedRowCount, 700);
          const bool hasClasses = kind == CrossEntropy;
          TensorView outputs = tensors.makeRandom(rows, stride, scale);
          if (hasClasses && stride > 100) outputs.columns -= 3;  // 3 columns are padding.
          const auto targets = tabulate(rows * (hasClasses ? 1 : stride), [&](size_t i) {
            return static_cast<float>(makeSmallInteger(1, i) % (hasClasses ? stride : 2));
          });
          tensors.ops.computeLoss(
              {kind, tensors.make(targets, rows, hasClasses ? DType::I32 : DType::F32),
               1 / static_cast<float>(rows), reinterpret_cast<LossSums*>(tensors.makeFloats(2))},
              outputs, outputs);
        }
      });
    }
  }
}

TEST_P(GpuOpsTest, GathersEveryTypeFromDeviceAndPinnedMemory) {
  constexpr size_t kRowCount = 50;
  for (size_t type = 0; type < std::tuple_size_v<DTypeList>; ++type) {
    for (const size_t width : {3, 784}) {
      const auto run = [&](TestTensors& tensors) {
        visitDType(static_cast<DType>(type), [&]<typename T>(T) {
          const auto inputs =
              makeDeviceArray(tensors.device, makeSmallIntegers<T>(1, kRowCount * width));
          const PinnedArray<T> labels(tensors.device, kRowCount);
          const PinnedArray<size_t> rows(tensors.device, 9);
          std::ranges::copy(makeSmallIntegers<T>(2, kRowCount), labels.data());
          std::ranges::copy(makeSmallIntegers<size_t>(3, 9), rows.data());
          tensors.ops.gatherRows(
              rows.span(),
              {{{inputs.span(), 0.3F, tensors.makeRandom(9, width)},
                {labels.span(), 1, tensors.make(std::vector(9, -1.0F), 9, DType::I32)}}});
        });
      };
      expectSameAsCpu(0, run, 0);
    }
  }
}

TEST_P(GpuOpsTest, FixedPointHasTheSameBits) {
  for (const float last : {0.5F, 4.0F, std::numeric_limits<float>::quiet_NaN()}) {
    std::vector<float> values = makeRandomFloats(1, 40'001);
    values.back() = last;
    const auto computeSums = [&](Device& device, size_t offset) {
      const auto terms = makeDeviceArray(device, values);
      const DeviceArray<int64_t> sums(device, values.size() + offset);
      using enum WriteMode;
      for (const WriteMode mode : {Accumulate, Overwrite, Accumulate}) {
        device.ops().toFixedPoint(terms.span(), 4, sums.data() + offset, mode, sums.data());
      }
      return copyToVector(device, sums.span());
    };
    // Only the even offset is aligned for vector accesses.
    for (const size_t offset : {1, 2}) {
      const std::vector<int64_t> sums = computeSums(*gpu_, offset);
      EXPECT_TRUE(haveSameBits(sums, computeSums(*cpu_, offset)));
      EXPECT_EQ(sums.front(), last < 4 ? 0 : 1);
    }
  }
}

TEST_P(GpuOpsTest, UpdatesHaveTheSameBitsUnlessTheyClip) {
  using enum OptimizerKind;
  constexpr size_t kCount = 20'001 * kAlignmentFloats;
  const std::vector<OptimizerConfig> configs{
      {.kind = Sgd, .learningRate = 0.1},
      {.kind = Sgd, .learningRate = 0.1, .weightDecay = 0.1, .momentum = 0.9, .nesterov = true},
      {.kind = Adam, .weightDecay = 0.1},
      {.kind = AdamW, .weightDecay = 0.1, .clipNorm = 1}};
  for (const OptimizerConfig& config : configs) {
    const auto run = [&](TestTensors& tensors) {
      Optimizer optimizer(tensors.device, config, {kCount}, tensors.dtype);
      const auto fixedPoint = makeDeviceArray(tensors.device, tabulate(kCount, [](size_t i) {
                                                return int64_t{makeSmallInteger(1, i) - 11} << 35;
                                              }));
      int64_t stepsDone = 0;
      for (const TypedSpan gradient : {TypedSpan(std::span(tensors.makeFloats(kCount), kCount)),
                                       TypedSpan(fixedPoint.span())}) {
        optimizer.prepare(0, stepsDone++);
        optimizer.step(0, std::array{GradientSegment{.first = gradient}});
        tensors.snapshotTensor({optimizer.state().data(), DType::F32, 1, optimizer.state().size()});
        EXPECT_TRUE(optimizer.areWeightsFinite(0));
      }
      if (tensors.dtype == DType::F32) return;
      const TensorView copy{optimizer.bf16Weights(), DType::BF16, 1, kCount};
      const std::vector<float> written = tensors.read(copy);
      tensors.device.fillZero(copy.data, copy.byteCount());
      optimizer.refreshBf16Weights();
      EXPECT_TRUE(haveSameBits(written, tensors.read(copy)));
    };
    const float tolerance = config.clipNorm > 0 ? 1e-6F : 0;
    expectSameAsCpu(tolerance, run, tolerance);
  }
}

TEST_P(GpuOpsTest, ACorruptGradientChangesNothingAndANonFiniteOneIsReported) {
  for (const uint32_t isCorrupt : {0, 1}) {
    Optimizer optimizer(*gpu_, {}, {kAlignmentFloats}, GetParam());
    const auto gradient = makeDeviceArray(*gpu_, std::vector(kAlignmentFloats, std::nanf("")));
    const auto flag = makeDeviceArray(*gpu_, std::vector{isCorrupt});
    optimizer.prepare(1, 0);
    optimizer.step(1, std::array{GradientSegment{.first = gradient.span()}}, flag.data());
    EXPECT_EQ(copyToVector(*gpu_, optimizer.state()) == std::vector<float>(3 * kAlignmentFloats),
              isCorrupt == 1);
    EXPECT_EQ(optimizer.areWeightsFinite(1), isCorrupt == 1);
  }
}

INSTANTIATE_TEST_SUITE_P(, GpuOpsTest, testing::Values(DType::F32, DType::BF16),
                         [](const auto& test) {
                           return test.param == DType::F32 ? "fp32" : "bf16";
                         });

}  // namespace
}  // namespace lockstep

#pragma once

#include "base/counter_rng.h"
#include "ops/gradient_reader.h"
#include "ops/portable/formulas.h"
#include "ops/portable/shapes.h"

namespace lockstep::kernels {

// An elementwise kernel from `input` to `output`, which are contiguous and may be the same memory.
struct Elementwise : FlatShape {
  Elementwise(TensorView source, TensorView destination)
      : FlatShape{source.size()}, input(source), output(destination) {}

  TensorView input;
  TensorView output;

  constexpr DType dtype() const { return output.dtype; }
  size_t byteCount() const { return input.byteCount() + output.byteCount(); }
};

struct Add : Elementwise {
  static constexpr const char* kName = "add";

  TensorView addend;
  bool appliesRelu = false;

  size_t byteCount() const { return 3 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto add = [&](float a, float b) { return appliesRelu ? formulas::relu(a + b) : a + b; };
    forEachInRow(group, row, [&](auto lanes) {
      lanes.transform(output.getRow<T>(0), add, input.getRow<T>(0), addend.getRow<T>(0));
    });
  }
};

// Converts between F32 and BF16 if the types differ.
struct Copy : Elementwise {
  static constexpr const char* kName = "copy";

  // If not null and nonzero, nothing is copied; see UpdateArgs::isCorrupt.
  const uint32_t* isCorrupt = nullptr;

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    if (isCorrupt != nullptr && *isCorrupt != 0) return;
    visitFloatType(input.dtype, [&]<typename Input>(Input) {
      forEachInRow(group, row, [&](auto lanes) {
        lanes.store(output.getRow<T>(0), lanes.load(input.getRow<Input>(0)));
      });
    });
  }
};

// Adds `bias`, if there is one, to each row. The input may be F32 while the output is BF16.
struct AddBias : InputShape {
  static constexpr const char* kName = "addBias";

  TensorView bias;
  TensorView output;
  bool appliesRelu;

  constexpr DType dtype() const { return output.dtype; }
  size_t byteCount() const { return input.byteCount() + output.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto add = [&](float a, float b) { return appliesRelu ? formulas::relu(a + b) : a + b; };
    visitFloatType(input.dtype, [&]<typename Input>(Input) {
      group.forEach(0, columns(), [&](auto lanes) {
        lanes.transform(output.getRow<T>(row), add, input.getRow<Input>(row),
                        OptionalInput<T>{bias.getRow<T>(0)});
      });
    });
  }
};

struct BiasGradient : ColumnSums<1> {
  static constexpr const char* kName = "biasGradient";

  ColumnGradient gradBias;

  size_t byteCount() const { return input.byteCount(); }

  template <typename T, typename Math, typename Lanes, typename AddTerm>
  LOCKSTEP_DEVICE void accumulate(Lanes lanes, size_t row, RowState, const AddTerm& add) const {
    add(0, lanes.load(input.getRow<T>(row)));
  }
  constexpr void finish(size_t column, const Totals& sums) const {
    gradBias.write(column, sums[0]);
  }
};

struct ActivationForward : Elementwise {
  static constexpr const char* kName = "activationForward";

  Activation kind;

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    formulas::visitActivation(kind, [&]<typename Kind>(Kind) {
      const auto apply = [](float x) { return formulas::activationForward<Kind::value, Group>(x); };
      forEachInRow(group, row, [&](auto lanes) {
        lanes.transform(output.getRow<T>(0), apply, input.getRow<T>(0));
      });
    });
  }
};

// `input` is the gradient of the activation's output. Also sums the columns of `gradInput`, which
// gives the bias gradient of a preceding linear layer.
struct ActivationBackward : ColumnSums<1> {
  static constexpr const char* kName = "activationBackward";

  Activation kind;
  TensorView saved;  // The activation's input if formulas::savesInput(kind), else its output.
  TensorView gradInput;
  ColumnGradient gradBias;

  size_t byteCount() const { return 3 * input.byteCount(); }

  template <typename T, typename Math, typename Lanes, typename AddTerm>
  LOCKSTEP_DEVICE void accumulate(Lanes lanes, size_t row, RowState, const AddTerm& add) const {
    const auto values = lanes.load(saved.getRow<T>(row));
    auto gradient = lanes.load(input.getRow<T>(row));
    formulas::visitActivation(kind, [&]<typename Kind>(Kind) {
      gradient = lanes.map(
          [](float x, float dy) { return formulas::activationBackward<Kind::value, Math>(x, dy); },
          values, gradient);
    });
    add(0, lanes.store(gradInput.getRow<T>(row), gradient));
  }
  constexpr void finish(size_t column, const Totals& sums) const {
    gradBias.write(column, sums[0]);
  }
};

// `input` is the gradient of the ReLU's output, and `output` that of its input.
struct ReluBackward : Elementwise {
  static constexpr const char* kName = "reluBackward";

  TensorView reluOutput;

  size_t byteCount() const { return 3 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto mask = [](float y, float dy) { return formulas::reluBackward(y, dy); };
    forEachInRow(group, row, [&](auto lanes) {
      lanes.transform(output.getRow<T>(0), mask, reluOutput.getRow<T>(0), input.getRow<T>(0));
    });
  }
};

// `input` has a row per sample. The backward pass is the same kernel on the gradient. The mask of a
// sample depends on its index in the global batch, not on the rank that computes it.
struct Dropout : InputShape {
  static constexpr const char* kName = "dropout";

  TensorView output;
  const uint64_t* rngSeed;  // The seed of the step.
  uint64_t layerIndex;
  size_t firstSampleIndex;
  float rate;

  constexpr size_t rows() const { return input.rows * FlatShape{input.columns}.rows(); }
  constexpr size_t columns() const { return std::min(input.columns, FlatShape::columns()); }
  size_t byteCount() const { return 2 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const FlatShape shape{input.columns};
    const size_t sample = row / shape.rows();
    const uint64_t key = hashCombine(hashCombine(*rngSeed, layerIndex), firstSampleIndex + sample);
    const auto threshold = static_cast<uint32_t>(static_cast<double>(rate) * 0x1p32);
    const float scale = 1 / (1 - rate);
    const auto drop = [&](float x, uint32_t index) {
      return x * (getRandomBits(key, index) < threshold ? 0 : scale);
    };
    shape.forEachInRow(group, row % shape.rows(), [&](auto lanes) {
      lanes.transform(output.getRow<T>(sample), drop, input.getRow<T>(sample), ElementIndex{});
    });
  }
};

// See Ops::toFixedPoint.
struct ToFixedPoint : FlatShape {
  static constexpr const char* kName = "toFixedPoint";

  const float* input;
  float limit;
  int64_t* output;
  WriteMode mode;
  int64_t* isOutOfRange;

  static constexpr DType dtype() { return DType::F32; }
  bool isAligned() const {
    return (reinterpret_cast<uintptr_t>(input) | reinterpret_cast<uintptr_t>(output)) % 16 == 0;
  }
  size_t byteCount() const { return count * (mode == WriteMode::Accumulate ? 20 : 12); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto convert = [&](float value, int64_t sum) {
      if (std::fabs(value) < limit) return sum + roundToFixedPoint(value);
      *isOutOfRange = 1;
      return sum;
    };
    forEachInRow(group, row, [&](auto lanes) {
      const auto sums =
          mode == WriteMode::Accumulate ? lanes.loadRaw(output) : lanes.broadcast(int64_t{0});
      lanes.storeRaw(output, lanes.map(convert, input, sums));
    });
  }
};

}  // namespace lockstep::kernels

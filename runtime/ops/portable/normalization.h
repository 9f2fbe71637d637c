#pragma once

#include "ops/portable/formulas.h"
#include "ops/portable/shapes.h"

namespace lockstep::kernels {

// With a `residual`, this first computes sum = input + residual, and normalizes that.
struct LayerNormForward : InputShape {
  static constexpr const char* kName = "layerNormForward";

  const float* weight;
  const float* bias;
  Standardization* statistics;  // Receives one value per row.
  TensorView output;
  TensorView residual;
  TensorView sum;

  size_t byteCount() const { return (residual ? 4 : 2) * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto count = static_cast<float>(columns());
    const T* x = residual ? sum.getRow<T>(row) : input.getRow<T>(row);
    const auto load = [&](auto lanes) { return lanes.load(x); };
    const auto addResidual = [&](auto lanes) {
      return lanes.transform(
          sum.getRow<T>(row), [](float a, float b) { return a + b; }, input.getRow<T>(row),
          residual.getRow<T>(row));
    };
    const float mean =
        (residual ? group.sum(columns(), addResidual) : group.sum(columns(), load)) / count;
    const auto square = [mean](float value) { return (value - mean) * (value - mean); };
    const float rstd = formulas::computeRstd(
        group.sum(columns(), [&](auto lanes) { return lanes.map(square, x); }) / count);
    const auto normalize = [mean, rstd](float value, float scale, float shift) {
      return (value - mean) * rstd * scale + shift;
    };
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(output.getRow<T>(row), normalize, x, weight, bias);
    });
    if (group.isLeader()) statistics[row] = {mean, rstd};
  }
};

// Computes all gradients of LayerNorm in one pass over memory. `gradResidual`, if there is one, is
// added to `gradInput`, whose column sums are the bias gradient of a preceding linear layer.
struct LayerNormBackward : ColumnSums<3> {
  static constexpr const char* kName = "layerNormBackward";
  static constexpr bool kReducesRows = true;

  const float* weight;
  const Standardization* statistics;
  TensorView gradOutput;
  TensorView gradResidual;
  TensorView gradInput;
  ColumnGradient gradWeight;
  ColumnGradient gradBias;
  ColumnGradient gradPrecedingBias;

  size_t byteCount() const { return 3 * input.byteCount() + gradResidual.byteCount(); }

  // Returns the means over the row of g = gradOutput * weight, and of g times the normalized input.
  template <typename T, typename Group>
  LOCKSTEP_DEVICE RowState reduceRow(const Group& group, size_t row) const {
    const auto multiply = [](float a, float b) { return a * b; };
    const RowState sums = group.sumPair(columns(), [&](auto lanes) {
      lanes.prefetch(getGradResidual<T>(row));
      const auto scaled = lanes.map(multiply, gradOutput.getRow<T>(row), weight);
      return std::pair(scaled, lanes.map(multiply, scaled, loadNormalized<T>(lanes, row)));
    });
    const auto count = static_cast<float>(columns());
    return {sums.first / count, sums.second / count};
  }

  template <typename T, typename Math, typename Lanes, typename AddTerm>
  LOCKSTEP_DEVICE void accumulate(Lanes lanes, size_t row, RowState means,
                                  const AddTerm& add) const {
    const auto dy = lanes.load(gradOutput.getRow<T>(row));
    const auto normalized = loadNormalized<T>(lanes, row);
    const auto backward = [&, rstd = statistics[row].rstd](float g, float scale, float x,
                                                           float residual) {
      return (g * scale - means.first - x * means.second) * rstd + residual;
    };
    add(0, lanes.map([](float a, float b) { return a * b; }, dy, normalized));
    add(1, dy);
    add(2, lanes.transform(gradInput.getRow<T>(row), backward, dy, weight, normalized,
                           getGradResidual<T>(row)));
  }

  constexpr void finish(size_t column, const Totals& sums) const {
    gradWeight.write(column, sums[0]);
    gradBias.write(column, sums[1]);
    gradPrecedingBias.write(column, sums[2]);
  }

  template <typename T>
  constexpr OptionalInput<T> getGradResidual(size_t row) const {
    return {gradResidual ? gradResidual.getRow<T>(row) : nullptr};
  }

  template <typename T, typename Lanes>
  LOCKSTEP_DEVICE auto loadNormalized(Lanes lanes, size_t row) const {
    return lanes.map([rowStatistics = statistics[row]](
                         float x) { return (x - rowStatistics.mean) * rowStatistics.rstd; },
                     input.getRow<T>(row));
  }
};

// The per-channel values that the BatchNorm kernels pass to each other. Their tensors have a row
// per pixel and a column per channel.
struct BatchNormState {
  // [2, channels]: the results of BatchNormSums, which are then all-reduced over the replicas.
  double* sums;
  float* mean;
  float* rstd;
  // The means over the global batch of gradOutput, and of gradOutput times the normalized input.
  float* gradMean;
  float* gradProjection;
  size_t channels;

  // Returns the sum of gradOutput times the normalized input, given the sums of the backward pass.
  constexpr double project(size_t channel, double gradSum, double productSum) const {
    return (productSum - mean[channel] * gradSum) * rstd[channel];
  }
};

// Sums each channel of `input`, and of input * x. The forward pass has input = x. The backward pass
// has input = gradOutput, and also writes this rank's `gradWeight` and `gradBias`.
struct BatchNormSums : ColumnSums<2, double> {
  static constexpr const char* kName = "batchNormSums";

  TensorView x;
  BatchNormState state;
  ColumnGradient gradWeight;
  ColumnGradient gradBias;

  size_t byteCount() const { return (x.data == input.data ? 1 : 2) * input.byteCount(); }

  template <typename T, typename Math, typename Lanes, typename AddTerm>
  LOCKSTEP_DEVICE void accumulate(Lanes lanes, size_t row, RowState, const AddTerm& add) const {
    const auto values = lanes.map([](double value) { return value; }, input.getRow<T>(row));
    add(0, values);
    add(1, lanes.map([](double a, double b) { return a * b; }, values, x.getRow<T>(row)));
  }

  constexpr void finish(size_t channel, const Totals& sums) const {
    state.sums[channel] = sums[0];
    state.sums[state.channels + channel] = sums[1];
    gradWeight.write(channel, state.project(channel, sums[0], sums[1]));
    gradBias.write(channel, sums[0]);
  }
};

// The base class of a kernel that computes a few scalars for each channel.
struct ChannelShape {
  BatchNormState state;
  double globalRowCount;

  constexpr size_t rows() const { return state.channels; }
  static constexpr size_t columns() { return 1; }
  static constexpr DType dtype() { return DType::F32; }
  static constexpr bool isAligned() { return false; }
  size_t byteCount() const { return state.channels * 4 * sizeof(double); }
};

// Computes the mean and rstd from the global sums, or from the running statistics if
// `globalRowCount` is zero, as it is in evaluation.
struct BatchNormStatistics : ChannelShape {
  static constexpr const char* kName = "batchNormStatistics";

  std::array<const float*, 2> runningStats;  // The mean and the variance.
  std::array<float*, 2> nextRunningStats;

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& /*group*/, size_t channel) const {
    constexpr float kMomentum = 0.1F;
    const double count = globalRowCount;
    float mean = runningStats[0][channel];
    float variance = runningStats[1][channel];
    if (count > 0) {
      const double batchMean = state.sums[channel] / count;
      const double squares =
          std::fmax(0.0, state.sums[state.channels + channel] - batchMean * state.sums[channel]);
      const auto unbiased = static_cast<float>(squares / std::fmax(1.0, count - 1));
      nextRunningStats[0][channel] = mean + kMomentum * (static_cast<float>(batchMean) - mean);
      // A batch of one value, such as the last of an epoch, gives no estimate of the variance.
      nextRunningStats[1][channel] =
          count > 1 ? variance + kMomentum * (unbiased - variance) : variance;
      mean = static_cast<float>(batchMean);
      variance = static_cast<float>(squares / count);
    }
    state.mean[channel] = mean;
    state.rstd[channel] = formulas::computeRstd(variance);
  }
};

struct BatchNormGradientMeans : ChannelShape {
  static constexpr const char* kName = "batchNormGradientMeans";

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& /*group*/, size_t channel) const {
    const double gradSum = state.sums[channel];
    const double projection = state.project(channel, gradSum, state.sums[state.channels + channel]);
    state.gradMean[channel] = static_cast<float>(gradSum / globalRowCount);
    state.gradProjection[channel] = static_cast<float>(projection / globalRowCount);
  }
};

struct BatchNormForward : InputShape {
  static constexpr const char* kName = "batchNormForward";

  BatchNormState state;
  const float* weight;
  const float* bias;
  TensorView output;
  bool appliesRelu;

  size_t byteCount() const { return 2 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto normalize = [&](float x, float mean, float rstd, float scale, float shift) {
      const float value = (x - mean) * rstd * scale + shift;
      return appliesRelu ? formulas::relu(value) : value;
    };
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(output.getRow<T>(row), normalize, input.getRow<T>(row), state.mean,
                      state.rstd, weight, bias);
    });
  }
};

struct BatchNormBackward : InputShape {
  static constexpr const char* kName = "batchNormBackward";

  BatchNormState state;
  const float* weight;
  TensorView gradOutput;
  TensorView gradInput;

  size_t byteCount() const { return 3 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto backward = [](float dy, float x, float mean, float rstd, float gradMean,
                             float gradProjection, float scale) {
      return (dy - gradMean - (x - mean) * rstd * gradProjection) * rstd * scale;
    };
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(gradInput.getRow<T>(row), backward, gradOutput.getRow<T>(row),
                      input.getRow<T>(row), state.mean, state.rstd, state.gradMean,
                      state.gradProjection, weight);
    });
  }
};

}  // namespace lockstep::kernels

#pragma once

#include "tensor/lanes.h"

// Base classes that define the iteration space of a kernel. kernel_call.h describes the interface
// of a kernel.
namespace lockstep::kernels {

// A GPU thread processes this many consecutive elements at once: 16 bytes of bf16.
constexpr size_t kMaxLaneCount = 8;

// Splits a flat array into rows of equal length.
struct FlatShape {
  static constexpr size_t kRowLength = 256;

  size_t count;

  constexpr size_t rows() const { return ceilDiv(count, kRowLength); }
  static constexpr size_t columns() { return kRowLength; }
  static constexpr bool isAligned() { return true; }

  template <typename Group, typename Visit>
  LOCKSTEP_DEVICE void forEachInRow(const Group& group, size_t row, const Visit& visit) const {
    const size_t begin = row * kRowLength;
    group.forEach(begin, count - begin < kRowLength ? count : begin + kRowLength, visit);
  }
};

// The base class of a kernel whose shape and element type are those of `input`.
struct InputShape {
  TensorView input;

  constexpr size_t rows() const { return input.rows; }
  constexpr size_t columns() const { return input.columns; }
  constexpr DType dtype() const { return input.dtype; }
  constexpr bool isAligned() const { return input.stride % kMaxLaneCount == 0; }
};

// The fp32 destination of a sum over each column, such as the gradient of a bias.
struct ColumnGradient {
  float* data = nullptr;  // Null if the sum is not required.
  WriteMode mode = WriteMode::Overwrite;

  constexpr void write(size_t column, double sum) const {
    if (data == nullptr) return;
    data[column] = static_cast<float>(sum) + (mode == WriteMode::Accumulate ? data[column] : 0);
  }
};

// The base class of a kernel that computes kCount sums over each column; see ColumnSumKernel in
// kernel_call.h.
template <size_t kCount, typename SumType = float>
struct ColumnSums : InputShape {
  static constexpr size_t kSumCount = kCount;
  static constexpr bool kReducesRows = false;
  using Sum = SumType;
  using Totals = std::array<double, kCount>;
  using RowState = std::pair<float, float>;
};

}  // namespace lockstep::kernels

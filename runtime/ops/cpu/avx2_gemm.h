#pragma once

#include "device/device.h"
#include "ops/arguments.h"

namespace lockstep {

// The elementwise operations that a GEMM applies to its product, in this order: scale,
// accumulation, bias, ReLU and ReLU mask.
struct GemmEpilogue {
  WriteMode mode = WriteMode::Overwrite;
  float scale = 1;              // Multiplies the product, but not the previous value of the result.
  const float* bias = nullptr;  // Null, or one value per column.
  bool appliesRelu = false;
  // Null, or a matrix with the layout of the result. The result is set to 0 wherever reluOutput is
  // not positive (the backward pass of a ReLU).
  const float* reluOutput = nullptr;

  // Returns the epilogue of the submatrix that begins `offset` elements into the result.
  GemmEpilogue advance(size_t offset, size_t firstColumn) const {
    return {mode, scale, bias == nullptr ? nullptr : bias + firstColumn, appliesRelu,
            reluOutput == nullptr ? nullptr : reluOutput + offset};
  }
};

// A matrix whose element (i, j) is data[rowOffsets[i] + columnOffsets[j]]. This describes strided
// and transposed matrices, and also the patches of a convolution without a copy of each.
struct IndexedMatrix {
  const float* data;
  std::span<const size_t> rowOffsets;
  std::span<const size_t> columnOffsets;

  IndexedMatrix transpose() const { return {data, columnOffsets, rowOffsets}; }
};

// A matrix whose row i is contiguous and begins at data[rowOffsets[i]].
struct IndexedRows {
  float* data;
  std::span<const size_t> rowOffsets;
};

// Fills `offsets` with the first `count` multiples of `stride`, and returns them.
std::span<const size_t> fillOffsets(std::vector<size_t>& offsets, size_t count, size_t stride);

// An fp32 GEMM for one thread. oneDNN's AVX2 GEMM loses up to 40% of its speed on power-of-two
// strides. This one always packs `b`, and packs `a` too if its stride would cause cache misses.
class Avx2Gemm {
 public:
  explicit Avx2Gemm(Device& device) : workspace_(device) {}

  // Both overloads compute c = epilogue(a * b).
  void multiply(GemmOperand a, GemmOperand b, TensorView c, const GemmEpilogue& epilogue);
  void multiply(IndexedMatrix a, GemmOperand b, IndexedRows c, const GemmEpilogue& epilogue);

 private:
  float* getPackedB();
  IndexedMatrix packA(GemmOperand a);

  Workspace workspace_;
  std::vector<size_t> aRowOffsets_;
  std::vector<size_t> aColumnOffsets_;
  std::vector<size_t> cRowOffsets_;
};

// Returns a block of `operand`. The ranges refer to the matrix after any transposition.
GemmOperand sliceOperand(GemmOperand operand, IndexRange rows, IndexRange columns);

}  // namespace lockstep

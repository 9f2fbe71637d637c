#pragma once

#include <variant>

#include "ops/portable/elementwise.h"
#include "ops/portable/images.h"
#include "ops/portable/losses.h"
#include "ops/portable/normalization.h"
#include "ops/portable/sequences.h"

// A portable kernel is a struct of arguments whose code is written once and launched by each
// device. It has a kName and these functions:
//
//   rows(), columns()  The size of its 2-D iteration space.
//   dtype()            Selects the element type T, float or BFloat16, that its code is given.
//   isAligned()        True if all its rows start at multiples of kMaxLaneCount elements.
//   byteCount()        Its minimum device memory traffic, which `lockstep bench step` reports.
//
// Its code gets a `group`: the threads (GPU) or SIMD lanes (CPU) that share a row. A group has
//
//   forEach(begin, end, visit)      Calls visit(lanes) for Lanes that cover the range. A column
//                                   belongs to the same thread in every call for the same range.
//   forEachVector(count, visit)     Like forEach(0, count, visit), but explicitly vectorized on
//                                   the CPU, for a `visit` that contains a loop.
//   forEachIndex(begin, end, visit) Calls visit(index) for each index.
//   sum, max (count, term)          Reduces the Packs that term(lanes) returns. Every thread of
//                                   the group gets the result.
//   sumPair(count, term)            Like sum, for a `term` that returns a std::pair of Packs.
//   isLeader()                      True for exactly one of its threads.
//
// Lanes are consecutive column indices, and a Pack holds one value for each; see tensor/lanes.h.
//
// A kernel has one of three forms. A row kernel defines run<T>(group, row), and its rows are
// independent. The concepts below describe the other two.
namespace lockstep {

// run<T> returns the row's LossTotals, and finish receives their sum over all rows.
template <typename Kernel>
concept LossKernel = std::is_base_of_v<kernels::Loss, Kernel>;

// Computes kSumCount sums of type Sum over each column. accumulate<T, Math>(lanes, row, rowState,
// add) calls add(sumIndex, pack), and may store elementwise results as well. If kReducesRows is
// true, rowState is the result of reduceRow<T>(group, row). finish(column, sums) gets the totals.
template <typename Kernel>
concept ColumnSumKernel = requires { Kernel::kSumCount; };

// A wrapper, so that ops.h can declare Ops::launch without including the kernels.
struct KernelCall {
  template <typename Kernel>
  KernelCall(const Kernel& arguments) : kernel(arguments) {}

  std::variant<kernels::Add, kernels::AddBias, kernels::Copy, kernels::ToFixedPoint,
               kernels::ActivationForward, kernels::ActivationBackward, kernels::ReluBackward,
               kernels::BiasGradient, kernels::Dropout, kernels::Transpose, kernels::PoolForward,
               kernels::PoolBackward, kernels::LayerNormForward, kernels::LayerNormBackward,
               kernels::BatchNormSums, kernels::BatchNormStatistics, kernels::BatchNormForward,
               kernels::BatchNormGradientMeans, kernels::BatchNormBackward,
               kernels::EmbeddingForward, kernels::TokenSegmentSums,
               kernels::TokenEmbeddingBackward, kernels::CausalSoftmax, kernels::SoftmaxBackward,
               kernels::CrossEntropy, kernels::ElementwiseLoss>
      kernel;
};

}  // namespace lockstep

// Launches the portable kernels (ops/portable, written once for the CPU and the GPU) on the CPU,
// where the SIMD lanes of one thread share a row.

#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include <unsupported/Eigen/SpecialFunctions>

#include "ops/cpu/cpu_ops.h"
#include "ops/cpu/transpose.h"
#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

// The `group` of a portable kernel; see ops/portable/kernel_call.h. Except in forEachVector, it
// visits one element at a time, and the compiler vectorizes that loop.
struct SimdGroup {
  // Returns 2^n * exp(r), with |r| <= ln(2) / 2 and a Taylor polynomial for exp(r). Unlike a call
  // of glibc's vectorized expf, it leaves the loop's other values in registers.
  static float exp(float x) {
    constexpr float kLimit = 80;         // Keeps 2^n a normal number. NaN passes through.
    constexpr float kShift = 0x1.8p23F;  // Adding it rounds to an integer, in the lowest bits.
    // NOLINTNEXTLINE(modernize-use-std-numbers): with few bits, its products with n are exact.
    constexpr float kLn2High = 0x1.62ep-1F;
    constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
    x = std::min(std::max(x, -kLimit), kLimit);
    const float shifted = x * std::numbers::log2e_v<float> + kShift;
    const float n = shifted - kShift;
    const float r = x - n * kLn2High - n * kLn2Low;
    const float high = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    const float polynomial = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * high)));
    return polynomial * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  }
  static float reciprocal(float x) { return 1 / x; }
  static float tanh(float x) { return Eigen::numext::tanh(x); }
  static float erf(float x) { return Eigen::numext::erf(x); }

  static bool isLeader() { return true; }

  template <typename Visit>
  static void forEachIndex(size_t begin, size_t end, const Visit& visit) {
    for (size_t i = begin; i < end; ++i) visit(i);
  }

  template <typename Visit>
  static void forEach(size_t begin, size_t end, const Visit& visit) {
#pragma omp simd
    for (size_t i = begin; i < end; ++i) visit(Lanes<1>{i});
  }

  template <typename Visit>
  static void forEachVector(size_t count, const Visit& visit) {
    constexpr size_t kLaneCount = Eigen::internal::packet_traits<float>::size;
    size_t i = 0;
    for (; i + kLaneCount <= count; i += kLaneCount) visit(Lanes<kLaneCount>{i});
    for (; i < count; ++i) visit(Lanes<1>{i});
  }

  template <typename Term>
  static float sum(size_t count, const Term& getTerm) {
    return reduce<1>(count, 0, std::plus(), getTerm)[0];
  }

  template <typename Term>
  static std::pair<float, float> sumPair(size_t count, const Term& getTerms) {
    const auto sums = reduce<2>(count, 0, std::plus(), [&](Lanes<1> lanes) {
      const auto terms = getTerms(lanes);
      return std::array{terms.first[0], terms.second[0]};
    });
    return {sums[0], sums[1]};
  }

  template <typename Term>
  static float max(size_t count, const Term& getTerm) {
    return reduce<1>(count, -INFINITY, [](float a, float b) { return b > a ? b : a; }, getTerm)[0];
  }

 private:
  // Reduces each of the kCount values that getTerms returns. OpenMP's own reduction has a single
  // accumulator and combines its lanes one by one, so its latency dominates on short rows.
  template <size_t kCount, typename Combine, typename Terms>
  static std::array<float, kCount> reduce(size_t count, float identity, const Combine& combine,
                                          const Terms& getTerms) {
    constexpr size_t kWidth = 16;
    std::array<std::array<float, kWidth>, kCount> partials;
    for (auto& partial : partials) partial.fill(identity);
    // This is a separate lambda, so that `omp simd` does not privatize `terms` as a per-lane array.
    const auto addTerms = [&](size_t index, size_t lane) {
      const auto terms = getTerms(Lanes<1>{index});
      partials[0][lane] = combine(partials[0][lane], terms[0]);
      if constexpr (kCount == 2) partials[1][lane] = combine(partials[1][lane], terms[1]);
    };
    size_t first = 0;
    for (; first + kWidth <= count; first += kWidth) {
#pragma omp simd
      for (size_t lane = 0; lane < kWidth; ++lane) addTerms(first + lane, lane);
    }
#pragma omp simd
    for (size_t lane = 0; lane < count % kWidth; ++lane) addTerms(first + lane, lane);

    std::array<float, kCount> totals{};
    for (size_t i = 0; i < kCount; ++i) {
      std::array<float, 4> quarter{};
      const auto& all = partials[i];
#pragma omp simd
      for (size_t j = 0; j < 4; ++j) {
        quarter[j] = combine(combine(all[j], all[j + 8]), combine(all[j + 4], all[j + 12]));
      }
      totals[i] = combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]));
    }
    return totals;
  }
};

// These three functions take a copy of the kernel, which no store can alias, so that its fields
// stay in registers.
template <typename T, typename Kernel>
[[gnu::flatten]] void runRows(const Kernel kernel, IndexRange rows) {
  const auto runAll = [&] {
    for (size_t row = rows.begin; row < rows.end; ++row) kernel.template run<T>(SimdGroup(), row);
  };
  if constexpr (std::is_base_of_v<kernels::Pooling, Kernel>) {
    // This branch inlines runAll with a constant kernelSize, so the compiler unrolls the loops over
    // the pooling window.
    if (kernel.kernelSize == 2) return runAll();
  }
  runAll();
}

template <typename T, typename Kernel>
[[gnu::flatten]] kernels::LossTotals sumLoss(const Kernel kernel, IndexRange rows) {
  kernels::LossTotals totals{};
  for (size_t row = rows.begin; row < rows.end; ++row) {
    totals = totals + kernel.template run<T>(SimdGroup(), row);
  }
  return totals;
}

// `sums` has the shape [kSumCount, columns].
template <typename T, typename Kernel>
[[gnu::flatten]] void sumColumns(const Kernel kernel, IndexRange rows, typename Kernel::Sum* sums) {
  const size_t columnCount = kernel.columns();
  std::fill_n(sums, Kernel::kSumCount * columnCount, 0);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    typename Kernel::RowState state;
    if constexpr (Kernel::kReducesRows) state = kernel.template reduceRow<T>(SimdGroup(), row);
    SimdGroup::forEach(0, columnCount, [&](Lanes<1> lanes) {
      kernel.template accumulate<T, SimdGroup>(lanes, row, state, [&](size_t index, auto terms) {
        sums[index * columnCount + lanes.first] += terms[0];
      });
    });
  }
}

// Runs `kernel` on F32 tensors in SIMD register tiles, instead of with the portable implementation,
// which loads one element at a time.
void transposeMatrices(const kernels::Transpose& kernel, IndexRange matrices) {
  const size_t width = kernel.input.columns / kernel.height;
  for (size_t i = matrices.begin; i < matrices.end; ++i) {
    transposeRows({kernel.input.getRow<float>(i), DType::F32, kernel.height, width},
                  {0, kernel.height},
                  {kernel.output.getRow<float>(0) + i * kernel.input.columns, DType::F32, width,
                   kernel.height});
  }
}

}  // namespace

template <typename T, typename Kernel>
void CpuOps::launchAs(const Kernel& kernel) {
  const size_t rowCount = kernel.rows();
  const size_t columnCount = kernel.columns();
  const auto taskCount = static_cast<size_t>(getTaskCount(rowCount, columnCount));
  if constexpr (ColumnSumKernel<Kernel>) {
    const size_t sumCount = roundUp(Kernel::kSumCount * columnCount, kAlignmentFloats);
    auto* partials = partialSums_.reserve<typename Kernel::Sum>(taskCount * sumCount);
    parallelFor(rowCount, columnCount, [&](IndexRange rows, size_t task) {
      sumColumns<T>(kernel, rows, partials + task * sumCount);
    });
    for (size_t column = 0; column < columnCount; ++column) {
      typename Kernel::Totals totals{};
      for (size_t task = 0; task < taskCount; ++task) {
        for (size_t i = 0; i < totals.size(); ++i) {
          totals[i] += partials[task * sumCount + i * columnCount + column];
        }
      }
      kernel.finish(column, totals);
    }
  } else if constexpr (LossKernel<Kernel>) {
    auto* partials = partialSums_.reserve<kernels::LossTotals>(taskCount);
    parallelFor(rowCount, columnCount,
                [&](IndexRange rows, size_t task) { partials[task] = sumLoss<T>(kernel, rows); });
    kernel.finish(std::accumulate(partials, partials + taskCount, kernels::LossTotals{}));
  } else {
    if constexpr (std::is_same_v<Kernel, kernels::Transpose> && std::is_same_v<T, float>) {
      if (kernel.mode == WriteMode::Overwrite) {
        return parallelFor(
            kernel.input.rows, kernel.input.columns,
            [&](IndexRange rows, size_t /*task*/) { transposeMatrices(kernel, rows); });
      }
    }
    parallelFor(rowCount, columnCount,
                [&](IndexRange rows, size_t /*task*/) { runRows<T>(kernel, rows); });
  }
}

void CpuOps::launch(const KernelCall& call) {
  std::visit(
      [this](const auto& kernel) {
        visitFloatType(kernel.dtype(), [&, this]<typename T>(T) { this->launchAs<T>(kernel); });
      },
      call.kernel);
}

}  // namespace lockstep

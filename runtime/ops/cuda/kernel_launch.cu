// Launches the portable kernels (ops/portable, written once for the CPU and the GPU) on a GPU.

#include <bit>

#include "ops/cuda/thread_group.cuh"
#include "ops/portable/kernel_call.h"

namespace lockstep::cuda {
namespace {

// Returns the number of packs in a row, and so how many threads can work on it at a time. A pack is
// what a thread loads at once: kMaxLaneCount elements if the rows are aligned, and otherwise one.
template <typename Kernel>
size_t getPackCount(const Kernel& kernel) {
  return kernel.isAligned() ? ceilDiv(kernel.columns(), kernels::kMaxLaneCount) : kernel.columns();
}

// A row gets a whole block if every thread then has work, and otherwise up to a warp.
template <typename Kernel>
unsigned chooseGroupSize(const Kernel& kernel, unsigned blockSize) {
  const size_t packCount = getPackCount(kernel);
  if (packCount >= blockSize) return blockSize;
  return std::min(std::bit_ceil(static_cast<unsigned>(packCount)), unsigned{kWarpSize});
}

template <typename T, typename Kernel>
void launchRows(LaunchContext context, const Kernel& kernel) {
  const unsigned groupSize = chooseGroupSize(kernel, kBlockSize);
  const bool isAligned = kernel.isAligned();
  launchGrid<kBlockSize, 4>(
      context, getBlockCount(context, kernel.rows() * groupSize), [=] __device__() {
        const ThreadGroup group(groupSize, isAligned);
        gridDependencySync();
        gridStrideLoop(
            kernel.rows(), [&](size_t row) { kernel.template run<T>(group, row); }, groupSize);
      });
}

// The blocks are as large as possible, so that the rows in flight fit in the L1 cache.
template <typename T, typename Kernel>
void launchLoss(LaunchContext context, const Kernel& kernel, GridSums* gridSums) {
  const unsigned groupSize = chooseGroupSize(kernel, kMaxBlockSize);
  const bool isAligned = kernel.isAligned();
  const size_t blockCount = std::min({ceilDiv<size_t>(kernel.rows() * groupSize, kMaxBlockSize),
                                      context.smCount, GridSums::kMaxBlockCount});
  launchGrid<kMaxBlockSize>(context, blockCount, [=] __device__() {
    const ThreadGroup group(groupSize, isAligned);
    gridDependencySync();
    kernels::LossTotals totals{};
    gridStrideLoop(
        kernel.rows(), [&](size_t row) { totals = totals + kernel.template run<T>(group, row); },
        groupSize);
    if (!group.isLeader()) totals = {};
    sumOverGrid({totals.loss, totals.accuracy}, gridSums,
                [&](const std::array<double, 2>& sums) { kernel.finish({sums[0], sums[1]}); });
  });
}

// The first stage of a ColumnSumKernel. The rows are divided into `bandCount` bands: band b has
// rows b, b + bandCount, and so on. A thread sums kLaneCount adjacent columns over one band, in
// registers.
template <typename T, size_t kLaneCount, typename Kernel>
struct BandSums {
  using Sum = Kernel::Sum;

  Kernel kernel;
  size_t threadsPerBand;
  size_t bandCount;
  Sum* partials;  // [bandCount, kSumCount, columns].

  __device__ void operator()() const {
    const size_t band = getGlobalThreadIndex() / threadsPerBand;
    const Lanes<kLaneCount, (kLaneCount > 1)> lanes{getGlobalThreadIndex() % threadsPerBand *
                                                    kLaneCount};
    const bool hasColumns = lanes.first < kernel.columns();
    std::array<Pack<Sum, kLaneCount>, Kernel::kSumCount> sums{};
    const auto add = [&](size_t index, const Pack<Sum, kLaneCount>& terms) {
      lanes.forEach([&](size_t lane) { sums[index][lane] += terms[lane]; });
    };
    gridDependencySync();
    if (band >= bandCount) return;

    [[maybe_unused]] constexpr int kUnroll = Kernel::kReducesRows ? 1 : 2;
#pragma unroll kUnroll
    for (size_t row = band; row < kernel.rows(); row += bandCount) {
      typename Kernel::RowState state;
      if constexpr (Kernel::kReducesRows) {
        state = kernel.template reduceRow<T>(ThreadGroup(blockDim.x, kLaneCount > 1), row);
      }
      if (hasColumns) kernel.template accumulate<T, GpuMath>(lanes, row, state, add);
    }
#pragma unroll
    for (size_t i = 0; i < Kernel::kSumCount; ++i) {
      Sum* destination = partials + (band * Kernel::kSumCount + i) * kernel.columns();
      if (hasColumns) lanes.storeRaw(destination, sums[i]);
    }
  }
};

// The second stage, which adds the bands in double precision and in a fixed order.
template <typename Kernel>
struct ColumnTotals {
  Kernel kernel;
  const Kernel::Sum* partials;
  size_t bandCount;
  unsigned columnsPerBlock;

  __device__ void operator()() const {
    __shared__ std::array<typename Kernel::Totals, kBlockSize> shared;
    const size_t columnCount = kernel.columns();
    const size_t column = size_t{blockIdx.x} * columnsPerBlock + threadIdx.x % columnsPerBlock;
    const size_t end = column < columnCount ? bandCount : 0;
    typename Kernel::Totals totals{};
    gridDependencySync();
#pragma unroll 4
    for (size_t band = threadIdx.x / columnsPerBlock; band < end;
         band += kBlockSize / columnsPerBlock) {
      for (size_t i = 0; i < totals.size(); ++i) {
        totals[i] += partials[(band * totals.size() + i) * columnCount + column];
      }
    }
    for (unsigned half = kBlockSize / 2; half >= columnsPerBlock; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) shared[threadIdx.x] = totals;
      __syncthreads();
      if (threadIdx.x >= half) continue;
      for (size_t i = 0; i < totals.size(); ++i) totals[i] += shared[threadIdx.x + half][i];
    }
    if (threadIdx.x < columnsPerBlock && column < columnCount) kernel.finish(column, totals);
  }
};

template <typename T, typename Kernel>
void launchColumnSums(CudaOps& ops, const Kernel& kernel) {
  constexpr unsigned kBlocksPerSm = Kernel::kReducesRows ? 3 : 4;
  constexpr size_t kMinRowsPerBand = 4;
  const LaunchContext context = ops.getContext();
  size_t threadsPerBand = getPackCount(kernel);
  unsigned blockSize = kBlockSize;
  if (Kernel::kReducesRows) {
    // A block must not span bands, because all its threads reduce the same row in reduceRow.
    blockSize = static_cast<unsigned>(
        std::min<size_t>(roundUp<size_t>(threadsPerBand, kWarpSize), kBlockSize));
    threadsPerBand = roundUp<size_t>(threadsPerBand, blockSize);
  }
  // Limit the band count so that all blocks are resident at once.
  const size_t bandCount =
      std::min(ceilDiv(kernel.rows(), kMinRowsPerBand),
               std::max<size_t>(context.smCount * kBlocksPerSm * kBlockSize / threadsPerBand, 1));
  using Sum = Kernel::Sum;
  auto* partials = reinterpret_cast<Sum*>(
      ops.reserveWorkspace(bandCount * Kernel::kSumCount * kernel.columns() * sizeof(Sum)));
  const auto blockCount = ceilDiv<size_t>(bandCount * threadsPerBand, blockSize);
  if (kernel.isAligned()) {
    launchGrid<kBlockSize, kBlocksPerSm>(
        context, blockCount,
        BandSums<T, kernels::kMaxLaneCount, Kernel>{kernel, threadsPerBand, bandCount, partials},
        blockSize);
  } else {
    launchGrid<kBlockSize, kBlocksPerSm>(
        context, blockCount, BandSums<T, 1, Kernel>{kernel, threadsPerBand, bandCount, partials},
        blockSize);
  }

  // Wide matrices get coalesced loads, and narrow ones more threads per column.
  const auto columnsPerBlock = static_cast<unsigned>(
      std::clamp<size_t>(std::bit_floor(kernel.columns() / 64), 1, kBlockSize / 2));
  launchGrid(context, ceilDiv<size_t>(kernel.columns(), columnsPerBlock),
             ColumnTotals<Kernel>{kernel, partials, bandCount, columnsPerBlock});
}

template <typename T, typename Kernel>
void launchAs(CudaOps& ops, const Kernel& kernel, [[maybe_unused]] GridSums* gridSums) {
  if constexpr (ColumnSumKernel<Kernel>) {
    launchColumnSums<T>(ops, kernel);
  } else if constexpr (LossKernel<Kernel>) {
    launchLoss<T>(ops.getContext(), kernel, gridSums);
  } else {
    launchRows<T>(ops.getContext(), kernel);
  }
}

}  // namespace

void CudaOps::launch(const KernelCall& call) {
  std::visit(
      [this](const auto& kernel) {
        if (kernel.dtype() == DType::F32) return launchAs<float>(*this, kernel, gridSums_.data());
        launchAs<BFloat16>(*this, kernel, gridSums_.data());
      },
      call.kernel);
}

}  // namespace lockstep::cuda

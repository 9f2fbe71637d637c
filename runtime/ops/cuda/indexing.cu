// Gathers the samples of a batch, and sorts its tokens.

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "ops/cuda/thread_group.cuh"

namespace lockstep::cuda {
namespace {

template <typename Source>
__device__ void gatherRow(const GatherArgs& gather, size_t sourceRow, size_t row) {
  const TensorView output = gather.output;
  const auto* source =
      reinterpret_cast<const Source*>(gather.table.data) + sourceRow * output.columns;
  const bool isAligned = output.columns % kernels::kMaxLaneCount == 0 &&
                         reinterpret_cast<uintptr_t>(gather.table.data) % 16 == 0;
  const auto preprocess = [&](float value, uint32_t column) {
    return gather.preprocess(value, column);
  };
  ThreadGroup(blockDim.x, isAligned).forEach(0, output.columns, [&](auto lanes) {
    const auto values = lanes.loadRaw(source);
    if (output.dtype == DType::I32) {
      return lanes.storeRaw(output.getRow<int32_t>(row),
                            lanes.map([](Source id) { return static_cast<int32_t>(id); }, values));
    }
    const auto floats = lanes.map([](Source value) { return static_cast<float>(value); }, values);
    visitFloatType(output.dtype, [&]<typename T>(T) {
      lanes.transform(output.getRow<T>(row), preprocess, floats, ElementIndex{});
    });
  });
}

}  // namespace

// A block copies one row of one of the two matrices. The host wrote `rowIndices`, in pinned memory,
// before it enqueued the kernel. The block can therefore read its index before gridDependencySync
// waits for the preceding kernel, which hides the PCIe latency.
void CudaOps::gatherRows(std::span<const size_t> rowIndices,
                         const std::array<GatherArgs, 2>& gathers) {
  const size_t* indices = rowIndices.data();
  const auto gather = [=] __device__() {
    __shared__ size_t sourceRow;
    const size_t row = blockIdx.x / 2;
    if (threadIdx.x == 0) sourceRow = *static_cast<const volatile size_t*>(indices + row);
    __syncthreads();
    gridDependencySync();
    const GatherArgs& args = gathers[blockIdx.x % 2];
    visitDType(args.table.type,
               [&](auto zero) { gatherRow<decltype(zero)>(args, sourceRow, row); });
  };
  const bool isWide = std::max(gathers[0].output.columns, gathers[1].output.columns) > kBlockSize;
  launchGrid(getContext(), 2 * rowIndices.size(), gather, isWide ? kBlockSize / 2 : kWarpSize);
}

SortedTokens CudaOps::sortTokens(TensorView tokens, size_t vocabularySize) {
  const size_t count = tokens.size();
  auto* ids = sortedTokens_.reserve<int32_t>(3 * count);
  int32_t* indices = ids + count;
  int32_t* unsortedIndices = indices + count;
  launchForEach(getContext(), count,
                [=] __device__(size_t i) { unsortedIndices[i] = static_cast<int32_t>(i); });

  // CUB's radix sort is stable. A call without a workspace only returns the size that it needs.
  const int keyBitCount = std::bit_width(vocabularySize);
  size_t workspaceBytes = 0;
  const auto sort = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, workspaceBytes, tokens.getRow<uint32_t>(0),
                                          reinterpret_cast<uint32_t*>(ids), unsortedIndices,
                                          indices, static_cast<int>(count),
                                          /*begin_bit=*/0, keyBitCount, getContext().stream),
          "cub::DeviceRadixSort::SortPairs");
  };
  // Clear this thread's last CUDA error, such as that of an abandoned graph capture. CUB would
  // otherwise return it as its own.
  cudaGetLastError();
  sort(nullptr);
  sort(reserveWorkspace(workspaceBytes));
  return {ids, indices};
}

}  // namespace lockstep::cuda

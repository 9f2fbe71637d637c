#pragma once

#include <algorithm>

#include "base/memory.h"
#include "device/cuda/handles.h"

namespace lockstep::cuda {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kBlockSize = 256;
constexpr unsigned kMaxBlockSize = 1024;

// Waits for the previous kernel in the stream, and lets the next one launch.
// Every kernel calls this before it accesses device memory. From sm_90 on, programmatic dependent
// launch starts a kernel while its predecessor still runs, which hides most of the launch latency.
// The compiler may hoist a load through a __restrict__ pointer above this call, so kernels must not
// use __restrict__.
__device__ inline void gridDependencySync() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <unsigned kMaxThreads, unsigned kMinBlocks, typename Body>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks)
    runBody(const __grid_constant__ Body body) {
  body();
}

// Runs `body` on every thread of the grid. The template arguments are its __launch_bounds__.
template <unsigned kMaxThreads = kBlockSize, unsigned kMinBlocks = 1, typename Body>
void launchGrid(LaunchContext context, size_t blockCount, const Body& body,
                unsigned blockSize = kMaxThreads) {
  if (blockCount == 0) return;
  const auto kernel = runBody<kMaxThreads, kMinBlocks, Body>;
  // Check the kernel's PTX version, not the GPU's compute capability: code that was compiled for an
  // architecture before sm_90 has an empty gridDependencySync, even on a newer GPU.
  static const bool hasDependencySync = [kernel] {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
    return attributes.ptxVersion >= 90;
  }();
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(blockCount)),
                                  .blockDim = dim3(blockSize),
                                  .dynamicSmemBytes = 0,
                                  .stream = context.stream,
                                  .attrs = &attribute,
                                  .numAttrs = hasDependencySync ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, body), "cudaLaunchKernelEx");
}

// Returns the number of blocks that gives `threadCount` threads, up to a few waves of the GPU.
inline size_t getBlockCount(LaunchContext context, size_t threadCount) {
  constexpr size_t kMaxBlocksPerSm = 64;
  return std::min(ceilDiv<size_t>(threadCount, kBlockSize), context.smCount * kMaxBlocksPerSm);
}

__device__ inline size_t getGlobalThreadIndex() {
  return size_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Distributes the indices below `count` over the grid's groups of `groupSize` threads, which
// divides the block size.
template <typename Visit>
__device__ void gridStrideLoop(size_t count, const Visit& visit, unsigned groupSize = 1) {
  const size_t groupsPerBlock = blockDim.x / groupSize;
  for (size_t i = blockIdx.x * groupsPerBlock + threadIdx.x / groupSize; i < count;
       i += gridDim.x * groupsPerBlock) {
    visit(i);
  }
}

// Launches a kernel that calls visit(i) for each i below `count`.
template <typename Visit>
void launchForEach(LaunchContext context, size_t count, Visit visit) {
  launchGrid(context, getBlockCount(context, count), [=] __device__() {
    gridDependencySync();
    gridStrideLoop(count, visit);
  });
}

}  // namespace lockstep::cuda

#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "emulated/stream.h"

// The subset of CUDA C++ that a host compiler needs to build the .cu files. Each thread of a block
// is a fiber that runs until its next barrier, so a missing barrier reproducibly gives a wrong
// result.

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's.
#undef __shared__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
#define __expf expf

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace lockstep::emulated {

void runGrid(dim3 grid, dim3 block, const std::function<void()>& kernel);
// Waits for the warp lanes in `mask`, which must be an aligned range that includes this thread.
void syncWarp(unsigned mask);

}  // namespace lockstep::emulated

void __syncthreads();
int __syncthreads_or(bool predicate);

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, unsigned laneMask) {
  static std::array<T, 1024> values;
  values[threadIdx.x] = value;
  lockstep::emulated::syncWarp(mask);
  const T result = values[threadIdx.x ^ laneMask];
  lockstep::emulated::syncWarp(mask);
  return result;
}

inline void __threadfence() {}

inline float __fdividef(float a, float b) {
  return a / b;
}

inline double __ldcg(const double* address) {
  return *address;
}

inline unsigned atomicInc(unsigned* counter, unsigned last) {
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

template <typename Body>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, void (* /*kernel*/)(Body)) {
  return cudaSuccess;
}

template <typename Body>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Body),
                               const Body& body) {
  lockstep::emulated::enqueue([=, grid = config->gridDim, block = config->blockDim] {
    lockstep::emulated::runGrid(grid, block, [&] { kernel(body); });
  });
  return cudaSuccess;
}

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortPairs(const void* workspace, size_t& workspaceBytes, const uint32_t* keys,
                               uint32_t* sortedKeys, const int32_t* values, int32_t* sortedValues,
                               int count, int /*begin_bit*/, int endBit, cudaStream_t /*stream*/) {
    workspaceBytes = 1;
    if (workspace == nullptr) return cudaSuccess;
    lockstep::emulated::enqueue([=] {
      std::vector<int> order(static_cast<size_t>(count));
      std::ranges::iota(order, 0);
      std::ranges::stable_sort(order, {}, [&](int i) { return keys[i] % (uint64_t{1} << endBit); });
      std::ranges::transform(order, sortedKeys, [&](int i) { return keys[i]; });
      std::ranges::transform(order, sortedValues, [&](int i) { return values[i]; });
    });
    return cudaSuccess;
  }
};

}  // namespace cub

namespace cuda::ptx {

inline unsigned long long get_sreg_globaltimer() {
  return 0;
}

}  // namespace cuda::ptx
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

#pragma once

#include "device/cuda/launch.cuh"
#include "ops/cuda/cuda_ops.h"
#include "ops/portable/shapes.h"

namespace lockstep::cuda {

using AlignedLanes = Lanes<kernels::kMaxLaneCount, /*kIsAligned=*/true>;

// exp and reciprocal use the special function unit, and are accurate to a few ulp.
struct GpuMath {
  __device__ static float exp(float x) { return __expf(x); }
  __device__ static float reciprocal(float x) { return __fdividef(1, x); }
  __device__ static float tanh(float x) { return tanhf(x); }
  __device__ static float erf(float x) { return erff(x); }
};

// The `group` of a portable kernel; see ops/portable/kernel_call.h. Its size is a power of two up
// to the warp size, or else it is the whole block.
class ThreadGroup : public GpuMath {
 public:
  __device__ ThreadGroup(unsigned size, bool isAligned)
      : size_(size), rank_(threadIdx.x % size), isAligned_(isAligned) {}

  __device__ bool isLeader() const { return rank_ == 0; }

  template <typename Visit>
  __device__ void forEachIndex(size_t begin, size_t end, const Visit& visit) const {
#pragma unroll 1
    for (size_t i = begin + rank_; i < end; i += size_) visit(i);
  }

  // `begin` is a multiple of kMaxLaneCount.
  template <int kUnroll = 1, typename Visit>
  __device__ void forEach(size_t begin, size_t end, const Visit& visit) const {
    constexpr unsigned kLanes = kernels::kMaxLaneCount;
    const unsigned packCount = isAligned_ ? static_cast<unsigned>((end - begin) / kLanes) : 0;
#pragma unroll kUnroll
    for (unsigned i = rank_; i < packCount; i += size_) {
      visit(AlignedLanes{begin + size_t{i} * kLanes});
    }
    forEachIndex(begin + size_t{packCount} * kLanes, end, [&](size_t i) { visit(Lanes<1>{i}); });
  }

  template <typename Visit>
  __device__ void forEachVector(size_t count, const Visit& visit) const {
    forEach(0, count, visit);
  }

  template <typename Term>
  __device__ float sum(size_t count, const Term& getTerm) const {
    float total = 0;
    forEach(0, count, [&](auto lanes) { addLanes(total, getTerm(lanes)); });
    return sumOverGroup(std::array{total})[0];
  }

  template <typename Term>
  __device__ std::pair<float, float> sumPair(size_t count, const Term& getTerms) const {
    std::array<float, 2> totals{};
    forEach(0, count, [&](auto lanes) {
      const auto terms = getTerms(lanes);
      addLanes(totals[0], terms.first);
      addLanes(totals[1], terms.second);
    });
    totals = sumOverGroup(totals);
    return {totals[0], totals[1]};
  }

  // The loop is unrolled to keep several loads in flight, because max is the first pass of a
  // softmax and so reads its row from device memory, not from the cache.
  template <typename Term>
  __device__ float max(size_t count, const Term& getTerm) const {
    float largest = -INFINITY;
    forEach<4>(0, count, [&](auto lanes) {
      const auto terms = getTerm(lanes);
      lanes.forEach([&](size_t lane) { largest = fmaxf(largest, terms[lane]); });
    });
    return reduce(std::array{largest}, [](float a, float b) { return fmaxf(a, b); })[0];
  }

  // Every thread of the group must call this. All get a bitwise-identical result.
  template <typename T, size_t kCount>
  __device__ std::array<T, kCount> sumOverGroup(const std::array<T, kCount>& values) const {
    return reduce(values, [](T a, T b) { return a + b; });
  }

 private:
  template <size_t kCount>
  __device__ static void addLanes(float& total, const Pack<float, kCount>& terms) {
    Lanes<kCount>::forEach([&](size_t lane) { total += terms[lane]; });
  }

  template <typename T, size_t kCount, typename Combine>
  __device__ std::array<T, kCount> reduce(std::array<T, kCount> values,
                                          const Combine& combine) const {
    const unsigned width = size_ < kWarpSize ? size_ : kWarpSize;
    const unsigned mask = ~0U >> (kWarpSize - width) << (threadIdx.x % kWarpSize & ~(width - 1));
    for (unsigned offset = width / 2; offset > 0; offset /= 2) {
      for (T& value : values) value = combine(value, __shfl_xor_sync(mask, value, offset));
    }
    if (size_ <= kWarpSize) return values;

    __shared__ std::array<std::array<T, kCount>, kMaxBlockSize / kWarpSize> warpValues;
    if (threadIdx.x % kWarpSize == 0) warpValues[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    values = warpValues[0];
    for (unsigned warp = 1; warp < size_ / kWarpSize; ++warp) {
      for (size_t i = 0; i < kCount; ++i) values[i] = combine(values[i], warpValues[warp][i]);
    }
    __syncthreads();
    return values;
  }

  unsigned size_;
  unsigned rank_;
  bool isAligned_;
};

// Sums `values` over all threads of the grid, and calls `finish` with the result on one thread.
// Atomic additions would not be deterministic, so the block that finishes last adds the partial
// sums of all blocks in a fixed order.
template <typename Finish>
__device__ void sumOverGrid(std::array<double, 2> values, GridSums* shared, const Finish& finish) {
  const ThreadGroup block(blockDim.x, /*isAligned=*/false);
  values = block.sumOverGroup(values);
  if (gridDim.x > 1) {
    bool isLast = false;
    if (block.isLeader()) {
      shared->partials[blockIdx.x] = values;
      __threadfence();
      isLast = atomicInc(&shared->finishedBlockCount, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    if (__syncthreads_or(isLast) == 0) return;
    values = {};
    block.forEachIndex(0, gridDim.x, [&](size_t i) {
      const double* partial = shared->partials[i].data();
      values = {values[0] + __ldcg(partial), values[1] + __ldcg(partial + 1)};
    });
    values = block.sumOverGroup(values);
  }
  if (block.isLeader()) finish(values);
}

}  // namespace lockstep::cuda

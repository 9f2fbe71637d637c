// Kernels for small copies, for the sums of a bf16 reduction, for timestamps and for AbortGuard.

#include <cuda/ptx>

#include "device/cuda/cuda_device.h"
#include "device/cuda/launch.cuh"
#include "device/sum_chunks.h"

namespace lockstep::cuda {
namespace {

// A kernel copies a few words with less latency than the copy engine.
bool isSmallCopy(const void* source, const void* destination, size_t bytes) {
  const auto bits =
      reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(destination) | bytes;
  return bytes <= kBlockSize * sizeof(uint32_t) && bits % sizeof(uint32_t) == 0;
}

// The host writes a pinned source before it enqueues the copy. The kernel therefore reads it before
// gridDependencySync, which hides the PCIe latency.
template <bool kIsFromHost>
void copyWords(LaunchContext context, const void* source, void* destination, size_t bytes) {
  const auto copy = [=] __device__() {
    if (!kIsFromHost) gridDependencySync();
    const uint32_t word = static_cast<const volatile uint32_t*>(source)[threadIdx.x];
    if (kIsFromHost) gridDependencySync();
    static_cast<uint32_t*>(destination)[threadIdx.x] = word;
  };
  launchGrid(context, bytes == 0 ? 0 : 1, copy, static_cast<unsigned>(bytes / sizeof(uint32_t)));
}

template <size_t kLaneCount>
void launchSumChunks(LaunchContext context, TypedSpan chunks, TypedSpan result) {
  launchForEach(context, result.count / kLaneCount, [=] __device__(size_t i) {
    sumChunks(Lanes<kLaneCount, (kLaneCount > 1)>{i * kLaneCount}, chunks, result);
  });
}

}  // namespace

void CudaDevice::enqueueCopyToDevice(Stream stream, ConstBytes pinned, void* destination) {
  if (!isSmallCopy(pinned.data(), destination, pinned.size())) {
    return enqueueCopy(stream, pinned, destination);
  }
  copyWords</*kIsFromHost=*/true>(getContext(stream), pinned.data(), destination, pinned.size());
}

void CudaDevice::enqueueCopyToHost(Stream stream, const void* source, Bytes pinned) {
  if (!isSmallCopy(source, pinned.data(), pinned.size())) {
    return enqueueCopy(stream, {static_cast<const std::byte*>(source), pinned.size()},
                       pinned.data());
  }
  copyWords</*kIsFromHost=*/false>(getContext(stream), source, pinned.data(), pinned.size());
}

void CudaDevice::enqueueSumChunks(Stream stream, TypedSpan chunks, TypedSpan result) {
  constexpr size_t kLaneCount = 8;
  const auto bits = reinterpret_cast<uintptr_t>(chunks.data) |
                    reinterpret_cast<uintptr_t>(result.data) | result.count * sizeof(BFloat16);
  if (bits % 16 == 0) return launchSumChunks<kLaneCount>(getContext(stream), chunks, result);
  launchSumChunks<1>(getContext(stream), chunks, result);
}

void CudaDevice::writeTimestamp(Stream stream, int64_t* nanoseconds) {
  launchForEach(getContext(stream), 1, [=] __device__(size_t) {
    *nanoseconds = static_cast<int64_t>(::cuda::ptx::get_sreg_globaltimer());
  });
}

void CudaDevice::writeToken(AbortGuard* guard, const uint32_t* isAborted) {
  launchForEach(getContext(Stream::Comm), 1, [=] __device__(size_t) {
    guard->writeToken(*static_cast<const volatile uint32_t*>(isAborted) != 0);
  });
}

void CudaDevice::checkToken(AbortGuard* guard, int rankCount) {
  launchForEach(getContext(Stream::Comm), 1,
                [=] __device__(size_t) { guard->checkToken(rankCount); });
}

}  // namespace lockstep::cuda

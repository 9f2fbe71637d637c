#include "device/cpu/cpu_device.h"

#include <pmmintrin.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>

#include <omp.h>

namespace lockstep {

void CpuDevice::setThreadCount(int threadCount) {
  threadCount_ = threadCount;
  omp_set_num_threads(threadCount);
  // Flush subnormal numbers to zero. The optimizer moments of a weight with a zero gradient decay
  // into subnormals, and an operation on one takes about 100 cycles on some processors.
#pragma omp parallel
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
}

Device::Memory CpuDevice::allocate(size_t bytes) {
  constexpr size_t kHugePageBytes = size_t{2} << 20;
  const size_t alignment = bytes >= kHugePageBytes / 2 ? kHugePageBytes : kCacheLineBytes;
  bytes = roundUp(std::max<size_t>(bytes, 1), alignment);
  void* memory = std::aligned_alloc(alignment, bytes);
  if (memory == nullptr) throw std::bad_alloc();
  if (alignment == kHugePageBytes) madvise(memory, bytes, MADV_HUGEPAGE);
  fillZero(memory, bytes);
  return {static_cast<std::byte*>(memory), std::free};
}

void CpuDevice::copyToDevice(ConstBytes host, void* destination) {
  std::ranges::copy(host, static_cast<std::byte*>(destination));
}

void CpuDevice::copyToHost(const void* source, Bytes host) {
  std::copy_n(static_cast<const std::byte*>(source), host.size(), host.begin());
}

void CpuDevice::fillZero(void* destination, size_t bytes) {
  std::memset(destination, 0, bytes);
}

}  // namespace lockstep

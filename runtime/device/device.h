#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "tensor/gradient_segment.h"

namespace lockstep {

class Accelerator;
class Ops;

enum class Reduction : uint8_t { Sum, Average, Max, Min };

// A CPU or a GPU, with its memory and kernels. Pointers refer to device memory unless stated
// otherwise, and the host accesses device memory only through the copy functions. Both the host and
// kernels can access pinned memory.
//
// Calls execute in order; on an Accelerator they execute asynchronously. Any thread may call
// `reduce`, but only one thread at a time may call the other functions.
class Device {
 public:
  using Memory = std::shared_ptr<std::byte>;

  virtual ~Device() = default;

  // Returns the arithmetic kernels, which run on the compute stream.
  virtual Ops& ops() = 0;
  // Returns null for the CPU, whose memory is host memory and whose calls are synchronous.
  virtual Accelerator* accelerator() { return nullptr; }
  // Returns how many steps may be in flight. The host exchanges the inputs and results of a step
  // through pinned memory, with one slot for each step in flight.
  virtual size_t slotCount() const { return 1; }

  // Makes CPU kernels run on the calling thread and `threadCount` - 1 others. All these threads
  // flush subnormal numbers to zero from then on.
  virtual void setThreadCount(int /*threadCount*/) {}

  // Returns zeroed memory, aligned to a cache line. Freeing it waits for all earlier calls.
  virtual Memory allocate(size_t bytes) = 0;
  virtual Memory allocatePinned(size_t bytes) { return allocate(bytes); }
  // These two copies block until they have completed.
  virtual void copyToDevice(ConstBytes host, void* destination) = 0;
  virtual void copyToHost(const void* source, Bytes host) = 0;
  // These two functions may return before the copy has completed. The source of copyToDeviceAsync
  // must have been written by the host, not by an earlier call on the device.
  virtual void copyToDeviceAsync(ConstBytes pinned, void* destination) {
    copyToDevice(pinned, destination);
  }
  virtual void copyToHostAsync(const void* source, Bytes pinned) { copyToHost(source, pinned); }
  virtual void fillZero(void* destination, size_t bytes) = 0;

  // Reduces `sources` element by element, in order, and writes the result to every destination. It
  // is synchronous and works on host memory. A destination may also be a source. Reduction::Average
  // divides by `averageDivisor`.
  virtual void reduce(Reduction reduction, int averageDivisor, std::span<const TypedSpan> sources,
                      std::span<const TypedSpan> destinations) = 0;

  template <typename T>
  T read(const T* source) {
    T value{};
    copyToHost(source, std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  template <typename T>
  void write(T* destination, const T& value) {
    copyToDevice(std::as_bytes(std::span(&value, 1)), destination);
  }
};

// Owns an array of `count` zero-initialized values.
template <typename T, Device::Memory (Device::*kAllocate)(size_t)>
class AllocatedArray {
 public:
  AllocatedArray(Device& device, size_t count)
      : memory_((device.*kAllocate)(count * sizeof(T))), count_(count) {}

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  std::span<T> span() const { return {data(), count_}; }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  Device::Memory memory_;
  size_t count_;
};

template <typename T>
using DeviceArray = AllocatedArray<T, &Device::allocate>;
template <typename T>
using PinnedArray = AllocatedArray<T, &Device::allocatePinned>;

// Temporary device memory that grows on demand during the first steps, and is then reused.
class Workspace {
 public:
  explicit Workspace(Device& device) : device_(device) {}

  size_t capacityBytes() const { return capacityBytes_; }

  // Returns memory for `count` values, with unspecified contents.
  template <typename T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacityBytes_ || allocations_.empty()) {
      // On a GPU, a captured graph may still refer to the smaller allocations.
      if (device_.accelerator() == nullptr) allocations_.clear();
      capacityBytes_ = std::max(count * sizeof(T), capacityBytes_ + capacityBytes_ / 4);
      allocations_.push_back(device_.allocate(capacityBytes_));
    }
    return reinterpret_cast<T*>(allocations_.back().get());
  }

 private:
  Device& device_;
  std::vector<Device::Memory> allocations_;
  size_t capacityBytes_ = 0;
};

template <typename T>
Bytes asWritableBytes(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

enum class InstructionSet : uint8_t { Avx2, Avx512 };

// Returns the widest instruction set of this processor. Throws InputError if it lacks AVX2.
InstructionSet detectInstructionSet();

// Loads the module of CPU kernels that was built for `instructionSet`.
std::unique_ptr<Device> openCpuDevice(InstructionSet instructionSet = detectInstructionSet());

}  // namespace lockstep

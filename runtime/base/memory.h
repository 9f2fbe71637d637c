#pragma once

#include <cstddef>
#include <span>
#include <utility>

#include "base/file_descriptor.h"

namespace lockstep {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

constexpr size_t kCacheLineBytes = 64;

template <typename Integer>
constexpr Integer ceilDiv(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Integer>
constexpr Integer roundUp(Integer value, Integer multiple) {
  return ceilDiv(value, multiple) * multiple;
}

// Owns a region that was mapped with mmap.
class Mapping {
 public:
  // Maps zero-filled private memory, using transparent huge pages if they are available.
  static Mapping anonymous(size_t size);
  // Maps an entire file with MAP_SHARED, so writes are visible to every process that maps it.
  static Mapping fromFile(const FileDescriptor& file, bool writable);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  Bytes bytes() const { return bytes_; }

  template <typename T>
  std::span<T> as() const {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

 private:
  Mapping(size_t size, int protection, int flags, int descriptor);

  Bytes bytes_;
};

// Owns a zero-filled memfd. Only a process that receives the descriptor can map it, and the kernel
// frees it when the last such process exits.
class SharedMemory {
 public:
  explicit SharedMemory(size_t size);

  const FileDescriptor& descriptor() const { return descriptor_; }
  const Mapping& mapping() const { return mapping_; }

 private:
  FileDescriptor descriptor_;
  Mapping mapping_;
};

}  // namespace lockstep

#pragma once

#include "device/device.h"

namespace lockstep {

// Gives the host access to one range of device memory at a time: in place on the CPU, and through
// blocking copies on a GPU.
class HostStagingBuffer {
 public:
  explicit HostStagingBuffer(Device& device) : device_(device) {}

  // Returns a host buffer of the size of `onDevice`, with unspecified contents.
  TypedSpan getHostBuffer(TypedSpan onDevice) {
    onDevice_ = onDevice;
    if (device_.accelerator() == nullptr) return onDevice;
    copy_.resize(std::max(copy_.size(), onDevice.bytes().size()));
    return {copy_.data(), onDevice.count, onDevice.type};
  }

  // Waits for the compute stream, and returns the contents of `onDevice`.
  TypedSpan copyToHost(TypedSpan onDevice) {
    const TypedSpan onHost = getHostBuffer(onDevice);
    if (onHost.data != onDevice.data) device_.copyToHost(onDevice.data, onHost.bytes());
    return onHost;
  }

  template <typename T>
  std::span<T> copyToHost(std::span<T> onDevice) {
    return {reinterpret_cast<T*>(copyToHost(TypedSpan(onDevice)).data), onDevice.size()};
  }

  // Copies the host buffer to the `onDevice` of the last getHostBuffer() or copyToHost() call.
  void copyToDevice() {
    if (device_.accelerator() == nullptr) return;
    device_.copyToDevice({copy_.data(), onDevice_.bytes().size()}, onDevice_.data);
  }

 private:
  Device& device_;
  TypedSpan onDevice_;
  std::vector<std::byte> copy_;
};

}  // namespace lockstep

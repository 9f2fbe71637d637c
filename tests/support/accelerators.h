#pragma once

#include <vector>

#include "base/process.h"
#include "device/gpus.h"
#include "fake_gpu/fake_accelerator.h"

namespace lockstep {

// Returns true under scripts/gpu-check. A process that has opened a real GPU must not fork workers.
inline bool isTestingRealGpu() {
  return getEnvOr("LOCKSTEP_TEST_DEVICE", "") == "cuda";
}

inline std::unique_ptr<Accelerator> openAcceleratorUnderTest() {
  if (!isTestingRealGpu()) return makeFakeAccelerator(openCpuDevice(), size_t{8} << 30);
  prepareNccl("127.0.0.1");
  return openGpu(0);
}

template <typename T>
DeviceArray<T> makeDeviceArray(Device& device, const std::vector<T>& values) {
  DeviceArray<T> array(device, values.size());
  device.copyToDevice(std::as_bytes(std::span(values)), array.data());
  return array;
}

template <typename T>
std::vector<std::remove_const_t<T>> copyToVector(Device& device, std::span<T> values) {
  std::vector<std::remove_const_t<T>> copy(values.size());
  device.copyToHost(values.data(), std::as_writable_bytes(std::span(copy)));
  return copy;
}

}  // namespace lockstep

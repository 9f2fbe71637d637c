#pragma once

#include "device/device.h"

namespace lockstep {

// The CPU as a Device. It is compiled into one shared library per instruction set, and
// a subclass in ops/cpu/module.cpp implements ops().
class CpuDevice : public Device {
 public:
  void setThreadCount(int threadCount) override;
  Memory allocate(size_t bytes) override;
  void copyToDevice(ConstBytes host, void* destination) override;
  void copyToHost(const void* source, Bytes host) override;
  void fillZero(void* destination, size_t bytes) override;
  void reduce(Reduction reduction, int averageDivisor, std::span<const TypedSpan> sources,
              std::span<const TypedSpan> destinations) override;

  int threadCount() const { return threadCount_; }

 private:
  int threadCount_ = 1;
};

}  // namespace lockstep

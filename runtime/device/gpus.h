#pragma once

#include <string>

#include "base/file_descriptor.h"
#include "device/accelerator.h"

// Assigns this machine's GPUs to workers. A function that needs a driver or a GPU throws InputError
// if there is none.

namespace lockstep {

// Throws an InputError unless there is a GPU for each of `workerCount` workers.
void checkGpuCount(int workerCount);

// Sets NCCL's environment variables. Call it before any other thread starts.
void prepareNccl(const std::string& localAddress);

// Reserves a GPU that no other worker of the same job uses, for the lifetime of the GpuLock.
class GpuLock {
 public:
  // Prefers a GPU that no other job uses either. Blocks while workers of `job` hold all GPUs, which
  // happens until a replaced worker has exited.
  explicit GpuLock(const std::string& job);

  int index() const { return index_; }

 private:
  bool tryLock(const std::string& job, int gpuCount, bool mustBeUnused);

  int index_ = 0;
  FileDescriptor jobLock_;   // Excludes the other workers of this job from the GPU.
  FileDescriptor hostLock_;  // Marks the GPU as in use. Empty if another job holds that lock.
};

std::unique_ptr<Accelerator> openGpu(int index);

}  // namespace lockstep

// The module lib/lockstep/cuda.so exports these functions.
extern "C" {
[[gnu::visibility("default")]] int lockstepCountGpus();
// Takes ownership of `host`, the CPU device. The caller owns the result.
[[gnu::visibility("default")]] lockstep::Accelerator* lockstepOpenGpu(int index,
                                                                      lockstep::Device* host);
}

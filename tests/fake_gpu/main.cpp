// Replaces lib/lockstep/cuda.so, so that the programs run `device: cuda` on the fake GPU.

#include "base/process.h"
#include "device/gpus.h"
#include "fake_gpu/fake_accelerator.h"

int lockstepCountGpus() {
  return std::stoi(lockstep::getEnvOr("LOCKSTEP_FAKE_GPU_COUNT", "16"));
}

lockstep::Accelerator* lockstepOpenGpu(int /*index*/, lockstep::Device* host) {
  const size_t bytes = std::stoul(lockstep::getEnvOr("LOCKSTEP_FAKE_GPU_BYTES", "8000000000"));
  return makeFakeAccelerator(std::unique_ptr<lockstep::Device>(host), bytes).release();
}

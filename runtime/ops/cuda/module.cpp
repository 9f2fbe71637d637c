#include "device/gpus.h"
#include "ops/cuda/cuda_ops.h"

namespace lockstep::cuda {
namespace {

class CudaDeviceWithOps final : public CudaDevice {
 public:
  using CudaDevice::CudaDevice;

  Ops& ops() override { return ops_; }

 private:
  CudaOps ops_{*this};
};

}  // namespace
}  // namespace lockstep::cuda

lockstep::Accelerator* lockstepOpenGpu(int index, lockstep::Device* host) {
  return new lockstep::cuda::CudaDeviceWithOps(index, std::unique_ptr<lockstep::Device>(host));
}

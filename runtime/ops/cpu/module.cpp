#include "ops/cpu/cpu_ops.h"

namespace lockstep {
namespace {

class CpuDeviceWithOps final : public CpuDevice {
 public:
  Ops& ops() override { return ops_; }

 private:
  CpuOps ops_{*this};
};

}  // namespace
}  // namespace lockstep

extern "C" [[gnu::visibility("default")]] lockstep::Device* lockstepMakeCpuDevice() {
  return new lockstep::CpuDeviceWithOps;
}

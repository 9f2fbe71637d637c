#include "device/device.h"

#include "base/error.h"
#include "base/module.h"

namespace lockstep {

InstructionSet detectInstructionSet() {
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::Avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return InstructionSet::Avx2;
  throw InputError("this processor lacks AVX2, which Lockstep needs");
}

std::unique_ptr<Device> openCpuDevice(InstructionSet instructionSet) {
  const auto* module =
      instructionSet == InstructionSet::Avx512 ? "cpu-x86-64-v4.so" : "cpu-x86-64-v3.so";
  return std::unique_ptr<Device>(loadModuleFunction<Device*()>(module, "lockstepMakeCpuDevice")());
}

}  // namespace lockstep

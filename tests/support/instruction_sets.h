#pragma once

#include <memory>
#include <string>

#include <gtest/gtest.h>

#include "device/device.h"

namespace lockstep {

// A fixture whose tests run once for each instruction set that this processor supports.
class InstructionSetTest : public testing::TestWithParam<InstructionSet> {
 public:
  static auto getValues() { return testing::Values(InstructionSet::Avx2, InstructionSet::Avx512); }
  static std::string getName(const testing::TestParamInfo<InstructionSet>& instructions) {
    return instructions.param == InstructionSet::Avx2 ? "avx2" : "avx512";
  }

 protected:
  void SetUp() override {
    if (GetParam() > detectInstructionSet()) GTEST_SKIP() << "this processor lacks AVX-512";
    device_ = openCpuDevice(GetParam());
  }

  std::unique_ptr<Device> device_;
};

}  // namespace lockstep

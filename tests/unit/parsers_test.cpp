#include "support/parsers.h"

#include <gtest/gtest.h>

#include "base/file.h"

namespace lockstep {
namespace {

// The inputs are the fuzzer's seeds and the regression cases that it has found.
TEST(Parsers, AcceptValidInputsAndRejectOthers) {
  size_t count = 0;
  for (const auto& file : std::filesystem::directory_iterator(LOCKSTEP_FUZZ_INPUTS)) {
    const std::string name = file.path().filename();
    EXPECT_EQ(parseByFirstByte(readText(file, size_t{1} << 20)), name.starts_with("valid-"))
        << name;
    ++count;
  }
  EXPECT_GT(count, 0U);
}

}  // namespace
}  // namespace lockstep

#include <cstdint>

#include "support/parsers.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::parseByFirstByte({reinterpret_cast<const char*>(data), size});
  return 0;
}

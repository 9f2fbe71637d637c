#include "support/values.h"

#include <cmath>

#include <Random123/philox.h>

namespace lockstep {
namespace {

uint64_t getRandomBits(uint64_t seed, size_t position) {
  return r123::Philox2x64_R<4>()({{position}}, {{seed}})[0];
}

template <typename T, typename Predicate>
testing::AssertionResult compare(std::span<const T> actual, std::span<const T> expected,
                                 const Predicate& isEqual) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure()
           << "got " << actual.size() << " elements, expected " << expected.size();
  }
  const auto [actualValue, expectedValue] = std::ranges::mismatch(actual, expected, isEqual);
  if (actualValue == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(*actualValue) << ", expected "
                                     << testing::PrintToString(*expectedValue) << ", at index "
                                     << actualValue - actual.begin() << " of " << actual.size();
}

}  // namespace

int makeSmallInteger(uint64_t seed, size_t position) {
  return static_cast<int>(getRandomBits(seed, position) % 23);
}

std::vector<float> makeRandomFloats(uint64_t seed, size_t count) {
  return tabulate(count, [seed](size_t i) {
    return static_cast<float>(static_cast<int64_t>(getRandomBits(seed, i))) * 0x1p-63F;
  });
}

testing::AssertionResult haveSameBytes(ConstBytes actual, ConstBytes expected) {
  return compare(actual, expected, std::equal_to());
}

testing::AssertionResult areClose(std::span<const float> actual, std::span<const float> expected,
                                  float tolerance) {
  return compare(actual, expected, [=](float a, float b) { return std::abs(a - b) <= tolerance; });
}

}  // namespace lockstep

#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include <gtest/gtest.h>

#include "base/memory.h"

// Deterministic test data, and assertions that compare arrays.

namespace lockstep {

// Returns an integer in [0, 22], so that a sum of five is exact in every dtype.
int makeSmallInteger(uint64_t seed, size_t position);

// Returns floats in [-1, 1] with full mantissas, so that their sum depends on the summation order.
std::vector<float> makeRandomFloats(uint64_t seed, size_t count);

template <typename Function>
auto tabulate(size_t count, const Function& valueAt) {
  std::vector<decltype(valueAt(count))> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = valueAt(i);
  return values;
}

template <typename T>
std::vector<T> makeSmallIntegers(uint64_t seed, size_t count) {
  return tabulate(count, [seed](size_t i) { return static_cast<T>(makeSmallInteger(seed, i)); });
}

// The assertions report the first mismatch, whereas EXPECT_EQ prints only the first few values.
testing::AssertionResult haveSameBytes(ConstBytes actual, ConstBytes expected);
testing::AssertionResult areClose(std::span<const float> actual, std::span<const float> expected,
                                  float tolerance);

template <typename Actual, typename Expected>
testing::AssertionResult haveSameBits(const Actual& actual, const Expected& expected) {
  return haveSameBytes(std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected)));
}

}  // namespace lockstep

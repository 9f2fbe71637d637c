#include "base/typed_span.h"

#include <fmt/format.h>

#include "base/error.h"

namespace lockstep {

size_t countElements(const Shape& shape) {
  // With this limit, the byte sizes of a thousand tensors can be summed without overflow.
  constexpr size_t kMaxElementCount = size_t{1} << 46;
  size_t count = 1;
  for (const size_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > kMaxElementCount) {
      throw InputError("shape {} is too large for memory: the limit is {} elements",
                       formatShape(shape), kMaxElementCount);
    }
  }
  return count;
}

bool isReshapeOf(Shape actual, Shape expected) {
  std::erase(actual, 1);
  std::erase(expected, 1);
  return actual.size() == expected.size() ? actual == expected
                                          : countElements(actual) == countElements(expected);
}

std::string formatShape(const Shape& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace lockstep

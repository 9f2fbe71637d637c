#pragma once

#include "tensor/tensor_view.h"

namespace lockstep {

// A contiguous part of the reduced gradient, as F32 or as fixed-point I64. With two ranks on shared
// memory, the optimizer kernel adds `first` and `second` itself, which saves a pass over memory.
struct GradientSegment {
  size_t offset = 0;  // The index of its first element in the full gradient.
  TypedSpan first;
  const std::byte* second = nullptr;  // Null, or as many elements as `first`, of the same type.

  GradientSegment operator[](IndexRange range) const {
    return {offset + range.begin, first[range],
            second == nullptr ? nullptr : second + range.begin * getElementSize(first.type)};
  }
};

}  // namespace lockstep

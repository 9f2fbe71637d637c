#pragma once

#include "tensor/lanes.h"

namespace lockstep {

// Sums the consecutive chunks of result.count elements in `chunks` elementwise into `result`, at
// the indices that `lanes` selects. This implements Accelerator::enqueueSumChunks.
template <typename Lanes>
LOCKSTEP_DEVICE void sumChunks(Lanes lanes, TypedSpan chunks, TypedSpan result) {
  auto sum = lanes.broadcast(0.0F);
  visitFloatType(chunks.type, [&]<typename T>(T) {
    for (size_t offset = 0; offset < chunks.count; offset += result.count) {
      sum = lanes.map([](float a, float b) { return a + b; }, sum,
                      reinterpret_cast<const T*>(chunks.data) + offset);
    }
  });
  visitFloatType(result.type,
                 [&]<typename T>(T) { lanes.store(reinterpret_cast<T*>(result.data), sum); });
}

}  // namespace lockstep

#pragma once

#include <span>
#include <vector>

#include "base/typed_span.h"

namespace lockstep {

// Splits a flat gradient of `size` elements into buckets, in the order that backward completes
// them: from the end. `boundaries` are the ascending offsets at which a bucket may begin. A bucket
// grows until it has at least `bucketSize` elements. The first has a lower threshold, so that
// communication starts early.
std::vector<IndexRange> planBuckets(std::span<const size_t> boundaries, size_t size,
                                    size_t bucketSize);

}  // namespace lockstep

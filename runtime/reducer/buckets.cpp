#include "reducer/buckets.h"

#include <algorithm>
#include <ranges>

namespace lockstep {

std::vector<IndexRange> planBuckets(std::span<const size_t> boundaries, size_t size,
                                    size_t bucketSize) {
  constexpr size_t kFirstBucketSize = size_t{1} << 18;
  std::vector<IndexRange> buckets;
  size_t end = size;
  for (const size_t boundary : boundaries | std::views::reverse) {
    const size_t minSize = buckets.empty() ? std::min(bucketSize, kFirstBucketSize) : bucketSize;
    if (boundary > 0 && boundary < end && end - boundary >= minSize) {
      buckets.push_back({boundary, end});
      end = boundary;
    }
  }
  buckets.push_back({0, end});
  return buckets;
}

}  // namespace lockstep

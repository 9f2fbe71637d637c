#include <cstring>

#include "device/cpu/cpu_device.h"

namespace lockstep {
namespace {

#ifdef __AVX512F__
constexpr size_t kVectorBytes = 64;
#else
constexpr size_t kVectorBytes = 32;
#endif

// Reduces the `kCount` vectors or scalars at byte `offset`, which stay in registers throughout.
template <typename T, typename Value, size_t kCount, typename Combine>
void reduceAt(size_t offset, int divisor, std::span<const TypedSpan> sources,
              std::span<const TypedSpan> destinations, const Combine& combine) {
  const auto load = [offset](const std::byte* data, size_t i) {
    Value value;
    std::memcpy(&value, data + offset + i * sizeof value, sizeof value);
    return value;
  };
  Value totals[kCount];  // NOLINT(modernize-avoid-c-arrays): std::array drops the vector attribute.
  for (size_t i = 0; i < kCount; ++i) totals[i] = load(sources.front().data, i);
  for (const TypedSpan& source : sources.subspan(1)) {
    for (size_t i = 0; i < kCount; ++i) totals[i] = combine(totals[i], load(source.data, i));
  }
  if (divisor != 1) {
    for (Value& total : totals) total /= static_cast<T>(divisor);
  }
  for (const TypedSpan& destination : destinations) {
    std::byte* const to = destination.data + offset;
    for (size_t i = 0; i < kCount; ++i) {
      std::memcpy(to + i * sizeof(Value), &totals[i], sizeof(Value));
    }
  }
}

template <typename T, typename Combine>
void reduceWith(int divisor, std::span<const TypedSpan> sources,
                std::span<const TypedSpan> destinations, const Combine& combine) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;
  constexpr size_t kTile = 4;
  const size_t bytes = sources.front().count * sizeof(T);
  size_t offset = 0;
  for (; offset + kTile * kVectorBytes <= bytes; offset += kTile * kVectorBytes) {
    reduceAt<T, Vector, kTile>(offset, divisor, sources, destinations, combine);
  }
  for (; offset + kVectorBytes <= bytes; offset += kVectorBytes) {
    reduceAt<T, Vector, 1>(offset, divisor, sources, destinations, combine);
  }
  for (; offset < bytes; offset += sizeof(T)) {
    reduceAt<T, T, 1>(offset, divisor, sources, destinations, combine);
  }
}

}  // namespace

void CpuDevice::reduce(Reduction reduction, int averageDivisor, std::span<const TypedSpan> sources,
                       std::span<const TypedSpan> destinations) {
  visitDType(sources.front().type, [&]<typename T>(T) {
    // NOLINTBEGIN(misc-redundant-expression): b != b is the test for NaN, which must propagate.
    if (reduction == Reduction::Max) {
      reduceWith<T>(1, sources, destinations,
                    []<typename V>(V a, V b) -> V { return ((b > a) | (b != b)) ? b : a; });
    } else if (reduction == Reduction::Min) {
      reduceWith<T>(1, sources, destinations,
                    []<typename V>(V a, V b) -> V { return ((b < a) | (b != b)) ? b : a; });
    } else {
      reduceWith<T>(reduction == Reduction::Average ? averageDivisor : 1, sources, destinations,
                    []<typename V>(V a, V b) -> V { return a + b; });
    }
    // NOLINTEND(misc-redundant-expression)
  });
}

}  // namespace lockstep

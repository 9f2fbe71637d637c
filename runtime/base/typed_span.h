#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "base/memory.h"

namespace lockstep {

// DTypeList has the C++ type of each DType, in the same order. BF16 is a storage format for
// activations and messages: it has no entry there, and visitDType does not accept it.
enum class DType : uint8_t { F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, BF16 };
using DTypeList = std::tuple<float, double, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t,
                             uint32_t, uint64_t>;

template <typename T, size_t kIndex = 0>
consteval DType getDType() {
  if constexpr (std::is_same_v<T, std::tuple_element_t<kIndex, DTypeList>>) {
    return static_cast<DType>(kIndex);
  } else {
    return getDType<T, kIndex + 1>();
  }
}

// Calls `visitor` with a zero of the C++ type that corresponds to `type`.
template <size_t kIndex = 0, typename Visitor>
constexpr auto visitDType(DType type, const Visitor& visitor) {
  if constexpr (kIndex + 1 < std::tuple_size_v<DTypeList>) {
    if (static_cast<size_t>(type) != kIndex) return visitDType<kIndex + 1>(type, visitor);
  }
  return visitor(std::tuple_element_t<kIndex, DTypeList>{});
}

constexpr size_t getElementSize(DType type) {
  return type == DType::BF16 ? 2 : visitDType(type, [](auto zero) { return sizeof zero; });
}

// A half-open range of indices, [begin, end).
struct IndexRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const IndexRange&) const = default;
};

// Splits [0, count) into `partCount` ranges of nearly equal size, and returns range number `index`.
constexpr IndexRange getEvenRange(size_t count, int index, int partCount) {
  const auto getBoundary = [&](int partIndex) {
    return count * static_cast<size_t>(partIndex) / static_cast<size_t>(partCount);
  };
  return {getBoundary(index), getBoundary(index + 1)};
}

// A non-owning span whose element type is known only at run time.
struct TypedSpan {
  std::byte* data = nullptr;
  size_t count = 0;
  DType type = DType::U8;

  TypedSpan() = default;
  TypedSpan(std::byte* first, size_t length, DType elementType)
      : data(first), count(length), type(elementType) {}
  template <typename T, size_t kExtent>
  TypedSpan(std::span<T, kExtent> values)
      : TypedSpan(reinterpret_cast<std::byte*>(values.data()), values.size(), getDType<T>()) {}

  Bytes bytes() const { return {data, count * getElementSize(type)}; }
  TypedSpan operator[](IndexRange range) const {
    return {data + range.begin * getElementSize(type), range.size(), type};
  }
};

using Shape = std::vector<size_t>;

// Returns the product of the dimensions. Throws InputError if it exceeds 2^46.
size_t countElements(const Shape& shape);

// Returns true if `actual` is a reshape of `expected`. Ignoring dimensions of size 1, shapes of the
// same rank must be equal, so that a transpose is not mistaken for a reshape.
bool isReshapeOf(Shape actual, Shape expected);

// Formats a shape, such as "[28, 28]".
std::string formatShape(const Shape& shape);

}  // namespace lockstep

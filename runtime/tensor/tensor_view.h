#pragma once

#include "base/bfloat16.h"
#include "base/typed_span.h"

namespace lockstep {

// Flat parameter, gradient and optimizer buffers are split only at multiples of this many floats.
constexpr size_t kAlignmentFloats = 16;

// Selects whether a result overwrites its destination or is added to it.
enum class WriteMode : uint8_t { Overwrite, Accumulate };

// The element type of a DType::BF16 tensor. Arithmetic is done in float.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  constexpr explicit BFloat16(float value) : bits(toBFloat16Bits(value)) {}
  constexpr explicit operator float() const { return fromBFloat16Bits(bits); }
};

// Calls `visit` with a zero of the element type of an activation: float for F32, else BFloat16.
template <typename Visit>
constexpr auto visitFloatType(DType dtype, const Visit& visit) {
  return dtype == DType::F32 ? visit(float{}) : visit(BFloat16{});
}

// A non-owning, row-major view of device memory. All leading dimensions of a tensor, such as batch
// and sequence, are flattened into `rows`.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::F32;
  size_t rows = 0;
  size_t columns = 0;
  size_t stride = columns;  // The distance between consecutive rows, in elements.

  constexpr explicit operator bool() const { return data != nullptr; }
  constexpr size_t size() const { return rows * columns; }
  constexpr size_t byteCount() const {
    return data == nullptr ? 0 : size() * getElementSize(dtype);
  }

  template <typename T>
  constexpr T* getRow(size_t row) const {
    return static_cast<T*>(data) + row * stride;
  }

  // Returns a view with the same type and shape at `address`.
  constexpr TensorView withData(void* address) const {
    return {address, dtype, rows, columns, stride};
  }

  // Returns a contiguous F32 view with the same shape at `address`.
  constexpr TensorView withFloats(float* address) const {
    return {address, DType::F32, rows, columns};
  }

  TensorView sliceRows(IndexRange range) const {
    const size_t offset = range.begin * stride * getElementSize(dtype);
    return {data == nullptr ? nullptr : static_cast<std::byte*>(data) + offset, dtype, range.size(),
            columns, stride};
  }

  // The next two functions require a contiguous view.
  constexpr TensorView reshape(size_t columnCount) const {
    return {data, dtype, size() / columnCount, columnCount};
  }
  TypedSpan flatten() const {
    return {static_cast<std::byte*>(data), data == nullptr ? 0 : size(), dtype};
  }
};

}  // namespace lockstep
